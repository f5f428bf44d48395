"""TrafficPolicy and GlobalTrafficPolicy, from the API server to a sandbox's packets."""

import pytest

from sandfleet.kube import Rejected
from sandfleet.resources.names import OWNER_LABEL, TRAFFIC_POLICIES
from tests.support.agent_pools import agent_spec, claim, container_of
from tests.support.internet import reached
from tests.support.traffic_policies import REJECT_ALL, apply_policy, delete_policy, programmed
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import pod_template


def allowing(*peers, **more):
    return {"egress": {"rules": [{"action": "allow", "to": list(peers), **more}]}}


ANYWHERE, NAME = {"cidr": "0.0.0.0/0"}, {"fqdn": "example.com"}
MALFORMED = [
    (allowing({"cidr": "203.0.113.300/24"}), "to[0].cidr"),
    (allowing({"cidr": "203.0.113.0/33"}), "to[0].cidr"),
    (allowing({"cidr": "203.0.013.0/24"}), "leading zero"),
    (allowing({"fqdn": "https://example.com"}), "to[0].fqdn"),
    (allowing({"fqdn": "203.0.113.7"}), "to[0].fqdn"),
    (allowing(), "would allow every destination"),
    (allowing({}), "either a cidr or an fqdn"),
    (allowing(ANYWHERE | NAME), "either a cidr or an fqdn"),
    (allowing({"service": {"name": "db"}}), "does not look up a service"),
    (allowing({"workload": {"namespace": "a", "selector": {}}}), "does not look up a workload"),
    (allowing(NAME, action="reject"), "an fqdn cannot be rejected"),
    (allowing(NAME, ports=[{"port": 22}]), "only TCP ports 80 and 443"),
    (allowing(ANYWHERE, ports=[{"protocol": "ICMP", "port": 1}]), "ICMP has no ports"),
    (allowing(ANYWHERE, ports=[{"port": 9, "endPort": 8}]), "endPort needs"),
    (allowing(ANYWHERE, **{"from": [ANYWHERE]}), "spec.selector says"),
    (allowing(*[ANYWHERE] * 21), "at most 20"),
    ({"ingress": {"rules": [REJECT_ALL]}}, "only for what leaves"),
    ({"selector": {"matchExpressions": [{"key": "a", "operator": "In"}]}}, "need values"),
]


async def test_a_malformed_policy_is_refused_by_name_and_the_old_one_stays(world):
    stored = await apply_policy(world, "rules", REJECT_ALL)
    for change, cause in MALFORMED:
        with pytest.raises(Rejected) as refusal:
            await world.kube.patch(TRAFFIC_POLICIES, world.namespace, "rules", {"spec": change})
        assert cause in str(refusal.value), change
    assert (await world.kube.get(TRAFFIC_POLICIES, world.namespace, "rules"))["spec"] == stored["spec"]

    valid = allowing({"fqdn": "*.Example.com."}, {"cidr": "2001:0db8::1/32"}, ports=[{"port": 443}])
    written = await world.kube.patch(TRAFFIC_POLICIES, world.namespace, "rules", {"spec": valid})
    assert written["metadata"]["generation"] == 2


async def test_a_sandbox_that_cannot_obey_its_policy_is_not_handed_out(world):
    template = pod_template() | {"metadata": {"labels": {"tier": "evaluation"}}}
    await world.full_pool(2, template=template)
    await apply_policy(world, "closed", REJECT_ALL, labels={"tier": "evaluation", OWNER_LABEL: world.owner})
    await programmed(world, "closed")  # It selects nothing until a claim.

    error = (await world.claim("refused", labels={"tier": "other"}))["error"]
    assert error["code"] == "forbidden"
    assert "TrafficPolicy closed" in error["message"] and "spec.firewall" in error["message"]
    assert not await world.locks()

    await apply_policy(world, "closed", REJECT_ALL, labels={"tier": "evaluation"})
    assert f"{world.namespace}/pool" in (await programmed(world, "closed", "NoFirewall"))["message"]

    await apply_policy(world, "closed", REJECT_ALL, labels={"tier": "other"})
    await programmed(world, "closed")
    assert "sandbox" in await world.claim("served", labels={"tier": "other"})


async def test_g14_a_programmed_policy_holds_whatever_the_owner_allows(live_world, internet):
    world = live_world
    targets = one, two, three = "https://one.test", "https://two.test", "https://three.test"
    ours = {OWNER_LABEL: world.owner}
    names = {"action": "allow", "to": [{"fqdn": "one.test"}, {"fqdn": "two.test"}]}
    await world.full_pool(1, **agent_spec(firewall={}))
    await apply_policy(world, "sites", names, REJECT_ALL, labels=ours)
    await programmed(world, "sites")

    sandbox = await claim(world, network={"allowOut": ["0.0.0.0/0"]})
    assert await reached(sandbox, *targets) == {one, two}

    address = {"action": "reject", "to": [{"cidr": f"{internet.address('two.test')}/32"}]}
    await apply_policy(world, world.owner, address, labels=ours, is_global=True)
    try:
        await programmed(world, world.owner, is_global=True)
        assert await reached(sandbox, *targets) == {one}
        sources = {each.source for each in (await sandbox.denials()).denials}
        assert sources == {"TrafficPolicy sites", f"GlobalTrafficPolicy {world.owner}"}
    finally:
        await delete_policy(world, world.owner, is_global=True)
    await delete_policy(world, "sites")
    await eventually_equal(lambda: reached(sandbox, *targets), {one, two, three})


async def test_g14_a_policy_on_an_owner_holds_in_the_warm_stock_of_its_templates(live_world, internet):
    world, allowed, denied = live_world, *(internet.address(name) for name in ("a.test", "b.test"))
    spec = agent_spec(firewall={}, owner=world.owner)
    command = container_of(spec)["command"]
    command[-1] = f"curl -s {denied}; curl -s {allowed}\n{command[-1]}"
    rule = {"action": "reject", "to": [{"cidr": f"{denied}/32"}]}
    await apply_policy(world, "owner", rule, labels={OWNER_LABEL: world.owner})
    await programmed(world, "owner")

    await world.apply_pool(1, **spec)

    assert [each.address for each in await eventually(lambda: internet.requests)] == [allowed]
