"""The pool scaler: rolling updates, and fields of a template that it does not act on."""

import itertools
import signal

import pytest

from sandfleet.kube.resource import PODS
from sandfleet.resources.names import SANDBOX_SETS, SANDBOX_TEMPLATES
from tests.support.pools import Census, events_about, kubernetes_events
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import UNPULLABLE, pod_template

NEWER = pod_template(image="example:2")


async def extremes(census):
    """The fewest members that were ever ready, and the most that there ever were."""
    history = await census.history()
    return min(ready for _, ready in history), max(members for members, _ in history)


async def test_g4_rolling_10_at_20_percent_leaves_8_available_and_spares_claimed_sandboxes(
    world, both_template_forms
):
    budget = {"updateStrategy": {"maxUnavailable": "20%"}}
    await world.full_pool(10, **budget)
    claimed = (await world.claim("job"))["sandbox"]["name"]
    await world.wait_until_full(10)
    old, census = await world.warm_names(), await Census(world).begin()

    await world.full_pool(10, template=NEWER, **budget)

    assert not old & await world.warm_names()
    assert await extremes(census) == (8, 10)
    assert await world.locks() == {claimed: "job"}
    await eventually_equal(lambda: kubernetes_events(world), {"SandboxCreated": 21, "RollingUpdate": 10})


@pytest.mark.system
async def test_a_pool_of_one_is_rolled_without_ever_being_empty(world, both_template_forms):
    await world.full_pool(1)
    census = await Census(world).begin()

    await world.full_pool(1, template=NEWER)

    assert await extremes(census) == (1, 2)
    await eventually_equal(lambda: kubernetes_events(world), {"SandboxCreated": 2, "RollingUpdate": 1})


@pytest.mark.parametrize(("replicas", "kept", "most"), [(1, 1, 2), (5, 4, 5)])
async def test_a_template_that_never_gets_ready_leaves_the_old_stock_in_service(
    world, both_template_forms, replicas, kept, most
):
    budget = {"updateStrategy": {"maxUnavailable": "100%"}}
    await world.full_pool(replicas, **budget)
    old, census = await world.warm_names(), await Census(world).begin()

    await world.apply_pool(replicas, template=UNPULLABLE, **budget)

    ready = await world.wait_for_reason("RolloutStuck")
    assert (ready["status"], "ErrImagePull" in ready["message"]) == (str(kept == replicas), True)

    async def problem():
        [pool] = await world.client.pools(world.namespace)
        return pool.problem

    await eventually_equal(problem, f"RolloutStuck: {ready['message']}")
    await world.full_pool(replicas, **budget)
    assert len(old & await world.warm_names()) == kept
    assert await extremes(census) == (kept, most)


@pytest.mark.system
async def test_a_template_that_crashes_after_it_starts_leaves_the_old_stock_in_service(live_world):
    world = live_world
    await world.restart("pool-scaler", start_seconds=5, trust_seconds=10)
    await world.full_pool(10)
    old = await world.warm_names()

    await world.apply_pool(10, template=pod_template(command=["sh", "-c", "sleep 1; exit 1"]))

    await eventually(lambda: world.events("members_failed"))
    await world.wait_for_reason("RolloutStuck", saying="exited with code 1")
    assert len(old & await world.warm_names()) == 9
    assert (await kubernetes_events(world))["SandboxCreated"] <= 10 + 3


async def begin_rollout(world, replicas):
    """The old members, and a probe that claims a new one as soon as it is ready."""
    await world.full_pool(replicas)
    old, ids = await world.warm_names(), itertools.count()
    await world.apply_pool(replicas, template=NEWER)

    async def claim_new():
        pool = await world.pool()
        assert pool["status"]["observedGeneration"] == pool["metadata"]["generation"]
        assert pool["status"]["updatedAvailableReplicas"]
        sandbox = (await world.claim(f"job-{next(ids)}"))["sandbox"]
        assert sandbox["name"] not in old
        return sandbox

    return old, claim_new


@pytest.mark.system
async def test_a_claimed_trial_that_crashes_halts_the_rollout_until_another_member_lasts(world):
    await world.restart("pool-scaler", trust_seconds=6)
    old, claim_new = await begin_rollout(world, 5)
    trial = (await eventually(claim_new))["name"]
    kept = old & await world.warm_names()

    await world.set_pod_status(trial, phase="Failed", reason="OOMKilled", message="out of memory")

    message = (await world.wait_for_reason("RolloutStuck"))["message"]
    assert f"{trial}: OOMKilled, after its claim" in message
    assert "out of memory" not in message  # Its output is its owner's, and others read the pool.
    assert old & await world.warm_names() == kept
    await world.wait_until_full(5)


@pytest.mark.system
async def test_a_pool_whose_every_new_member_is_claimed_and_released_at_once_is_rolled(world):
    old, claim_new = await begin_rollout(world, 10)

    async def has_gone_past_the_trial():
        await world.client.release(claim=(await claim_new())["claim"])
        return len(await world.events("members_replaced")) > 1

    await eventually(has_gone_past_the_trial)

    await world.wait_until_full(10)
    assert not old & await world.warm_names()


@pytest.mark.system
async def test_a_busy_pool_is_rolled_though_the_watcher_merges_each_claim_with_its_release(world):
    old, claim_new = await begin_rollout(world, 10)

    async def has_gone_past_the_trial():
        [pool] = await world.client.pools(world.namespace)
        if pool.available == 10:  # Or the claim could take from the old stock.
            world.signal("watcher", signal.SIGSTOP)
            try:
                await world.client.release(claim=(await claim_new())["claim"])
            finally:
                world.signal("watcher", signal.SIGCONT)
        return len(await world.events("members_replaced")) > 1

    await eventually(has_gone_past_the_trial)

    await world.wait_until_full(10)
    assert not old & await world.warm_names()


@pytest.mark.system
async def test_the_old_stock_outlasts_failed_trials_and_a_change_of_leader(world):
    await world.full_pool(1)
    [old], census = await world.warm_names(), await Census(world).begin()
    await world.apply_pool(1, template=UNPULLABLE)
    await world.wait_for_reason("RolloutStuck")

    await world.restart("pool-scaler", start_seconds=1)

    async def has_given_up_twice():
        return len(await world.events("members_failed")) >= 2

    await eventually(has_given_up_twice)
    await world.wait_for_reason("RolloutStuck", saying="not ready in time")
    assert await extremes(census) == (1, 2)
    assert (await world.claim("job", wait=False))["sandbox"]["name"] == old


async def test_claims_prefer_the_new_revision_unless_its_rollout_is_stuck(world):
    await world.full_pool(10)
    old = await world.warm_names()
    # The gate holds the trial member back until the update has been halted.
    gated = {"spec": NEWER["spec"] | {"schedulingGates": [{"name": "example.com/hold"}]}}
    await world.apply_pool(10, template=gated)
    await world.wait_for_reason("RolloutStuck")
    await world.stop("pool-scaler")
    [trial] = await world.warm_names() - old
    await world.kube.patch(PODS, world.namespace, trial, {"spec": {"schedulingGates": None}})

    async def stock():
        return [(pool.available, bool(pool.problem)) for pool in await world.client.pools(world.namespace)]

    await eventually_equal(stock, [(10, True)])

    assert (await world.claim("while-stuck"))["sandbox"]["name"] in old
    moving = {"status": {"conditions": []}}
    await world.kube.patch(SANDBOX_SETS, world.namespace, "pool", moving, subresource="status")
    await eventually_equal(stock, [(9, False)])
    assert (await world.claim("first"))["sandbox"]["name"] == trial
    assert (await world.claim("second"))["sandbox"]["name"] in old


@pytest.mark.system
async def test_editing_a_sandbox_template_rolls_every_pool_that_names_it(world):
    pools = ("left", "right")
    for template in (pod_template(), NEWER):
        await world.apply(SANDBOX_TEMPLATES, "SandboxTemplate", "base", spec={"template": template})
        for name in pools:
            await world.full_pool(2, name, template=None, templateRef={"name": "base"})
            assert [member["spec"]["template"] for member in await world.warm_sandboxes(name)] == [
                template
            ] * 2


async def test_moving_a_template_into_a_sandbox_template_replaces_no_member(world, monkeypatch):
    members = []
    for form in ("inline", "ref"):
        monkeypatch.setenv("SANDFLEET_TEST_TEMPLATES", form)
        await world.full_pool(2)
        members.append(await world.warm_names())

    assert members[0] == members[1]


async def test_fields_that_we_do_not_act_on_are_named_once_on_their_sandbox_template(world):
    async def apply(name, **stray):
        await world.apply(SANDBOX_TEMPLATES, "SandboxTemplate", name, spec={"template": NEWER | stray})

    async def warnings():
        return sorted(
            (
                event["involvedObject"]["name"],
                event["type"],
                event["reason"],
                event["count"],
                event["message"],
            )
            for event in await events_about(world, "SandboxTemplate")
        )

    def warning(name, field):
        return name, "Warning", "FieldsIgnored", 1, f"Sandfleet does not act on spec.template.{field}"

    await apply("plain")
    await apply("base", labels={"a": "b"})
    await eventually_equal(warnings, [warning("base", "labels")])

    await apply("base", labels={"a": "c"})
    await world.restart("pool-scaler")
    await world.apply_pool(2, template=None, templateRef={"name": "base"})
    await world.wait_for_reason("InvalidSpec")
    await apply("plain", volumes=[{"name": "a"}])

    await eventually_equal(warnings, [warning("base", "labels"), warning("plain", "volumes")])
