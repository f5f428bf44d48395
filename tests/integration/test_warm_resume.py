"""A resume takes the Pod of a warm sandbox."""

import asyncio
import contextlib

import pytest

from sandfleet.kube import HUB, Rejected, Resource
from sandfleet.kube.client import MERGE_PATCH
from sandfleet.kube.resource import PODS
from sandfleet.pod_keeper.donors import pod_patch, take_patch
from sandfleet.pod_keeper.pods import Pod, pod_for
from sandfleet.pod_keeper.status import KeptSandbox
from sandfleet.resources import names
from sandfleet.resources.names import SANDBOXES
from sandfleet.resources.sandboxes.templates import template_of
from tests.support.agent_pools import agent_spec, claim, container_of
from tests.support.checkpoints import outcome
from tests.support.pauses import done, kept_by, once, working
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import condition, is_ready, name_of, pod_template

POLICIES = Resource("admissionregistration.k8s.io", "v1", "validatingadmissionpolicies")
BINDINGS = Resource("admissionregistration.k8s.io", "v1", "validatingadmissionpolicybindings")


async def pause(world, sandbox):
    await sandbox.pause(accept_data_loss=True)

    async def reason():
        return condition(await world.sandbox(sandbox.name)).get("reason")

    await eventually_equal(reason, "Paused")


async def paused_sandboxes(world, count, stock):
    await world.full_pool(stock)
    sandboxes = await asyncio.gather(*(claim(world) for _ in range(count)))
    await asyncio.gather(*(pause(world, each) for each in sandboxes))
    await world.wait_until_full(stock)
    return sandboxes


async def settled(world, count):
    """Each Sandbox's Pod, once there are `count`, all ready, and each Pod belongs to just one of them."""

    async def pods_by_sandbox():
        pods = {name_of(pod): pod for pod in await world.objects(PODS)}
        found = {}
        for obj in await world.objects(SANDBOXES):
            sandbox = KeptSandbox.read(HUB, obj)
            assert sandbox.locked or sandbox.warm_pool_id, obj
            if not sandbox.paused:
                assert is_ready(obj) and sandbox.pod_key.name in pods, obj
                meta = pods.pop(sandbox.pod_key.name)["metadata"]
                assert [owner["uid"] for owner in meta["ownerReferences"]] == [sandbox.uid]
                assert (meta["uid"], meta["labels"][names.SANDBOX_ID_LABEL]) == (sandbox.pod_uid, sandbox.id)
                assert meta["labels"].get(names.CLAIM_LABEL) == sandbox.claim
                found[name_of(obj)] = meta["name"]
        assert (len(found), list(pods)) == (count, [])
        return found

    return await eventually(pods_by_sandbox)


async def test_a_resume_runs_in_a_warm_pod_under_its_own_id_and_can_do_so_again(world):
    [sandbox] = await paused_sandboxes(world, 1, stock=1)
    identity = sandbox.id, sandbox.name, sandbox.headers

    for _ in range(2):
        [donor] = await world.warm_sandboxes()
        await sandbox.resume()
        assert (sandbox.id, sandbox.name, sandbox.headers) == identity
        assert (await settled(world, 2))[sandbox.name] == name_of(donor)
        assert (await world.sandbox(sandbox.name))["status"]["podInfo"] == donor["status"]["podInfo"]

        marks = (await world.pod_of(sandbox.name))["metadata"]["labels"]
        await world.kube.patch(PODS, world.namespace, name_of(donor), {"metadata": {"labels": None}})

        async def labels():
            return (await world.pod_of(sandbox.name))["metadata"].get("labels", {}).get(names.OWNER_LABEL)

        await eventually_equal(labels, marks[names.OWNER_LABEL])
        await pause(world, sandbox)
        await settled(world, 1)
        await world.wait_until_full(1)

    await sandbox.resume()
    await world.delete(PODS, name_of(await world.pod_of(sandbox.name)), gracePeriodSeconds=0)
    await world.wait_for_state(sandbox.id, "ended", "pod_lost")
    assert [each["sandbox"] for each in await world.some_events("warm_pod_taken", 3)] == [sandbox.id] * 3
    assert [each["sandbox"] for each in await eventually(lambda: world.events("sandbox_ended"))] == [
        sandbox.id
    ]
    assert not await world.events("members_failed")


@pytest.mark.system
async def test_a_pause_of_files_resumes_into_warm_stock_with_its_files_variables_and_token(live_world):
    world, spec = live_world, agent_spec(volumeClaimTemplates=None)
    container_of(spec).update(volumeMounts=[], command=["python3", "-m", "sandfleet.agent"])
    await world.full_pool(1, **spec)
    sandbox = await working(world, env_vars={"KEY": "value"})

    async def resume_warm():
        await world.wait_until_full(1)
        [donor] = await world.warm_names()
        resumed = await done(world, "resume", sandbox)
        assert (await settled(world, 2))[sandbox.name] == donor
        assert await kept_by(sandbox) == ("work", None)
        assert (await sandbox.run("printf $KEY; sleep 9999 > /dev/null 2>&1 &")).stdout == "value"
        return donor, resumed

    await done(world, "pause", sandbox, mode="files")
    pod, _ = await resume_warm()
    assert (await outcome(world, "by-pod", podName=pod))["phase"] == "Succeeded"

    await done(world, "pause", sandbox, mode="memory")
    await done(world, "resume", sandbox)
    assert await kept_by(sandbox) == ("work", "S")

    await done(world, "pause", sandbox, mode="memory")
    await world.delete(PODS, pod)
    await once(world, sandbox, lambda each: each.loss)
    _, resumed = await resume_warm()
    assert resumed["lost"]["what"] == "memory"


async def test_a_resume_starts_cold_without_stock_of_its_own_template(world):
    outdated, unstocked = await paused_sandboxes(world, 2, stock=2)
    await world.full_pool(0)
    await unstocked.resume()
    await world.full_pool(1, template=pod_template(env=[{"name": "NEW", "value": "1"}]))
    [warm] = await world.warm_names()

    await outdated.resume()

    assert await settled(world, 3) == {name: name for name in (outdated.name, unstocked.name, warm)}


async def test_a_policy_against_changing_a_pods_owner_costs_one_donor_and_a_cold_start(world):
    [sandbox] = await paused_sandboxes(world, 1, stock=2)
    warm = await world.warm_names()
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["pods"]}
    here = {"matchLabels": {"kubernetes.io/metadata.name": world.namespace}}
    keeps_owner = "object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences"
    policy = {
        "matchConstraints": {"resourceRules": [rule], "namespaceSelector": here},
        "validations": [{"expression": keeps_owner}],
    }
    binding = {"policyName": world.namespace, "validationActions": ["Deny"]}

    async def is_refused():
        path, disown = PODS.path(world.namespace, min(warm)), {"metadata": {"ownerReferences": None}}
        with contextlib.suppress(Rejected):
            await world.kube.call("PATCH", path, disown, query={"dryRun": "All"}, content_type=MERGE_PATCH)
            return False
        return True

    try:
        for resource, spec in ((POLICIES, policy), (BINDINGS, binding)):
            await world.kube.create(resource, {"metadata": {"name": world.namespace}, "spec": spec})
        await eventually(is_refused)
        await sandbox.resume()
        assert (await settled(world, 3))[sandbox.name] == sandbox.name
    finally:
        for resource in (BINDINGS, POLICIES):
            await world.kube.call("DELETE", resource.path("", world.namespace))
    assert len(warm & await world.warm_names()) == 1


async def test_g1_claims_and_resumes_that_race_for_stock_never_share_a_pod(world):
    sandboxes = await paused_sandboxes(world, 6, stock=6)

    async def claim_after(index):
        """Each aims at the moment in which a resume has named a Pod, and has yet to take its donor."""
        resuming = asyncio.create_task(sandboxes[index].resume())
        while (await world.sandbox(sandboxes[index].name))["status"]["phase"] == "Paused":
            pass
        claimed = await claim(world)
        await resuming
        return claimed

    unopposed = asyncio.gather(*(each.resume() for each in sandboxes[4:]))
    claimed = await asyncio.gather(*(claim_after(index) for index in range(4)))
    await unopposed

    pods = await settled(world, 16)
    assert all(pods[each.name] == each.name for each in claimed)
    assert sum(pods[each.name] != each.name for each in sandboxes) >= 2  # The claims can win only four.


@pytest.mark.system
async def test_g12_a_keeper_that_dies_after_any_step_loses_and_leaks_no_pod(world):
    """Each sandbox is left as a dead keeper would leave it. Then things move on, and another takes over."""
    cases = [(steps, then) for then in ("nothing", "deleted", "paused") for steps in (1, 2, 3)]
    cases += [(2, "pod deleted"), (3, "late cold pod"), (1, "donor claimed")]
    sandboxes = await paused_sandboxes(world, len(cases), stock=len(cases))
    donors = await world.warm_names()
    await world.stop("pod-keeper")
    taken = (await claim(world)).name
    donors = [*donors - {taken}, taken]

    async def patch(resource, name, body, **options):
        return await world.kube.patch(resource, world.namespace, name, body, **options)

    expected = {taken: taken}
    for (steps, then), name, donor in zip(cases, (each.name for each in sandboxes), donors, strict=True):
        await patch(SANDBOXES, name, {"spec": {"paused": False}})
        named = {"status": {"phase": "Resuming", "podName": donor}}
        whole = await patch(SANDBOXES, name, named, subresource="status")
        sandbox = KeptSandbox.read(HUB, whole)
        if steps >= 2:
            await patch(SANDBOXES, donor, take_patch(sandbox))
        if steps >= 3:
            await patch(PODS, donor, pod_patch(sandbox, Pod.read(HUB, await world.pod(donor))))
        match then:
            case "deleted":
                await world.delete(SANDBOXES, name)
            case "paused":
                await patch(SANDBOXES, name, {"spec": {"paused": True}})
            case "pod deleted":
                await world.delete(PODS, donor, gracePeriodSeconds=0)
            case "late cold pod":
                await world.kube.create(PODS, pod_for(sandbox, template_of(whole["spec"], None)))
        if then in ("nothing", "late cold pod"):
            expected[name] = donor
    await world.start("pod-keeper")

    pods = await settled(world, len(cases) + 7)
    assert {name: pods[name] for name in expected} == expected
    assert not {each["sandbox"] for each in await world.events("sandbox_ended")} - {s.id for s in sandboxes}
