"""Sandbox to Pod."""

import json
import time

import pytest

from sandfleet.kube.resource import PODS
from sandfleet.messages import subjects
from sandfleet.messages.base import format_time
from sandfleet.resources.names import SANDBOX_TEMPLATES, SANDBOXES
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import QUOTAS, condition, pod_template


async def apply_sandbox(world, name="box", metadata=None, **spec):
    spec = spec if "templateRef" in spec else {"template": pod_template(), **spec}
    return await world.apply(SANDBOXES, "Sandbox", name, metadata=metadata, spec=spec)


async def wait_for(world, phase, reason, name="box"):
    async def state():
        sandbox = await world.sandbox(name)
        return sandbox["status"]["phase"], condition(sandbox).get("reason")

    await eventually_equal(state, (phase, reason))
    return await world.sandbox(name)


async def pod(world, name="box"):
    return await world.kube.get(PODS, world.namespace, name)


async def test_a_sandbox_gets_its_own_pod_with_no_token_unless_it_asks(world):
    created = await apply_sandbox(world)
    await apply_sandbox(
        world, "trusted", template={"spec": pod_template()["spec"] | {"automountServiceAccountToken": True}}
    )
    assert created["status"] == {"phase": "Pending"}

    status = (await wait_for(world, "Running", "PodReady"))["status"]
    await wait_for(world, "Running", "PodReady", "trusted")

    its_pod = await pod(world)
    assert [owner["uid"] for owner in its_pod["metadata"]["ownerReferences"]] == [created["metadata"]["uid"]]
    ip, uid, node = its_pod["status"]["podIP"], its_pod["metadata"]["uid"], its_pod["spec"]["nodeName"]
    assert (status["sandboxIp"], status["podInfo"]) == (
        ip,
        {"podIP": ip, "podUID": uid, "nodeName": node, "images": ["example:1"]},
    )
    assert "volumes" not in its_pod["spec"]
    assert (await pod(world, "trusted"))["spec"]["volumes"]
    await world.delete(SANDBOXES, "box")
    await world.wait_until_gone(PODS, "box")


async def test_a_sandbox_made_again_does_not_adopt_its_predecessors_pod(world):
    await apply_sandbox(world)
    first = await wait_for(world, "Running", "PodReady")
    await world.stop("pod-keeper")
    await world.stop("hub-controller-manager")
    await world.delete(SANDBOXES, "box")
    await apply_sandbox(world)

    await world.start("pod-keeper")

    second = await wait_for(world, "Running", "PodReady")
    assert second["status"]["podInfo"]["podUID"] != first["status"]["podInfo"]["podUID"]


@pytest.mark.system
async def test_a_whole_cycle_reads_no_sandbox_and_needs_no_garbage_collector(world):
    await world.full_pool(1)
    await world.stop("hub-controller-manager")

    async def reads():
        return (await world.api_requests())["GET", SANDBOXES.group, SANDBOXES.plural]

    async def routes():
        stored = await world.stored("SANDFLEET_ROUTES", f"{subjects.ROUTES}.>")
        return {route["id"]: route["state"] for route in (json.loads(each.body) for each in stored)}

    async def cycles_without_a_read():
        """A leader still reads the sandboxes of its first seconds."""
        before, sandbox = await reads(), await world.client.claim("pool", namespace=world.namespace)
        await world.client.release(sandbox.id)
        await world.wait_until_gone(PODS, sandbox.name)
        await world.wait_until_full(1)
        assert (await routes())[sandbox.id] == "ended"
        return await reads() == before

    await eventually(cycles_without_a_read)


async def test_g9_somebody_elses_pod_of_the_same_name_is_left_alone(world):
    theirs = await world.apply(PODS, "Pod", "box", **pod_template())
    await apply_sandbox(world)
    await wait_for(world, "Pending", "PodNameTaken")
    assert (await pod(world))["metadata"]["uid"] == theirs["metadata"]["uid"]
    assert not {"deletionTimestamp", "ownerReferences", "labels"} & (await pod(world))["metadata"].keys()

    await world.delete(PODS, "box", gracePeriodSeconds=0)

    await wait_for(world, "Running", "PodReady")


async def test_a_lost_pod_is_final_and_a_finished_sandbox_still_goes_at_its_shutdown_time(world):
    await apply_sandbox(world)
    await wait_for(world, "Running", "PodReady")

    await world.delete(PODS, "box", gracePeriodSeconds=0)

    assert "sandboxIp" not in (await wait_for(world, "Failed", "PodLost"))["status"]
    assert await pod(world) is None
    await apply_sandbox(world, shutdownTime=format_time(time.time() + 2))
    await world.wait_until_gone(SANDBOXES, "box")
    await eventually(lambda: world.events("sandbox_expired"))


async def test_a_pod_whose_label_was_removed_is_not_taken_for_lost(world):
    await apply_sandbox(world)
    before = await wait_for(world, "Running", "PodReady")

    await world.kube.patch(PODS, world.namespace, "box", {"metadata": {"labels": None}})

    async def labels():
        return (await pod(world))["metadata"].get("labels")

    await eventually(labels)
    assert (await world.sandbox("box"))["status"] == before["status"]


async def test_a_sandbox_waits_for_its_template_and_for_quota(world):
    await world.apply_quota("none", {"pods": "0"})
    await apply_sandbox(world, templateRef={"name": "base"})
    await wait_for(world, "Pending", "TemplateNotFound")

    await world.apply(SANDBOX_TEMPLATES, "SandboxTemplate", "base", spec={"template": pod_template()})
    assert "quota" in (await wait_for(world, "Pending", "PodCreateFailed"))["status"]["message"]
    await world.delete(QUOTAS, "none")

    await wait_for(world, "Running", "PodReady")


async def test_the_finalizer_of_an_exported_sandbox_is_not_stranded(world):
    await apply_sandbox(world, metadata={"finalizers": ["agents.kruise.io/sandbox"]})
    await wait_for(world, "Running", "PodReady")

    await world.delete(SANDBOXES, "box")

    await world.wait_until_gone(SANDBOXES, "box")
    assert await pod(world) is None


async def test_a_mistyped_field_in_a_template_is_named_and_not_dropped(world):
    await apply_sandbox(world, template=pod_template(resources={"limit": {"memory": "1Gi"}}))

    sandbox = await wait_for(world, "Failed", "InvalidTemplate")

    assert 'unknown field "spec.containers[0].resources.limit"' in sandbox["status"]["message"]
