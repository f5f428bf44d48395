"""Whom sandboxes admit."""

from sandfleet.kube.resource import NETWORK_POLICIES, PODS
from sandfleet.resources.names import APP_LABEL, COMPONENT_LABEL, SYSTEM_NAMESPACE
from tests.support.fleet_pools import FleetPool
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import UNSCHEDULABLE


async def test_a_gateway_outside_the_cluster_is_admitted_and_an_unknown_one_is_named(world):
    async def policy():
        return await world.kube.get(NETWORK_POLICIES, world.namespace, "sandfleet-sandboxes")

    async def pool_names_the_setting():
        return "--gateway-ranges" in str((await world.pool()).get("status"))

    await world.restart("pod-keeper", gateway_ranges="")
    await world.apply_pool(1)
    await eventually(pool_names_the_setting)
    assert (await policy(), await world.objects(PODS)) == (None, [])

    await world.restart("pod-keeper", gateway_ranges="192.0.2.0/24")
    await world.wait_until_full(1)
    [rule] = (await policy())["spec"]["ingress"]
    assert [peer["ipBlock"] for peer in rule["from"] if "ipBlock" in peer] == [{"cidr": "192.0.2.0/24"}]


async def test_a_members_sandboxes_admit_the_gateway_and_the_claimer_alone(fleet):
    async def admitted():
        policy = await pool.copy(NETWORK_POLICIES, "sandfleet-sandboxes")
        assert policy and policy["spec"]["policyTypes"] == ["Ingress", "Egress"], policy
        return [
            peer["ipBlock"]["cidr"] for rule in policy["spec"].get("ingress", ()) for peer in rule["from"]
        ]

    async def stand_in_for(component, pod_ip, host_ip):
        """It is never scheduled, so nothing runs or listens."""
        name, labels = f"{fleet.namespace}-{component}", {APP_LABEL: "sandfleet", COMPONENT_LABEL: component}
        await fleet.apply(PODS, "Pod", name, SYSTEM_NAMESPACE, {"labels": labels}, **UNSCHEDULABLE)
        status = {
            "podIP": pod_ip,
            "podIPs": [{"ip": pod_ip}],
            "hostIP": host_ip,
            "hostIPs": [{"ip": host_ip}],
        }
        await fleet.kube.patch(PODS, SYSTEM_NAMESPACE, name, {"status": status}, subresource="status")

    await fleet.restart("pod-keeper", gateway_ranges="")
    async with FleetPool(fleet) as pool:
        try:
            await pool.apply(0, "member-1=1")
            await pool.wait_for_problem("member-1", "WaitingForCapacity")
            assert "--gateway-ranges" in (await pool.rows())["member-1"].problem
            assert await pool.copy(NETWORK_POLICIES, "sandfleet-sandboxes") is None

            await stand_in_for("gateway", "192.0.2.1", "198.51.100.1")
            await pool.wait_for_stock(0, 1, 0)
            await stand_in_for("search", "192.0.2.2", "198.51.100.2")
            await stand_in_for("claimer", "192.0.2.3", "198.51.100.1")
            await eventually_equal(admitted, ["192.0.2.1/32", "192.0.2.3/32", "198.51.100.1/32"])
        finally:
            ours = {"labelSelector": f"{APP_LABEL}=sandfleet"}
            await fleet.kube.call("DELETE", PODS.path(SYSTEM_NAMESPACE), query=ours)
