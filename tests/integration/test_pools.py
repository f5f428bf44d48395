"""The pool scaler: a pool's size and status."""

import asyncio
import json
import signal
import time

import pytest

from sandfleet.resources.names import SANDBOX_SETS, SANDBOXES
from tests.support.pools import Census, kubernetes_events
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import QUOTAS, condition, name_of, pod_template


async def test_a_pool_fills_in_growing_batches_and_reports_it_everywhere(world, both_template_forms):
    labels = {"team": "a"}
    await world.full_pool(60, template=pod_template() | {"metadata": {"labels": labels}})

    pool, member = await world.pool(), (await world.warm_sandboxes())[0]
    assert ("templateRef" in pool["spec"]) == (both_template_forms == "ref")
    assert (condition(pool)["status"], pool["status"]["availableReplicas"]) == ("True", 60)
    assert member["metadata"]["labels"] == {
        "team": "a",
        "agents.kruise.io/sandbox-pool": "pool",
        "agents.kruise.io/sandbox-template": "pool",
        "agents.kruise.io/sandbox-claimed": "false",
        "agents.kruise.io/template-hash": pool["status"]["updateRevision"],
    }
    assert len(await world.objects(SANDBOXES, pool["status"]["selector"])) == 60

    async def batches():
        return [event["message"].partition(" and ")[2] for event in await world.events("scaled_up")]

    await eventually_equal(batches, ["13 more", "29 more", "9 more"])
    await eventually_equal(lambda: kubernetes_events(world), {"SandboxCreated": 60})


async def test_kubectl_scales_a_pool_and_shows_its_columns(world):
    await world.full_pool(1)

    await world.run("kubectl", "-n", world.namespace, "scale", "sbs/pool", "--replicas=3")
    await world.wait_until_full(3)
    await world.run("kubectl", "-n", world.namespace, "wait", "sbs/pool", "--for=condition=Ready")

    heading, row = map(
        str.split, (await world.run("kubectl", "-n", world.namespace, "get", "sbs")).splitlines()
    )
    revision = (await world.pool())["status"]["updateRevision"]
    assert dict(zip(heading[:-1], row, strict=False)) == {
        "NAME": "pool",
        "DESIRED": "3",
        "REPLICAS": "3",
        "AVAILABLE": "3",
        "UPDATEREVISION": revision,
        "REASON": "Full",
    }
    name = (await world.claim("job"))["sandbox"]["name"]
    await world.run("kubectl", "-n", world.namespace, "wait", f"sbx/{name}", "--for=condition=Ready")
    shown = await world.run("kubectl", "-n", world.namespace, "get", "sbx", name, "--no-headers")
    assert shown.split()[:5] == [name, "Running", "True", "true", world.owner]


async def test_gauges_come_back_after_a_restart_and_go_with_their_pool(world):
    await world.full_pool(2)
    await world.restart("pool-scaler")

    async def gauges():
        names = ("sandboxset_desired_replicas", "sandboxset_replicas", "sandboxset_available_replicas")
        return [await world.metric("pool-scaler", name, namespace=world.namespace) for name in names]

    await eventually_equal(gauges, [2, 2, 2])
    await world.delete(SANDBOX_SETS, "pool")
    await eventually_equal(gauges, [None] * 3)


@pytest.mark.system
async def test_max_unavailable_bounds_the_members_that_start_at_once(world):
    census = await Census(world).begin()
    await world.full_pool(12, scaleStrategy={"maxUnavailable": "20%"})
    assert max(members - ready for members, ready in await census.history()) == 3


async def test_scale_down_takes_starting_members_before_available_ones(world):
    await world.full_pool(2)
    available = await world.warm_names()
    await world.stop("pod-keeper")
    await world.scale(5)
    await eventually_equal(lambda: _size(world), 5)

    await world.scale(2)

    await eventually_equal(world.warm_names, available)
    await eventually_equal(lambda: kubernetes_events(world), {"SandboxCreated": 5, "SandboxScaledDown": 3})


async def _size(world, pool="pool"):
    return len(await world.warm_sandboxes(pool))


async def test_g10_a_bad_pool_gets_a_condition_and_blocks_no_other(world, both_template_forms):
    bad = {
        "zero": ({"scaleStrategy": {"maxUnavailable": 0}}, "InvalidSpec", "scaleStrategy.maxUnavailable"),
        "words": ({"updateStrategy": {"maxUnavailable": "some"}}, "InvalidSpec", "'some'"),
        "neither": ({"template": None}, "InvalidSpec", "spec.template or spec.templateRef"),
        "garbage": ({"template": {"spec": "text"}}, "InvalidSpec", "containers"),
        "numbers": (
            {"template": pod_template() | {"metadata": {"labels": {"a": 1}}}},
            "InvalidSpec",
            "quotes",
        ),
        "absent": ({"template": None, "templateRef": {"name": "nope"}}, "TemplateNotFound", "nope"),
        "refused": ({"template": pod_template(name="UPPER")}, "MembersFailing", "UPPER"),
        "n" * 64: ({}, "InvalidSpec", "63 characters"),
    }
    for name, (spec, _, _) in bad.items():
        await world.apply_pool(3, name, **spec)

    await world.full_pool(3)

    for name, (_, reason, cause) in bad.items():
        await world.wait_for_reason(reason, name, saying=cause)
    assert "maxUnavailable" in (await world.claim("job", pool="zero", wait=False))["error"]["message"]
    await world.full_pool(3, "zero")


@pytest.mark.system
async def test_a_failed_key_is_retried_from_jetstream_and_keeps_its_attempts_over_a_restart(world):
    await world.apply_quota("few", {"count/sandboxes.agents.kruise.io": "2"})
    await world.apply_pool(4)
    await world.wait_for_reason("WriteFailed", saying="quota")

    async def attempts():
        retries = [retry for status in await world.status("pool-scaler") for retry in status.retries]
        return sum(retry.attempts for retry in retries if retry.key == ("hub", world.namespace, "pool"))

    async def at_least_four():
        return (count := await attempts()) >= 4 and count

    before = await eventually(at_least_four)
    await world.restart("pool-scaler")
    assert await eventually(attempts) >= before  # For an instant between two attempts, there is no message.
    await world.run_until(lambda shown: f"hub/{world.namespace}/pool" in shown, "sandfleet", "status")
    assert (await kubernetes_events(world))["CreateSandboxFailed"]

    await world.delete(QUOTAS, "few")
    await world.wait_until_full(4)
    await eventually_equal(attempts, 0)


async def test_a_pool_that_is_being_deleted_is_not_refilled(world):
    await world.full_pool(2)
    await world.kube.patch(
        SANDBOX_SETS, world.namespace, "pool", {"metadata": {"finalizers": ["example.com/hold"]}}
    )
    await world.delete(SANDBOX_SETS, "pool")
    first, second = await world.warm_names()
    # News of a pool and news of its members come in no fixed order.
    await eventually_equal(
        lambda: world.metric("pool-scaler", "sandboxset_replicas", namespace=world.namespace), None
    )

    await world.delete(SANDBOXES, first)
    await world.full_pool(1, "later")

    assert await world.warm_names() == {second}
    assert (await world.claim("job"))["error"]["code"] == "unknown_pool"
    await world.kube.patch(SANDBOX_SETS, world.namespace, "pool", {"metadata": {"finalizers": None}})


@pytest.mark.system
async def test_g5_no_overshoot_when_the_cache_lags_and_the_leader_changes(world):
    await world.start("pool-scaler-2")
    await world.full_pool(0)
    census = await Census(world).begin()
    proxy = await world.start_behind_proxy("watcher", lease_seconds=120)
    await _until_the_scaler_has_heard_of_every_list(world)
    await world.stop("pod-keeper")
    await world.scale(150)
    await eventually(world.warm_sandboxes)

    proxy.replies_flow.clear()  # The watcher's heartbeat goes on, but it learns nothing.
    await world.stop("pool-scaler")
    await eventually_equal(
        lambda: world.metric("pool-scaler-2", "sandboxset_replicas", namespace=world.namespace), 150
    )
    proxy.replies_flow.set()
    await world.start("pod-keeper")

    await world.wait_until_full(150)
    assert max(members for members, _ in await census.history()) == 150


async def _until_the_scaler_has_heard_of_every_list(world):
    """A list that was cut off would leave its cache stale, and the scaler rightly idle."""
    since = time.monotonic()

    async def heard():
        elapsed, statuses = time.monotonic() - since, await world.status("pool-scaler")
        ages = [cache.heartbeat_seconds_ago for each in statuses if each.leader for cache in each.caches]
        return ages and all(age is not None and age < elapsed for age in ages)

    await eventually(heard)


async def test_g5_no_overshoot_when_replies_to_creates_are_lost(world):
    await world.full_pool(1)
    proxy = await world.start_behind_proxy("pool-scaler", lease_seconds=120)
    await world.scale(17)
    await world.wait_until_full(17)
    watcher = await world.start_behind_proxy("watcher", lease_seconds=120)
    await _until_the_scaler_has_heard_of_every_list(world)
    census = await Census(world).begin()
    proxy.requests_flow.clear()
    await world.scale(25)
    await eventually(lambda: proxy.held >= 8)

    for relay in (proxy, watcher):
        relay.replies_flow.clear()
    proxy.requests_flow.set()
    await eventually_equal(lambda: _size(world), 25)
    proxy.drop_connections()
    proxy.replies_flow.set()
    await eventually_equal(
        lambda: world.metric("pool-scaler", "sandboxset_replicas", namespace=world.namespace), 25
    )
    watcher.replies_flow.set()

    await world.wait_until_full(25)
    assert max(members for members, _ in await census.history()) == 25


@pytest.mark.system
async def test_the_name_of_an_unanswered_create_is_not_used_again_once_its_member_has_been_seen(world):
    await world.full_pool(1)
    proxy = await world.start_behind_proxy("pool-scaler", lease_seconds=120)
    await world.scale(17)
    await world.wait_until_full(17)
    answered = await world.warm_names()
    proxy.requests_flow.clear()
    await world.scale(25)
    await eventually(lambda: proxy.held >= 8)
    proxy.replies_flow.clear()
    proxy.requests_flow.set()
    await eventually_equal(lambda: _size(world), 25)
    proxy.drop_connections()
    proxy.replies_flow.set()
    await world.wait_until_full(25)
    unanswered = await world.warm_names() - answered

    for name in unanswered:
        await world.delete(SANDBOXES, name)

    await eventually_equal(lambda: _size(world), 25)
    assert (len(unanswered), unanswered & await world.warm_names()) == (8, set())


@pytest.mark.system
async def test_a_new_leader_lists_a_namespace_once_for_all_its_pools(world):
    async def lists():
        return (await world.api_requests())["LIST", SANDBOXES.group, SANDBOXES.plural]

    pools = [f"pool-{number}" for number in range(20)]
    await world.stop("pool-scaler")
    for name in pools:
        await world.apply_pool(1, name)
    before = await lists()

    await world.start("pool-scaler")

    async def sizes():  # From the pools, since waiting until they are full lists their members.
        return [pool.get("status", {}).get("replicas") for pool in await world.objects(SANDBOX_SETS)]

    await eventually_equal(sizes, [1] * len(pools))
    # The watcher and Kubernetes' own controllers may list too.
    assert 1 <= await lists() - before < len(pools) / 2


@pytest.mark.system
async def test_g5_a_leader_frozen_past_its_lease_adds_one_batch_at_most(world):
    await world.full_pool(1)
    proxy = await world.start_behind_proxy("pool-scaler")
    await world.scale(17)
    await world.wait_until_full(17)
    await world.start("pool-scaler-2")
    census = await Census(world).begin()
    await world.scale(80)
    await eventually(lambda: _more_than(world, 17))
    proxy.requests_flow.clear()
    world.signal("pool-scaler", signal.SIGSTOP)
    await eventually_equal(lambda: world.metric("pool-scaler-2", "sandfleet_leader"), 1)
    await world.wait_until_full(80)

    proxy.requests_flow.set()
    world.signal("pool-scaler", signal.SIGCONT)

    await eventually_equal(lambda: world.metric("pool-scaler", "sandfleet_queued"), 0)
    await world.wait_until_full(80)
    assert await world.metric("pool-scaler", "sandfleet_leader") == 0
    assert max(members for members, _ in await census.history()) <= 80 + 16


async def _more_than(world, count):
    return await _size(world) > count


@pytest.mark.system
async def test_g6_nothing_is_created_while_the_watcher_is_stopped_and_the_pool_is_short(world):
    await world.full_pool(3)
    await world.stop("watcher")
    await world.wait_for_reason("CacheStale")
    await eventually_equal(lambda: kubernetes_events(world), {"SandboxCreated": 3, "CacheStale": 1})
    for service in ("pool-scaler", "claimer"):
        await eventually_equal(lambda service=service: world.metric(service, "sandfleet_cache_fresh"), 0)

    assert (await world.claim("warm"))["status"] == "claimed"
    await world.scale(6)
    results = await asyncio.gather(
        *(world.claim(f"job-{n}", createOnNoStock=True, timeoutSeconds=2) for n in range(3))
    )

    assert sorted(result.get("error", {}).get("code", "") for result in results) == ["", "", "no_stock"]
    assert len(await world.objects(SANDBOXES)) == 3
    assert (
        await world.metric("pool-scaler", "sandfleet_cache_heartbeat_age_seconds", resource=str(SANDBOXES))
        > 15
    )
    await world.run_until(
        lambda shown: "stale: no watcher is active" in shown, "sandfleet", "status", expect=1
    )
    await world.start("watcher")
    await world.wait_until_full(6)


async def test_g6_a_member_that_the_watcher_never_saw_leaves_no_phantom(world):
    await world.full_pool(1)
    proxy = await world.start_behind_proxy("watcher", lease_seconds=120)
    await _until_the_scaler_has_heard_of_every_list(world)
    await world.stop("pod-keeper")
    [first] = await world.warm_names()
    proxy.replies_flow.clear()
    await world.bus.publish_acked(*await _as_the_watcher_would(world, await world.apply_pool(2)))
    await eventually_equal(lambda: _size(world), 2)
    [unseen] = await world.warm_names() - {first}

    await world.delete(SANDBOXES, unseen)
    await world.kill("watcher")
    await world.start("watcher")
    await world.start("pod-keeper")

    await world.wait_until_full(2)


async def _as_the_watcher_would(world, pool):
    subject = f"sandfleet.objects.hub.agents_kruise_io.v1alpha1.sandboxsets.{world.namespace}.{name_of(pool)}"
    return subject, json.dumps({"type": "put", "cluster": "hub", "partial": False, "object": pool}).encode()
