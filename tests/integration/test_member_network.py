"""Whom the sandboxes of a member admit."""

from sandfleet.kube.resource import NETWORK_POLICIES, PODS
from sandfleet.resources.names import APP_LABEL, COMPONENT_LABEL, SYSTEM_NAMESPACE
from tests.support.fleet_pools import FleetPool
from tests.support.waiting import eventually_equal
from tests.support.world import UNSCHEDULABLE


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

    await fleet.restart("pod-keeper", network_policy=True)
    async with FleetPool(fleet) as pool:
        try:
            await pool.apply(0, "member-1=1")
            await eventually_equal(admitted, [])
            await pool.wait_for_problem("member-1", "WaitingForCapacity")
            assert "--hub-ranges" in (await pool.rows())["member-1"].problem

            await stand_in_for("gateway", "192.0.2.1", "198.51.100.1")
            await pool.wait_for_stock(0, 1, 0)
            await stand_in_for("search", "192.0.2.2", "198.51.100.2")
            await stand_in_for("claimer", "192.0.2.3", "198.51.100.1")
            await eventually_equal(admitted, ["192.0.2.1/32", "192.0.2.3/32", "198.51.100.1/32"])
        finally:
            ours = {"labelSelector": f"{APP_LABEL}=sandfleet"}
            await fleet.kube.call("DELETE", PODS.path(SYSTEM_NAMESPACE), query=ours)
