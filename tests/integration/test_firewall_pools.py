"""Pools with the firewall, as far as the API server goes. tests/e2e runs their Pods."""

import os
import uuid

import pytest

from sandfleet.cli.observe.doctor import firewall as doctor
from sandfleet.egress import pod
from sandfleet.envd.pod import TRUST_DIRECTORY_VARIABLE
from sandfleet.gateway import dialing
from sandfleet.gateway.address import Refusal
from sandfleet.kube import Rejected
from sandfleet.kube.resource import ENDPOINT_SLICES, NAMESPACES, SERVICES
from sandfleet.messages.internal import Route
from sandfleet.resources.names import SANDBOX_SETS, SANDBOX_TEMPLATES, SANDBOXES
from tests.support.agents import initialised_agent
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import pod_template


async def enforce(world, level, namespace=None):
    labels = {"pod-security.kubernetes.io/enforce": level}
    await world.kube.patch(NAMESPACES, "", namespace or world.namespace, {"metadata": {"labels": labels}})


async def shown_firewall(world, name):
    async def shown():
        return (await world.sandbox(name))["status"].get("firewall")

    return await eventually(shown)


async def test_g14_pod_securitys_refusal_is_named_by_the_pool_the_claim_and_the_doctor(world):
    async def refused():
        return [each for each in await doctor.check(world.bus) if world.namespace in each.found]

    remedy = f"Label the namespace {world.namespace} pod-security.kubernetes.io/enforce=privileged"
    await enforce(world, "baseline")
    await world.apply_pool(1, firewall={})

    await world.wait_for_reason("FirewallUnavailable", saying=remedy)
    [finding] = await eventually(refused)
    assert finding.verdict == "failed" and remedy in finding.advice
    error = (await world.claim("cold", createOnNoStock=True))["error"]
    assert "FirewallUnavailable" in error["message"] and remedy in error["message"]

    await enforce(world, "privileged")
    [name] = await world.warm_names()
    shown, its_pod = await shown_firewall(world, name), await world.pod(name)
    assert (shown["podIP"], shown["podUID"]) == (its_pod["status"]["podIP"], its_pod["metadata"]["uid"])
    api_server = (await world.kube.get(SERVICES, "default", "kubernetes"))["spec"]["clusterIP"]
    assert f"{api_server}/32" in shown["boundary"]["blocked"]
    assert its_pod["spec"]["initContainers"][0]["name"] == pod.CONTAINER


async def test_g14_a_mistake_in_the_defaults_is_refused_and_no_refill_goes_without_them(world):
    headers = {"a.com": [{"transform": {"headers": {"Authorization": "literal-key"}}}]}
    for defaults, cause in (({"denyOut": ["example.com"]}, "no domain"), ({"rules": headers}, "headers")):
        with pytest.raises(Rejected, match=cause) as refusal:
            await world.apply_pool(1, firewall={"defaults": defaults})
        assert "literal-key" not in str(refusal.value)

    await world.full_pool(1)
    await world.apply_pool(1, firewall={"defaults": {"allowInternet": False}})

    said = await world.wait_for_reason("InvalidSpec", saying="defaults.allowInternet: unknown field")
    assert "refills" not in said["message"]

    async def claimer_knows():
        return (await world.client.pools(world.namespace))[0].problem

    await eventually(claimer_knows)
    assert "unknown field" in (await world.claim("warm"))["error"]["message"]
    [name] = await world.warm_names()
    with pytest.raises(Rejected, match="cannot gain or lose"):
        await world.kube.patch(SANDBOXES, world.namespace, name, {"spec": {"firewall": {}}})

    # Stock without the new defaults goes at once, although no new sandbox can take its place.
    await enforce(world, "baseline")
    await world.apply_pool(1, firewall={"defaults": {"allowInternetAccess": False}})
    await world.wait_until_gone(SANDBOXES, name)


@pytest.mark.system
async def test_g14_the_boundary_follows_the_api_servers_address_and_the_settings(world):
    async def blocks():
        blocked = (await shown_firewall(world, name))["boundary"]["blocked"]
        return [each in blocked for each in ("203.0.113.7/32", "198.51.100.0/24")]

    await world.apply_pool(1, firewall={})
    [name] = await eventually(world.warm_names)
    assert await blocks() == [False, False]

    moved = {"addressType": "IPv4", "endpoints": [{"addresses": ["203.0.113.7"]}]}
    await world.apply(ENDPOINT_SLICES, "EndpointSlice", "kubernetes", "default", **moved)
    try:
        await eventually_equal(blocks, [True, False])
    finally:
        await world.kube.call("DELETE", f"{ENDPOINT_SLICES.path('default')}/kubernetes")
    await world.restart("pod-keeper", blocked_ranges="198.51.100.0/24")
    await eventually_equal(blocks, [False, True])


async def test_g14_a_sandbox_takes_the_firewall_of_its_template_and_cannot_lose_it(world):
    closed = {"defaults": {"allowInternetAccess": False}}
    spec = {"template": pod_template(), "firewall": closed}
    await world.apply(SANDBOX_TEMPLATES, "SandboxTemplate", "closed", spec=spec)
    await world.apply(SANDBOXES, "Sandbox", "own", spec={"templateRef": {"name": "closed"}})

    await shown_firewall(world, "own")

    assert (await world.sandbox("own"))["spec"]["firewall"] == closed
    with pytest.raises(Rejected, match="cannot gain or lose"):
        await world.kube.patch(SANDBOXES, world.namespace, "own", {"spec": {"firewall": None}})


@pytest.mark.system
async def test_a_template_gets_the_firewall_where_it_can_run(live_world):
    world = live_world

    async def has_firewall(namespace):
        pools = await world.objects(SANDBOX_SETS, namespace=namespace)
        return ["firewall" in pool["spec"] for pool in pools if "owner" in pool["spec"]]

    async def build_in(namespace):
        build = {"namespace": namespace, "id": str(uuid.uuid4()), "template": "app"}
        build_id = (await world.ask("register-build", build))["build"]["id"]
        await world.ask("start-build", {"namespace": namespace, "build": build_id, "fromImage": "python:3"})

    await world.restart("template-builder", firewall="true", isolating_runtime_classes="gvisor")
    baseline, gvisor, vouched = [await world.new_namespace() for _ in range(3)]
    await world.apply_owner(namespaces=[world.namespace, baseline, gvisor, vouched])
    await enforce(world, "baseline", baseline)
    isolated = {"spec": pod_template()["spec"] | {"runtimeClassName": "gvisor"}}
    await world.apply_pool(0, namespace=gvisor, template=isolated)
    await world.apply_pool(0, namespace=vouched, template=isolated, firewall={})

    for namespace, expected in ((world.namespace, True), (baseline, False), (gvisor, False), (vouched, True)):
        await build_in(namespace)
        await eventually_equal(lambda each=namespace: has_firewall(each), [expected])

    await enforce(world, "privileged", baseline)
    await world.restart("template-builder", firewall="true")
    await eventually_equal(lambda: has_firewall(baseline), [True])


async def test_commands_get_the_trust_variables_and_nothing_leads_to_the_firewalls_ports(tmp_path):
    with initialised_agent(tmp_path, **{TRUST_DIRECTORY_VARIABLE: str(tmp_path)}) as agent:
        for user in ("user", "nobody") if os.geteuid() == 0 else ("user",):
            said = await agent.sdk().commands.run("echo $NODE_EXTRA_CA_CERTS", user=user, cwd="/")
            assert said.stdout == f"{tmp_path}/authority.pem\n"

    route = Route(id="box", state="running", ip="127.0.0.1", firewall=True)
    for port in pod.PORTS:
        with pytest.raises(Refusal, match="firewall"):
            await dialing.Dialer(None, None, None).dial(dialing.Destination(route, port))
