"""The pool scaler."""

import asyncio
import json
import signal
from collections import Counter

from sandfleet.kube.resource import EVENTS
from sandfleet.resources.names import SANDBOX_SETS, SANDBOX_TEMPLATES, SANDBOXES
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import QUOTAS, UNSCHEDULABLE, condition, is_ready, name_of, pod_template


class Census:
    """Replays the API server's own watch of a namespace's members, so no moment goes unseen."""

    def __init__(self, world):
        self._world = world

    async def begin(self):
        async for page in self._world.kube.pages(SANDBOXES, self._world.namespace, size=5000):
            self._members, self._version = (
                {name_of(obj): obj for obj in page["items"] if "ownerReferences" in obj["metadata"]},
                page["metadata"]["resourceVersion"],
            )
        return self

    async def history(self):
        """After each change: the number of members, and how many of them were ready."""
        members, counts = dict(self._members), []
        fields = f"metadata.namespace={self._world.namespace}"
        async for events in self._world.kube.watch(SANDBOXES, self._version, seconds=1, fields=fields):
            for event in (event for event in events if event["type"] != "BOOKMARK"):
                members[name_of(event["object"])] = event["object"]
                if event["type"] == "DELETED" or "ownerReferences" not in event["object"]["metadata"]:
                    del members[name_of(event["object"])]
                counts.append((len(members), sum(map(is_ready, members.values()))))
        return counts


async def kubernetes_events(world):
    return Counter(
        {
            e["reason"]: e["count"]
            for e in await world.objects(EVENTS)
            if e["involvedObject"]["kind"] == "SandboxSet"
        }
    )


async def test_a_pool_fills_in_growing_batches_and_reports_it_everywhere(world, both_template_forms):
    labels = {"team": "a", "agents.kruise.io/sandbox-claimed": "true"}
    await world.full_pool(60, template=pod_template() | {"metadata": {"labels": labels}})

    pool, member = await world.pool(), (await world.members())[0]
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
    batches = [event["message"].partition(" and ")[2] for event in await world.events("scaled_up")]
    assert batches == ["13 more", "29 more", "9 more"]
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


async def test_max_unavailable_bounds_the_members_that_start_at_once(world):
    census = await Census(world).begin()
    await world.full_pool(12, scaleStrategy={"maxUnavailable": "20%"})
    assert max(members - ready for members, ready in await census.history()) == 3


async def test_scale_down_takes_starting_members_before_available_ones(world):
    await world.full_pool(2)
    available = await world.member_names()
    await world.stop("pod-keeper")
    await world.scale(5)
    await eventually_equal(lambda: _size(world), 5)

    await world.scale(2)

    await eventually_equal(world.member_names, available)
    await eventually_equal(lambda: kubernetes_events(world), {"SandboxCreated": 5, "SandboxScaledDown": 3})


async def _size(world, pool="pool"):
    return len(await world.members(pool))


async def test_a_dead_member_is_replaced_and_one_that_somebody_locked_is_left(world):
    await world.full_pool(2)
    dead, locked = await world.member_names()

    await world.set_pod_status(dead, phase="Failed")
    lock = {"metadata": {"annotations": {"agents.kruise.io/lock": "theirs"}}}
    await world.kube.patch(SANDBOXES, world.namespace, locked, lock)

    await world.wait_until_gone(SANDBOXES, dead)
    await eventually_equal(lambda: _size(world), 3)
    await world.scale(0)
    await eventually_equal(world.member_names, {locked})
    await eventually(lambda: world.events("members_failed"))


async def test_a_member_that_never_gets_ready_is_replaced_unless_it_waits_for_a_node(world):
    await world.restart("pool-scaler", start_seconds=3)
    await world.apply_pool(1, "homeless", template=UNSCHEDULABLE)
    assert "node" in (await world.wait_for_reason("WaitingForCapacity", "homeless"))["message"]
    homeless = await world.member_names("homeless")
    await world.stop("pod-keeper")
    await world.apply_pool(1, "stuck")
    [stuck] = await eventually(lambda: world.member_names("stuck"))

    await world.wait_until_gone(SANDBOXES, stuck)

    assert "not ready in time" in (await world.wait_for_reason("MembersFailing", "stuck"))["message"]
    assert await world.member_names("homeless") == homeless


async def test_g10_a_bad_pool_gets_a_condition_and_blocks_no_other(world):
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
        assert cause in (await world.wait_for_reason(reason, name))["message"]
    assert "maxUnavailable" in (await world.claim("job", pool="zero", wait=False))["error"]["message"]
    await world.full_pool(3, "zero")


async def test_a_failing_template_is_tried_one_member_at_a_time_and_a_mended_one_at_once(
    world, both_template_forms
):
    await world.apply_pool(20, template=pod_template(name="UPPER"))

    async def later_batches():
        batches = [event["message"] for event in await world.events("scaled_up")]
        return len(batches) > 2 and "," not in batches[-1] and "," not in batches[-2] and batches

    await eventually(later_batches)

    assert (await kubernetes_events(world))["SandboxCreated"] <= 20 + 20 + 3
    await world.full_pool(20)


async def test_a_failed_key_is_retried_from_jetstream_and_keeps_its_attempts_over_a_restart(world):
    quota = {"hard": {"count/sandboxes.agents.kruise.io": "2"}}
    await world.apply(QUOTAS, "ResourceQuota", "few", spec=quota)
    await world.apply_pool(4)
    assert "quota" in (await world.wait_for_reason("WriteFailed"))["message"]

    async def attempts():
        retries = [retry for status in await world.status("pool-scaler") for retry in status.retries]
        return sum(retry.attempts for retry in retries if retry.key == ("hub", world.namespace, "pool"))

    async def at_least_four():
        return (count := await attempts()) >= 4 and count

    before = await eventually(at_least_four)
    await world.restart("pool-scaler")
    assert await attempts() >= before
    assert f"hub/{world.namespace}/pool" in await world.run("sandfleet", "status")
    assert (await kubernetes_events(world))["CreateSandboxFailed"]

    await world.delete(QUOTAS, "few")
    await world.wait_until_full(4)
    await eventually_equal(attempts, 0)


async def test_a_template_change_rolls_the_pool_within_its_budget_and_spares_claimed_sandboxes(world):
    await world.apply(SANDBOX_TEMPLATES, "SandboxTemplate", "base", spec={"template": pod_template()})
    await world.full_pool(10, template=None, templateRef={"name": "base"})
    claimed = (await world.claim("job"))["sandbox"]["name"]
    await world.wait_until_full(10)
    old, census = await world.member_names(), await Census(world).begin()

    await world.apply(
        SANDBOX_TEMPLATES, "SandboxTemplate", "base", spec={"template": pod_template(image="example:2")}
    )

    async def all_new():
        return not old & await world.member_names()

    await eventually(all_new)
    await world.wait_until_full(10)
    history = await census.history()
    assert (min(ready for _, ready in history), max(members for members, _ in history)) == (8, 10)
    assert await world.locks() == {claimed: "job"}


async def test_a_pool_that_is_being_deleted_is_not_refilled(world):
    await world.full_pool(2)
    await world.kube.patch(
        SANDBOX_SETS, world.namespace, "pool", {"metadata": {"finalizers": ["example.com/hold"]}}
    )
    await world.delete(SANDBOX_SETS, "pool")
    first, second = await world.member_names()

    await world.delete(SANDBOXES, first)
    await world.full_pool(1, "later")

    assert await world.member_names() == {second}
    assert (await world.claim("job"))["error"]["code"] == "unknown_pool"
    await world.kube.patch(SANDBOX_SETS, world.namespace, "pool", {"metadata": {"finalizers": None}})


async def test_fields_that_we_do_not_act_on_are_named(world):
    await world.full_pool(1, persistentContents=["ip"], runtimes=[{"name": "csi"}])
    assert (
        "spec.persistentContents, spec.runtimes" in condition(await world.pool(), "FieldsIgnored")["message"]
    )


async def test_g5_no_overshoot_when_the_cache_lags_and_the_leader_changes(world):
    await world.restart("pool-scaler", stale_seconds=15)
    await world.start("pool-scaler-2", stale_seconds=15)
    await world.full_pool(0)
    census = await Census(world).begin()
    proxy = await world.start_behind_proxy("watcher", lease_seconds=120)
    await world.stop("pod-keeper")
    await world.scale(150)
    await eventually(world.members)

    proxy.replies_flow.clear()  # The watcher's heartbeat goes on, but it learns nothing.
    await world.stop("pool-scaler")
    await eventually_equal(
        lambda: world.metric("pool-scaler-2", "sandboxset_replicas", namespace=world.namespace), 150
    )
    proxy.replies_flow.set()
    await world.start("pod-keeper")

    await world.wait_until_full(150)
    assert max(members for members, _ in await census.history()) == 150


async def test_g5_no_overshoot_when_replies_to_creates_are_lost(world):
    await world.full_pool(1)
    proxy = await world.start_behind_proxy("pool-scaler", lease_seconds=120)
    await world.scale(17)
    await world.wait_until_full(17)
    watcher = await world.start_behind_proxy("watcher", lease_seconds=120)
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


async def test_g6_nothing_is_created_while_the_watcher_is_stopped_and_the_pool_is_short(world):
    await world.full_pool(3)
    await world.stop("watcher")
    await world.wait_for_reason("CacheStale")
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
        > 4
    )
    assert "stale: no watcher is active" in await world.run("sandfleet", "status", expect=1)
    await world.start("watcher")
    await world.wait_until_full(6)


async def test_g6_a_member_that_the_watcher_never_saw_leaves_no_phantom(world):
    await world.full_pool(1)
    proxy = await world.start_behind_proxy("watcher", lease_seconds=120)
    await world.wait_until_healthy()
    await world.stop("pod-keeper")
    [first] = await world.member_names()
    proxy.replies_flow.clear()
    await world.bus.store(*await _as_the_watcher_would(world, await world.apply_pool(2)))
    await eventually_equal(lambda: _size(world), 2)
    [unseen] = await world.member_names() - {first}

    await world.delete(SANDBOXES, unseen)
    await world.kill("watcher")
    await world.start("watcher")
    await world.start("pod-keeper")

    await world.wait_until_full(2)


async def _as_the_watcher_would(world, pool):
    subject = f"sandfleet.objects.hub.agents_kruise_io.v1alpha1.sandboxsets.{world.namespace}.{name_of(pool)}"
    return subject, json.dumps({"type": "put", "cluster": "hub", "partial": False, "object": pool}).encode()
