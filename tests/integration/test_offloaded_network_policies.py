"""Nothing escapes a NetworkPolicy of the hub in silence by running in a member."""

from sandfleet.kube.resource import NETWORK_POLICIES, PODS
from sandfleet.resources.names import OFFLOADINGS, SANDBOX_SETS
from tests.support.fleet_pools import FleetPool
from tests.support.mirrors import Mirror, remote_pod


async def isolate(mirror, name, **labels):
    spec = {"podSelector": {"matchLabels": labels}, "policyTypes": ["Egress"]}
    await mirror.put(NETWORK_POLICIES, "NetworkPolicy", name, spec=spec)


async def ignore(mirror, names):
    word = {"metadata": {"annotations": {"sandfleet.io/ignore-network-policies": names}}}
    await mirror.hub.patch(OFFLOADINGS, mirror.namespace, "offloading", word)


async def test_a_pod_that_a_policy_selects_waits_until_that_is_accepted(mirror):
    await isolate(mirror, "no-egress", app="db")
    await mirror.put(PODS, "Pod", "db", labels={"app": "db"}, **remote_pod())
    held = await mirror.wait_for_source(
        PODS, "db", lambda pod: pod["status"].keys() & {"reason", "startTime"}
    )
    assert "NetworkPolicy no-egress" in held["status"].get("message", "")
    await mirror.run_pod("other")
    assert await mirror.copy(PODS, "db") is None

    await ignore(mirror, "no-egress")
    await mirror.wait_until_ready("db")

    await isolate(mirror, "for-all")
    await mirror.wait_for_event("db", "LessConfined", "NetworkPolicy for-all selects")


async def test_a_pool_that_a_policy_selects_stays_in_the_hub_until_that_is_accepted(fleet):
    async with FleetPool(fleet) as pool:
        mirror = Mirror(fleet)
        await isolate(mirror, "for-all")
        await pool.apply(0)
        await mirror.wait_for_event("pool", "FailedReflection", "NetworkPolicy for-all")
        mirror.remote = (await mirror.offloading())["status"]["remoteNamespaceName"]
        assert await mirror.copy(SANDBOX_SETS, "pool") is None

        await ignore(mirror, "*")
        await mirror.wait_for_copy(SANDBOX_SETS, "pool")
