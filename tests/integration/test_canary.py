"""The simulated node runs nothing, so these tests report each probe's outcome. tests/e2e has real packets."""

import asyncio

import pytest

from sandfleet.cli.observe.doctor import network
from sandfleet.kube.resource import NAMESPACES, NETWORK_POLICIES, PODS
from sandfleet.pod_keeper.canary import manifests, verdicts
from sandfleet.resources.names import POOL_AUTOSCALERS, SANDBOX_CLAIMS
from tests.support.fleet_pools import FleetPool
from tests.support.shards import Sharding, name_in
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import code, condition, name_of, pod_template

POLICY = "sandfleet-sandboxes"
RESTRICTED = {
    "runAsNonRoot": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


async def end_probe(world, outcome, namespace=None):
    async def running():
        probes = await world.objects(PODS, f"{manifests.LABEL}=probe", namespace)
        return [each for each in probes if each["status"]["phase"] == "Running"]

    [probe] = await eventually(running)
    assert [each["name"] for each in probe["metadata"]["ownerReferences"]] == [POLICY]
    [container] = probe["status"]["containerStatuses"]
    ended = container | {"ready": False, "state": {"terminated": {"exitCode": 0, "message": outcome}}}
    place, status = (
        (probe["metadata"]["namespace"], name_of(probe)),
        {"phase": "Succeeded", "containerStatuses": [ended]},
    )
    await world.kube.patch(PODS, *place, {"status": status}, subresource="status")
    await eventually_equal(lambda: world.kube.get(PODS, *place), None)


async def finding(world):
    found = network.judge(await world.status("pod-keeper"))
    return next((each for each in found if world.namespace in each.found), None)


async def reasons(world):
    return [condition(each).get("reason") for each in await world.warm_sandboxes()]


async def stored_verdict(world):
    verdict = verdicts.Verdict.read(await world.kube.get(NETWORK_POLICIES, world.namespace, POLICY))
    return verdict and verdict.enforced


async def test_g14_only_a_proof_lets_sandboxes_out_and_claimed_ones_are_left_alone(world):
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    await world.kube.patch(NAMESPACES, "", world.namespace, {"metadata": {"labels": labels}})
    template = pod_template(securityContext=RESTRICTED)
    await world.full_pool(2, template=template)
    claimed = await world.client.claim("pool", namespace=world.namespace)
    await claimed.pause(accept_data_loss=True)
    await world.wait_until_full(2)
    warm = await world.warm_names()

    # As at an upgrade: stock that exists is held back, and a run that shows nothing changes nothing.
    await world.restart("pod-keeper", open_clusters="elsewhere")
    await end_probe(world, "unreachable")
    await world.wait_for_reason("NetworkCheckPending", saying="did not reach its listener")
    waiting = asyncio.create_task(world.claim("waits", createOnNoStock=False, timeoutSeconds=80))
    await world.wait_until_waiting(1)

    await end_probe(world, "open")
    await world.wait_for_reason("NetworkUnconfined", saying="hub to the pod keeper's --open-clusters")
    await world.apply_pool(0, "empty", template=template)
    replies = [
        await waiting,
        await world.claim("warm", speculate=True, timeoutSeconds=80),
        await world.claim(
            "new", pool="empty", createOnNoStock=True, reserveFailedSandbox=True, timeoutSeconds=80
        ),
    ]
    for reply in replies:
        assert code(reply) == "setup_failed" and "NetworkUnconfined" in reply["error"]["message"], reply
    await world.apply(SANDBOX_CLAIMS, "SandboxClaim", "declared", spec={"templateName": "pool"})

    async def declared():
        status = (await world.kube.get(SANDBOX_CLAIMS, world.namespace, "declared")).get("status", {})
        return status.get("phase") == "Completed" and status

    assert "NetworkUnconfined" in (await eventually(declared))["message"]
    said = await finding(world)
    assert said.verdict == "failed" and "enforces NetworkPolicy" in said.advice
    assert await world.metric("pod-keeper", "sandfleet_canary_namespaces", state="unconfined") == 1
    await world.some_events("network_unconfined")
    await claimed.resume()
    assert {name_of(pod) for pod in await world.objects(PODS)} == {*warm, claimed.name}

    # A repair is noticed, and its proof outlives the pod keeper and runs that cannot start.
    await world.restart("pod-keeper", open_clusters="elsewhere")
    await end_probe(world, "enforced")
    await world.wait_until_full(2)
    await eventually_equal(lambda: stored_verdict(world), True)
    before = await world.warm_sandboxes()
    await world.restart("pod-keeper", open_clusters="elsewhere", canary_seconds=1, agent_image="")
    await world.some_events("network_overdue")
    said = await finding(world)
    assert said.verdict == "warning" and "--agent-image" in said.advice
    assert await world.warm_sandboxes() == before and await world.warm_names() == warm


async def test_g14_no_proof_lets_out_a_sandbox_in_its_nodes_network(world):
    await world.full_pool(1, template={"spec": pod_template()["spec"] | {"hostNetwork": True}})

    await world.restart("pod-keeper", open_clusters="elsewhere")
    await end_probe(world, "enforced")
    await eventually_equal(lambda: stored_verdict(world), True)

    await world.wait_for_reason("NetworkUnconfined", saying="hostNetwork")
    refused = await world.claim("new", createOnNoStock=True, timeoutSeconds=80)
    assert code(refused) == "setup_failed" and "hostNetwork" in refused["error"]["message"]
    await world.scale(2)
    await eventually_equal(lambda: reasons(world), ["NetworkUnconfined"] * 2)
    assert len(await world.objects(PODS)) == 1
    await world.full_pool(2)


@pytest.mark.system
async def test_g14_the_canary_gets_room_in_a_full_quota_and_tests_no_policy_that_is_not_there(world):
    await world.full_pool(2)
    await world.apply_quota("pods", {"pods": "2"})

    await world.restart("pod-keeper", open_clusters="elsewhere")
    await end_probe(world, "enforced")
    await world.wait_until_full(2)

    policy = await world.kube.get(NETWORK_POLICIES, world.namespace, POLICY)
    await world.stop("pod-keeper")
    await world.kube.delete(NETWORK_POLICIES, world.namespace, POLICY, uid=policy["metadata"]["uid"])
    await world.start("pod-keeper", open_clusters="elsewhere", network_policy=False)
    await world.wait_for_reason("NetworkUnconfined", saying="has no NetworkPolicy")


@pytest.mark.system
async def test_g14_each_shard_tests_its_namespaces_and_a_crash_leaves_no_pod(world):
    passing, failing = [await world.new_namespace(name_in(bucket)) for bucket in (3, 27)]
    async with Sharding(world) as sharding:
        await sharding.resize(2)
        await sharding.start("pod-keeper", 0, 1, open_clusters="elsewhere")
        await sharding.wait_for(members=2)
        for namespace in (passing, failing):
            await world.apply_pool(1, namespace=namespace)
        await end_probe(world, "enforced", passing)
        await world.wait_until_full(1, namespace=passing)
        await eventually(lambda: world.objects(PODS, f"{manifests.LABEL}=probe", failing))
        *found, _ = network.judge(await world.status("pod-keeper"))  # The last names the accepted cluster.
        assert [(each.verdict, each.found.split("/")[1]) for each in found] == [
            ("ok", passing),
            ("warning", failing),
        ]
        assert await world.objects(PODS, f"!{manifests.LABEL}", failing) == []

        for name in ("pod-keeper", "pod-keeper-1"):
            await world.kill(name)
        await world.start("pod-keeper")
        await eventually_equal(lambda: world.objects(PODS, manifests.LABEL, failing), [])
        await world.wait_until_full(1, namespace=failing)


async def test_g14_claims_pass_over_a_member_in_which_the_canary_cannot_run(fleet):
    await fleet.restart("pod-keeper", open_clusters="hub,member-2", agent_image="missing.invalid/image")
    async with FleetPool(fleet) as pool:
        await pool.apply(0, "member-1=1")
        await pool.wait_for_problem("member-1", "NetworkUnverified")
        assert "its listener failed" in (await pool.rows())["member-1"].problem

        refused = await fleet.claim("there", clusters=["member-1"])
        assert code(refused) == "setup_failed" and "NetworkUnverified" in refused["error"]["message"]
        assert (await fleet.claim("anywhere", createOnNoStock=True))["sandbox"]["cluster"] != "member-1"

        # A pool of size 0 may grow for a claim that waits.
        waiting = asyncio.create_task(fleet.claim("waits", createOnNoStock=False, timeoutSeconds=80))
        await fleet.wait_for_step("waits", "waiting_for_stock", "member-1: NetworkUnverified")
        await pool.apply(1, "member-1=1,*=0")
        assert (await waiting)["sandbox"]["cluster"] == "hub"


@pytest.mark.system
async def test_g14_an_autoscaler_warms_in_a_member_what_the_hub_holds_back(fleet):
    await fleet.restart("pod-keeper", open_clusters="member-1,member-2", agent_image="missing.invalid/image")
    async with FleetPool(fleet) as pool:
        await pool.apply(0)
        target = {"apiVersion": "agents.kruise.io/v1alpha1", "kind": "SandboxSet", "name": "pool"}
        spec = {"scaleTargetRef": target, "minReplicas": 1, "maxReplicas": 4, "demandPolicy": {}}
        await fleet.apply(POOL_AUTOSCALERS, "PoolAutoscaler", "pool", spec=spec)

        await pool.wait_for_stock(0, 1, 0)
        await fleet.delete(POOL_AUTOSCALERS, "pool")
