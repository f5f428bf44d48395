"""The pool scaler: members that die, are paused or never get ready."""

import pytest

from sandfleet.resources.names import SANDBOXES
from tests.support.pools import kubernetes_events
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import QUOTAS, UNPULLABLE, UNSCHEDULABLE, pod_template


async def _has_members(world, count):
    return len(await world.warm_sandboxes()) == count


async def test_a_dead_member_is_replaced_and_one_that_somebody_locked_is_left(world):
    await world.full_pool(2)
    dead, locked = await world.warm_names()

    await world.set_pod_status(dead, phase="Failed")
    lock = {"metadata": {"annotations": {"agents.kruise.io/lock": "theirs"}}}
    await world.kube.patch(SANDBOXES, world.namespace, locked, lock)

    await world.wait_until_gone(SANDBOXES, dead)
    await eventually(lambda: _has_members(world, 3))
    await world.scale(0)
    await eventually_equal(world.warm_names, {locked})
    await eventually(lambda: world.events("members_failed"))


async def test_a_paused_member_is_replaced_and_counts_as_no_failure(world):
    await world.full_pool(2)
    paused, other = await world.warm_names()

    await world.kube.patch(SANDBOXES, world.namespace, paused, {"spec": {"paused": True}})

    await world.wait_until_gone(SANDBOXES, paused)
    await world.wait_until_full(2)
    assert other in await world.warm_names()
    [event] = await eventually(lambda: world.events("members_failed"))
    assert f"{paused} was paused" in event["message"]
    assert not await world.events("pool_blocked")


@pytest.mark.system
async def test_a_member_that_never_gets_ready_is_replaced_unless_it_waits_for_a_node(world):
    await world.restart("pool-scaler", start_seconds=3)
    await world.apply_pool(1, "homeless", template=UNSCHEDULABLE)
    await world.wait_for_reason("WaitingForCapacity", "homeless", saying="node")
    homeless = await world.warm_names("homeless")
    await world.stop("pod-keeper")
    await world.apply_pool(1, "stuck")
    [stuck] = await eventually(lambda: world.warm_names("stuck"))

    await world.wait_until_gone(SANDBOXES, stuck)

    await world.wait_for_reason("MembersFailing", "stuck", saying="not ready in time")
    assert await world.warm_names("homeless") == homeless


@pytest.mark.system
async def test_a_member_that_waited_for_quota_gets_its_whole_time_to_start(world):
    await world.restart("pool-scaler", start_seconds=5)
    await world.apply_quota("none", {"pods": "0"})
    await world.apply_pool(1)
    await world.wait_for_reason("WaitingForCapacity", saying="exceeded quota")
    waiting = await world.warm_names()
    # A younger member that is given up shows that the deadline has passed.
    elsewhere = await world.new_namespace()
    await world.apply_pool(1, "clock", elsewhere, template=UNPULLABLE)
    await eventually(lambda: world.events("members_failed"))

    await world.delete(QUOTAS, "none")

    await world.wait_until_full(1)
    assert await world.warm_names() == waiting


async def test_a_short_pool_gives_its_pods_reason_in_its_condition_and_in_sandfleet_pools(world):
    await world.apply_pool(2, template=UNPULLABLE)

    ready = await world.wait_for_reason("MembersFailing")

    assert (ready["status"], "ErrImagePull" in ready["message"]) == ("False", True)

    async def is_shown():
        shown = await world.run("sandfleet", "pools", "-n", world.namespace)
        return "MembersFailing" in shown and "ErrImagePull" in shown

    await eventually(is_shown)


@pytest.mark.system
async def test_a_failing_template_is_tried_one_member_at_a_time_and_a_mended_one_at_once(world):
    await world.apply_pool(20, template=pod_template(name="UPPER"))

    async def later_batches():
        batches = [event["message"] for event in await world.events("scaled_up")]
        return len(batches) > 2 and "," not in batches[-1] and "," not in batches[-2] and batches

    await eventually(later_batches)

    assert (await kubernetes_events(world))["SandboxCreated"] <= 20 + 20 + 3
    await world.full_pool(20)


@pytest.mark.system
async def test_a_crashing_template_causes_no_storm(live_world):
    world = live_world
    template = pod_template(command=["sh", "-c", "exit 3"])
    template["spec"]["restartPolicy"] = "Never"
    await world.apply_pool(4, template=template)

    async def batches():
        return [event["message"].count(",") + 1 for event in await world.events("scaled_up")]

    async def has_slowed_down():
        sizes = await batches()
        return sizes[-2:] == [1, 1] and sizes

    sizes = await eventually(has_slowed_down)

    assert sum(sizes) <= 4 + 4 + 3
    await world.wait_for_reason("MembersFailing", saying="exited with code 3")
