"""Our own services, split by namespace or by cluster."""

import asyncio
import itertools
import signal

import pytest

from sandfleet.kube import HUB, Resource
from sandfleet.kube.resource import CONFIG_MAPS, LEASES, PODS
from sandfleet.resources.names import SANDBOXES, SHARDING_CONFIGS, SYSTEM_NAMESPACE
from sandfleet.resources.sharding import ledger
from tests.support.mirrors import MEMBER, Mirror, uid_of, until
from tests.support.pools import Census
from tests.support.proxy import Relay
from tests.support.shards import Sharding, name_in
from tests.support.waiting import eventually, eventually_equal

POOL_SIZE = 3


@pytest.fixture
async def sharding(world):
    async with Sharding(world) as handle:
        yield handle


async def cached(world, service, resource, cluster=HUB):
    """How many objects each replica holds, by instance."""
    return {
        status.instance: cache.objects
        for status in await world.status(service)
        for cache in status.caches
        if (cache.cluster, cache.resource) == (cluster, str(resource)) and cache.fresh
    }


def assert_never_two_owners(terms, namespaces):
    for (start, end, owned), (other_start, other_end, other) in itertools.combinations(terms, 2):
        if start < other_end and other_start < end:
            assert [name for name in namespaces if owned.holds(name) and other.holds(name)] == []


@pytest.mark.system
async def test_g4_g5_the_pool_scaler_goes_from_2_to_3_shards_under_claims(world, sharding):
    # One that stays with each of the two shards, and one that each gives up.
    namespaces = [await world.new_namespace(name_in(bucket)) for bucket in (3, 13, 18, 27)]
    await sharding.start("pool-scaler", 0, 1, 2)
    for namespace in namespaces:
        await world.full_pool(POOL_SIZE, namespace=namespace)
    await sharding.resize(2)
    assert [each["state"] for each in (await sharding.wait_for())["status"]["members"]] == [
        "Current",
        "Current",
        "Spare",
    ]
    censuses = [await Census(world, namespace).begin() for namespace in namespaces]
    claimed, is_done = {namespace: [] for namespace in namespaces}, False

    async def claim_on(namespace):
        while not is_done:
            reply = await world.claim(f"{namespace}-{len(claimed[namespace])}", namespace=namespace)
            claimed[namespace].append(reply["sandbox"]["name"])

    async def some_more_claims():
        before = {namespace: len(names) for namespace, names in claimed.items()}
        await eventually(
            lambda: all(len(claimed[each]) > count + POOL_SIZE for each, count in before.items())
        )

    async with asyncio.TaskGroup() as tasks:
        for namespace in namespaces:
            tasks.create_task(claim_on(namespace))
        await some_more_claims()
        await sharding.resize(3)
        await sharding.wait_for()
        await some_more_claims()
        is_done = True

    for namespace in namespaces:
        await world.wait_until_full(POOL_SIZE, namespace=namespace)
        held = await world.objects(SANDBOXES, "sandfleet.io/claim", namespace)
        assert sorted(each["metadata"]["name"] for each in held) == sorted(claimed[namespace])
    for history in await asyncio.gather(*(census.history() for census in censuses)):
        assert max(members for members, _ in history) == POOL_SIZE
    terms = sharding.terms()
    assert len(terms) >= 6
    assert_never_two_owners(terms, [name_in(bucket) for bucket in range(32)])
    pools = Resource(SANDBOXES.group, SANDBOXES.version, "sandboxsets")
    await eventually_equal(
        lambda: cached(world, "pool-scaler", pools),
        {"pool-scaler": 1, "pool-scaler-1": 2, "pool-scaler-2": 1},
    )
    await world.run_until(lambda shown: f"leader of {sharding.name}-3-normal" in shown, "sandfleet", "status")


@pytest.mark.system
async def test_an_unsharded_or_frozen_replica_never_shares_a_namespace(world, sharding):
    async def leads():
        return [each.leader for each in await world.status("pool-scaler")]

    await eventually_equal(leads, [True])  # An earlier test's shards may still bar it.
    await sharding.resize(2)
    await sharding.start("pool-scaler", 1, 2)
    await sharding.wait_for("RollingOut", blocker="waits for pool-scaler to stop, which leads without")
    await sharding.start("pool-scaler", 0)
    await sharding.wait_for(members=3)
    await world.start("pool-scaler-9", wait=False)

    async def waiting_for():
        return [
            each.waiting_for for each in await world.status("pool-scaler") if each.instance == "pool-scaler-9"
        ]

    await eventually_equal(
        waiting_for, [["--sharding-config, since other replicas of this service are sharded"]]
    )

    moved = await world.new_namespace(name_in(27))
    await until(
        sharding.get, lambda it: [each.get("role") for each in it["status"]["members"]][:2] == ["Leader"] * 2
    )
    world.signal("pool-scaler-1", signal.SIGSTOP)
    await sharding.resize(3)
    await world.full_pool(1, namespace=moved)
    await world.stop("sharder")
    terms_before = len(sharding.terms())
    world.signal("pool-scaler-1", signal.SIGCONT)

    async def thawed():
        return [
            each.waiting_for for each in await world.status("pool-scaler") if each.instance == "pool-scaler-1"
        ]

    await eventually_equal(thawed, [["the sharder to confirm its spec"]])
    assert len(sharding.terms()) == terms_before
    await world.start("sharder")
    await sharding.wait_for(members=3)

    await world.stop("pool-scaler-9")
    await world.kube.call("DELETE", SHARDING_CONFIGS.path(SYSTEM_NAMESPACE, sharding.name))

    async def roles():
        return sorted((bool(each.leader), each.shard or "") for each in await world.status("pool-scaler"))

    await eventually_equal(roles, [(False, ""), (False, ""), (True, "")])


@pytest.mark.system
async def test_a_leader_that_loses_nats_gives_way_and_a_sharder_that_does_blames_nobody(world, sharding):
    def relay_for(service):
        return Relay(world.stack.service_env(service)["SANDFLEET_NATS_URL"])

    async def roles():
        return [each.get("role") for each in (await sharding.get())["status"]["members"]]

    await sharding.resize(1, 2)
    async with relay_for("sharder") as of_sharder:
        await world.restart("sharder", nats_url=of_sharder.url)
        async with relay_for("pool-scaler") as of_leader:
            await sharding.start("pool-scaler", 0, nats_url=of_leader.url)
            await sharding.wait_for(members=1)
            await sharding.start("pool-scaler", 1)
            await sharding.wait_for(members=2)
            await eventually_equal(roles, ["Leader", "Follower"])

            def reconciles():
                return world.metric("sharder", "sandfleet_reconciles_total", result="passed")

            def stored():
                return world.kube.get(CONFIG_MAPS, SYSTEM_NAMESPACE, ledger.NAME)

            before = await stored()
            of_sharder.replies_flow.clear()
            count = await reconciles()
            await until(reconciles, lambda now: now >= count + 4)  # One every 2 s.
            assert await stored() == before
            of_sharder.replies_flow.set()
        await eventually_equal(roles, ["Leader"])
        assert (await sharding.get())["status"]["members"][0]["name"] == "pool-scaler-1"


async def test_a_replica_that_the_sharder_refuses_says_why(world, sharding):
    await world.start(
        "pool-scaler-1", wait=False, sharding_config="it", shard_ordinal=0, system_namespace="elsewhere"
    )

    async def is_explained():
        reasons = [why for each in await world.status("pool-scaler") for why in each.waiting_for]
        return any(f"in the sharder's system namespace {SYSTEM_NAMESPACE}" in why for why in reasons)

    await eventually(is_explained)


@pytest.mark.system
async def test_g7_the_pod_and_route_keepers_split_and_a_stopped_shard_costs_no_route(world, sharding):
    namespaces = [await world.new_namespace(name_in(bucket)) for bucket in (3, 27)]
    await sharding.resize(2)
    await asyncio.gather(*(sharding.start(service, 0, 1) for service in ("pod-keeper", "route-keeper")))
    await sharding.wait_for(members=4)
    for size, namespace in enumerate(namespaces, 1):
        await world.full_pool(size, namespace=namespace)
    await eventually_equal(lambda: cached(world, "pod-keeper", PODS), {"pod-keeper": 1, "pod-keeper-1": 2})
    await eventually_equal(lambda: world.metric("gateway", "sandfleet_gateway_routes"), 3)

    quotas = Resource("", "v1", "resourcequotas")
    for namespace in namespaces:
        await world.apply_quota("none", {"pods": "0"}, namespace)
        await world.apply_pool(1, "blocked", namespace)

    async def attempts():
        retries = (await world.status("pod-keeper"))[0].retries
        return sorted(retry.key[1] for retry in retries if retry.attempts >= 4) == sorted(namespaces)

    await eventually(attempts)
    for namespace in namespaces:
        await world.kube.call("DELETE", quotas.path(namespace))
        await world.wait_until_full(1, "blocked", namespace)
    await eventually_equal(lambda: world.metric("gateway", "sandfleet_gateway_routes"), 5)

    await world.stop("route-keeper-1")
    await world.wipe_nats()
    await eventually(lambda: _markers(world))
    await world.full_pool(2, namespace=namespaces[0])
    await eventually_equal(lambda: world.metric("gateway", "sandfleet_gateway_routes"), 6)


async def _markers(world):
    stored = (
        await world.stored("SANDFLEET_ROUTES", "sandfleet.internal.routes.>")
        if await world.is_ready("route-keeper")
        else []
    )
    return [each for each in stored if "_complete" in each.subject]


async def test_the_reflector_splits_and_a_mirror_counts_under_its_source(fleet):
    first, second = [Mirror(fleet, await fleet.new_namespace(name_in(bucket))) for bucket in (3, 27)]
    async with Sharding(fleet) as sharding, first, second:
        await first.offload()
        await first.run_pod()
        before = await first.copy(PODS, "pod")
        await sharding.resize(2)
        await sharding.start("reflector", 0, 1)
        await sharding.wait_for(members=2)
        await second.allow_name(chosen := name_in(3))
        await second.offload(namespaceMappingStrategy="SelectedName", remoteNamespaceName=chosen)
        for mirror in (first, second):
            await mirror.put(CONFIG_MAPS, "ConfigMap", "it")
            deleted = await mirror.wait_for_copy(CONFIG_MAPS, "it")
            await mirror.delete_copy(CONFIG_MAPS, "it")
            await mirror.wait_for_copy(
                CONFIG_MAPS, "it", lambda copy, old=deleted: uid_of(copy) != uid_of(old)
            )
        await second.run_pod()
        assert uid_of(await first.copy(PODS, "pod")) == uid_of(before)
        for instance, own, other in (("reflector", first, second), ("reflector-1", second, first)):
            counts = [
                await fleet.metric(instance, "sandfleet_reflection_items_total", namespace=m.namespace)
                for m in (own, other)
            ]
            assert (bool(counts[0]), counts[1]) == (True, None)


async def test_clusters_spread_by_their_sharding_name(fleet, clusters):
    async def published_by(instance):
        return await fleet.metric(instance, "sandfleet_watcher_published_total", cluster=clusters.name)

    await clusters.apply(shardingName="east")
    await clusters.put("before")
    await clusters.wait_until_found({"before": "1"})
    assert "shardingName" not in (await clusters.synced())["status"]

    try:
        await asyncio.gather(
            *(fleet.start(f"{name}-2", sharding_name="east") for name in ("watcher", "cluster-synchro"))
        )
        await until(clusters.get, lambda it: it["status"].get("shardingName") == "east")
        await clusters.wait_for_event("cluster_not_ready", "Shutdown")
        await eventually(
            lambda: fleet.metric("watcher-2", "sandfleet_watcher_lists_total", cluster=clusters.name)
        )
        await clusters.put("during")
        await clusters.wait_until_found({"before": "1", "during": "1"})
        await eventually(lambda: published_by("watcher-2"))
        assert await fleet.metric("watcher-2", "sandfleet_watcher_lists_total", cluster=MEMBER) is None

        await clusters.apply()
        await until(clusters.synced, lambda it: "shardingName" not in it["status"])
        for name in ("watcher-2", "cluster-synchro-2"):
            await fleet.stop(name)
        await clusters.drop("before")
        await clusters.wait_until_found({"during": "1"})
    finally:
        for name in ("watcher", "cluster-synchro"):
            await fleet.stop(f"{name}-2")
            await fleet.kube.call("DELETE", LEASES.path(SYSTEM_NAMESPACE, f"sandfleet-{name}---east"))
