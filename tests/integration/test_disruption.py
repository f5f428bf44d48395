"""Sandboxes while nodes are drained, scaled down and deleted."""

import contextlib

import pytest

from sandfleet.kube import KubeError, Resource
from sandfleet.kube.resource import NODES, PODS
from sandfleet.resources.names import SANDBOXES
from tests.support.fleet_pools import FleetPool
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import code, condition, is_ready, name_of, pod_template

BUDGETS = Resource("policy", "v1", "poddisruptionbudgets")
NO_EVICTION = {
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    "karpenter.sh/do-not-disrupt": "true",
}
CLAIMED = "agents.kruise.io/sandbox-claimed"
CORDON = {"unschedulable": True}
SCALE_DOWN = {"taints": [{"key": "ToBeDeletedByClusterAutoscaler", "value": "1", "effect": "NoSchedule"}]}


@contextlib.asynccontextmanager
async def node_with(kube, spec, name="hub-node"):
    await kube.patch(NODES, "", name, {"spec": spec})
    try:
        yield
    finally:
        await kube.patch(NODES, "", name, {"spec": {"unschedulable": None, "taints": None}})


async def marks(world, name):
    meta = (await world.pod(name))["metadata"]
    keys = (*NO_EVICTION, CLAIMED, "sandfleet.io/owner", "sandfleet.io/claim", "sandfleet.io/batch")
    return {key: value for key, value in (meta["labels"] | meta["annotations"]).items() if key in keys}


async def wait_until_claimer_has_no_stock(world):
    async def available():
        return [pool.available for pool in await world.client.pools(world.namespace)]

    await eventually_equal(available, [0])


def claimed_by(world, claim):
    return NO_EVICTION | {CLAIMED: "true", "sandfleet.io/owner": world.owner, "sandfleet.io/claim": claim}


async def test_a_pod_is_protected_before_its_claim_and_a_budget_can_select_it_by_owner(world):
    await world.full_pool(1)
    [name] = await world.warm_names()
    assert await marks(world, name) == NO_EVICTION | {CLAIMED: "false"}

    await world.claim("job", batch="run", labels={"app": "trusted"})

    await eventually_equal(
        lambda: marks(world, name), claimed_by(world, "job") | {"sandfleet.io/batch": "run"}
    )
    assert "app" not in (await world.pod(name))["metadata"]["labels"]
    selector = {"matchLabels": {CLAIMED: "true", "sandfleet.io/owner": world.owner}}
    await world.apply(
        BUDGETS, "PodDisruptionBudget", "ours", spec={"selector": selector, "minAvailable": 10**6}
    )

    async def selected():
        return (await world.kube.get(BUDGETS, world.namespace, "ours"))["status"]["currentHealthy"]

    await eventually_equal(selected, 1)
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    with pytest.raises(KubeError, match="disruption budget"):
        await world.kube.call("POST", PODS.path(world.namespace, name, "eviction"), eviction)


async def test_g11_pods_without_marks_get_them_in_place(world):
    await world.full_pool(2)
    claimed = (await world.claim("job"))["sandbox"]["name"]
    await world.wait_until_full(2)
    await world.stop("pod-keeper")
    uids = {name_of(pod): pod["metadata"]["uid"] for pod in await world.objects(PODS)}
    marked = claimed_by(world, "job")
    bare = {"labels": dict.fromkeys(marked.keys() - NO_EVICTION), "annotations": dict.fromkeys(NO_EVICTION)}
    for name in uids:
        await world.kube.patch(PODS, world.namespace, name, {"metadata": bare})

    await world.start("pod-keeper")

    for name in uids:
        wanted = marked if name == claimed else NO_EVICTION | {CLAIMED: "false"}
        await eventually_equal(lambda name=name: marks(world, name), wanted)
    assert {name_of(pod): pod["metadata"]["uid"] for pod in await world.objects(PODS)} == uids


@pytest.mark.parametrize("spec", [CORDON, SCALE_DOWN], ids=["cordon", "autoscaler"])
@pytest.mark.system
async def test_g4_stock_on_a_node_that_is_going_away_is_replaced_and_claimed_sandboxes_stay(world, spec):
    await world.full_pool(2)
    held = (await world.claim("before"))["sandbox"]["name"]
    await world.wait_until_full(2)
    stock = await world.warm_names()

    async with node_with(world.kube, spec):
        await world.wait_for_reason("WaitingForCapacity")
        await wait_until_claimer_has_no_stock(world)
        assert code(await world.claim("during", wait=False, createOnNoStock=False)) == "no_stock"
        for name in stock:
            await world.wait_until_gone(SANDBOXES, name)

    await world.wait_until_full(2)
    assert is_ready(await world.sandbox(held))
    assert all(
        "hub-node" in event["message"] for event in await eventually(lambda: world.events("stock_moved"))
    )


async def test_claims_pass_over_stock_on_a_cordoned_node_before_it_is_replaced(world):
    await world.full_pool(1)
    await world.stop("pod-keeper")

    async with node_with(world.kube, CORDON):
        await wait_until_claimer_has_no_stock(world)
        assert code(await world.claim("during", wait=False, createOnNoStock=False)) == "no_stock"

    assert (await world.claim("after", createOnNoStock=False))["status"] == "claimed"


async def test_pods_that_tolerate_a_cordon_are_never_handed_out_there_and_the_pool_says_why(world):
    template = {"spec": pod_template()["spec"] | {"tolerations": [{"operator": "Exists"}]}}
    await world.full_pool(1, template=template)

    async with node_with(world.kube, CORDON):
        await world.wait_for_reason("MembersFailing", saying="hub-node is cordoned")
        reply = await world.claim("during", createOnNoStock=True)

    assert (code(reply), "hub-node is cordoned" in reply["error"]["message"]) == ("setup_failed", True)


@pytest.mark.parametrize(("finalizers", "why"), [(["example.com/hold"], "is being deleted"), ([], "is gone")])
async def test_stock_on_a_node_that_is_deleted_is_given_up(world, finalizers, why):
    node = f"{world.namespace}-node"
    made = await world.kube.create(NODES, {"metadata": {"name": node, "finalizers": finalizers}})
    try:
        await world.apply_pool(1, template={"spec": pod_template()["spec"] | {"nodeName": node}})
        [pod] = await eventually(lambda: world.objects(PODS))
        await world.kube.delete(NODES, "", node, uid=made["metadata"]["uid"])

        await world.wait_until_gone(SANDBOXES, name_of(pod))

        async def says_why():
            return f"{node} {why}" in condition(await world.pool()).get("message", "")

        await eventually(says_why)
    finally:
        if finalizers:
            await world.kube.patch(NODES, "", node, {"metadata": {"finalizers": None}})


async def test_stock_leaves_a_cordoned_node_of_a_member_and_claimed_pods_there_are_labelled(fleet):
    member = fleet.members["member-1"]
    async with FleetPool(fleet) as pool:
        await pool.apply(0, "member-1=1,*=0")
        await pool.wait_for_stock(0, 1, 0)
        [old] = [name_of(each) async for each in member.items(SANDBOXES, pool.remote)]

        async with node_with(member, CORDON, "member-1-node"):
            await pool.wait_for_problem("member-1", "WaitingForCapacity")
            await eventually_equal(lambda: member.get(SANDBOXES, pool.remote, old), None)

        name = (await fleet.claim("job", createOnNoStock=False))["sandbox"]["name"]

        async def owner():
            return (await member.get(PODS, pool.remote, name))["metadata"]["labels"].get("sandfleet.io/owner")

        await eventually_equal(owner, fleet.owner)
