"""The NetworkPolicy lets sandboxes reach their cluster's resolver. No test sends anything to one."""

from ipaddress import ip_address

import pytest

from sandfleet.kube.resource import NETWORK_POLICIES, SERVICES
from tests.support.waiting import eventually_equal


@pytest.mark.system
async def test_sandboxes_may_reach_port_53_of_a_resolver_that_is_no_pod(world, tmp_path):
    async def name_servers():
        policy = await world.kube.get(NETWORK_POLICIES, world.namespace, "sandfleet-sandboxes")
        rule, of_openshift = [rule for rule in policy["spec"]["egress"] if "ports" in rule]
        assert all("podSelector" in peer for peer in of_openshift["to"])
        assert {port["port"] for port in rule["ports"]} == {53}
        return [peer["ipBlock"]["cidr"] for peer in rule["to"] if "ipBlock" in peer]

    resolv_conf = tmp_path / "resolv.conf"
    resolv_conf.write_text("nameserver 192.0.2.1\nsearch example.com\n")
    await world.restart("pod-keeper", dns_ranges="192.0.2.9", resolv_conf=resolv_conf)
    await world.full_pool(1)
    api = (await world.kube.get(SERVICES, "default", "kubernetes"))["spec"]["clusterIP"]
    assert await name_servers() == ["192.0.2.9/32", f"{ip_address(api) + 9}/32"]

    async def after_a_change():
        """The policy is checked when a sandbox of its namespace changes."""
        await world.scale(3 - (await world.pool())["spec"]["replicas"])
        await world.wait_until_full((await world.pool())["spec"]["replicas"])
        return await name_servers()

    resolv_conf.write_text("nameserver 192.0.2.53\nsearch system.svc.cluster.local svc.cluster.local\n")
    await eventually_equal(after_a_change, ["192.0.2.9/32", "192.0.2.53/32"])
