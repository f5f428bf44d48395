"""The cache and the work of each of three shards of the pod keeper and the claimer, beside one replica's."""

from sandfleet.kube.resource import PODS
from sandfleet.runtime.tasks import for_each
from tests.bench import sharded_claimer
from tests.bench.report import resident_megabytes, verdict
from tests.support.shards import Sharding
from tests.support.waiting import eventually, eventually_equal

SERVICE = "pod-keeper"
SHARDS = 3
SERVICES = (SERVICE, sharded_claimer.SERVICE)
MAX_SHARE = 0.45
FILL_SECONDS = 1800


async def pods_when_idle(world, instances):
    """How many each has cached, once it leads and has nothing left to do."""
    statuses = {status.instance: status for status in await world.status(SERVICE)}
    found = [statuses.get(instance) for instance in instances]
    assert all(each and each.leader and not each.waiting_for and not each.queued for each in found)
    return [cache.objects for each in found for cache in each.caches if cache.resource == str(PODS)]


async def after_start(world, instances, total):
    """Each one's Pods, resident megabytes and reconciles, once it has been through all its keys."""

    async def figures():
        pods = await pods_when_idle(world, instances)
        reconciles = [await world.metric(name, "sandfleet_reconciles_total") or 0 for name in instances]
        assert sum(pods) == total <= sum(reconciles)
        return list(zip(pods, [resident(world, name) for name in instances], reconciles, strict=True))

    return await eventually(figures, 300)


def resident(world, name):
    return resident_megabytes(world.stack.pid(name))


async def measure(world, namespaces, pool_size, cycles, services):
    total, names = namespaces * pool_size, [f"team-{number}" for number in range(namespaces)]
    empty_claimer = resident(world, sharded_claimer.SERVICE)
    [(_, empty, _)] = await after_start(world, [SERVICE], 0)
    print(f"Filling {namespaces} namespaces with {pool_size} sandboxes each", flush=True)

    async def fill(name):
        await world.apply_pool(pool_size, namespace=await world.new_namespace(name))

    await for_each(names, fill, at_once=4)
    await eventually_equal(
        lambda: world.metric("pool-scaler", "sandboxset_available_replicas"), total, FILL_SECONDS
    )
    await (sharding := Sharding(world)).resize(SHARDS)
    if SERVICE in services:
        await measure_pod_keeper(world, sharding, total, empty)
    if sharded_claimer.SERVICE in services:
        await sharded_claimer.measure(
            world, sharding, SHARDS, names, total, empty=empty_claimer, cycles=cycles, max_share=MAX_SHARE
        )


async def measure_pod_keeper(world, sharding, total, empty):
    await world.restart(SERVICE)
    [whole] = await after_start(world, [SERVICE], total)

    instances = [SERVICE, *(f"{SERVICE}-{n}" for n in range(1, SHARDS))]
    await sharding.start(SERVICE, *range(SHARDS))
    shards = await after_start(world, instances, total)

    print(f"\nThe {SERVICE} after a start (target: each shard at most {MAX_SHARE:.0%} of one replica)")
    print(f"  Memory is what is resident beyond the {empty:.0f} MB of a replica with empty caches")
    print(
        f"  {'One replica':<12}{whole[0]:6} Pods {whole[1] - empty:6.1f} MB      {whole[2]:6.0f} reconciles"
    )
    for number, (pods, memory, reconciles) in enumerate(shards, 1):
        shares = ((memory - empty) / (whole[1] - empty), reconciles / whole[2])
        print(
            f"  Shard {number:<6}{pods:6} Pods {memory - empty:6.1f} MB {shares[0]:4.0%} "
            f"{reconciles:6.0f} reconciles {shares[1]:4.0%}  {verdict(max(shares) <= MAX_SHARE)}"
        )
