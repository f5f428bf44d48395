"""The cache and the work of each of three shards of the claimer, beside one replica's."""

import itertools
from collections import Counter
from typing import NamedTuple

from sandfleet.kube import HUB
from sandfleet.messages.subjects import OBJECTS, resource_tokens
from sandfleet.resources.names import SANDBOX_SETS, SANDBOXES
from sandfleet.runtime.tasks import for_each
from tests.bench.cycle_costs import costs_of
from tests.bench.report import resident_megabytes, verdict
from tests.support.waiting import eventually, eventually_equal

SERVICE = "claimer"
CALLERS = 32


class Figures(NamedTuple):
    sandboxes: int
    megabytes: float
    cpu_ms: float
    messages: float
    """To and from NATS, of any kind."""


async def cached_sandboxes(world, instances, total):
    async def when_loaded():
        statuses = {status.instance: status for status in await world.status(SERVICE)}
        found = [statuses.get(instance) for instance in instances]
        assert all(each and not each.waiting_for for each in found)
        counts = [c.objects for each in found for c in each.caches if c.resource == str(SANDBOXES)]
        assert sum(counts) == total
        return counts

    return await eventually(when_loaded, 300)


async def under_load(world, instances, namespaces, total, cycles):
    """The changes of objects in each cycle, and each instance's figures. Cycles take namespaces in turn."""
    counts = await cached_sandboxes(world, instances, total)
    memory = [resident_megabytes(world.stack.pid(name)) for name in instances]

    async def cycle(namespace):
        await (await world.client.claim("pool", namespace=namespace)).release()

    async def load():
        await for_each(list(itertools.islice(itertools.cycle(namespaces), cycles)), cycle, at_once=CALLERS)
        await eventually_equal(
            lambda: world.metric("pool-scaler", "sandboxset_available_replicas"), total, 300
        )

    changes = Counter()

    async def count_change(message):
        changes[message.subject.split(".")[-3]] += 1

    kinds = (resource_tokens(each.group, each.version, each.plural) for each in (SANDBOXES, SANDBOX_SETS))
    taps = [await world.nats.subscribe(f"{OBJECTS}.{HUB}.{kind}.>", cb=count_change) for kind in kinds]
    costs = await costs_of(world, load)
    for tap in taps:
        await tap.unsubscribe()
    return changes.total() / cycles, [
        Figures(
            count,
            megabytes,
            (costs.cpu[name] + costs.late_cpu[name]) * 1000 / cycles,
            (costs.traffic[name, "in_msgs"] + costs.traffic[name, "out_msgs"]) / cycles,
        )
        for name, count, megabytes in zip(instances, counts, memory, strict=True)
    ]


async def measure(world, sharding, shards, namespaces, total, *, empty, cycles, max_share):
    await world.restart(SERVICE)
    changes, [whole] = await under_load(world, [SERVICE], namespaces, total, cycles)
    await sharding.start(SERVICE, *range(shards))
    instances = [SERVICE, *(f"{SERVICE}-{number}" for number in range(1, shards))]
    changes_in_shards, parts = await under_load(world, instances, namespaces, total, cycles)

    print(f"\nThe {SERVICE} (target: each shard at most {max_share:.0%} of one replica)")
    print(f"  Memory is what is resident after a start, beyond the {empty:.0f} MB with empty caches")
    print(f"  CPU and messages are for each of {cycles} claims with their release, by {CALLERS} callers")
    print(f"  {'':<12}{'Sandboxes':>15}{'MB':>15}{'CPU in ms':>15}{'Messages':>15}")
    whole, *parts = (each._replace(megabytes=each.megabytes - empty) for each in (whole, *parts))
    print(f"  {'One replica':<12}" + "".join(f"{figure:10.1f}     " for figure in whole))
    for number, part in enumerate(parts, 1):
        shares = [own / of_all for own, of_all in zip(part, whole, strict=True)]
        cells = "".join(f"{figure:10.1f} {share:4.0%}" for figure, share in zip(part, shares, strict=True))
        print(f"  Shard {number:<6}{cells}  {verdict(max(shares) <= max_share)}")
    print(
        f"  Of the messages, changes of Sandboxes and pools are {changes:.1f} for one replica, and "
        f"{changes_in_shards:.1f} for each shard, which drops those of the others unread"
    )
