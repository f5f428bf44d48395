"""Why a sandbox ended, and why a claim waits."""

import asyncio
import json
import time

import pytest

from sandfleet.bus.streams import last_message
from sandfleet.kube.resource import PODS
from sandfleet.messages.base import format_time
from sandfleet.resources.names import SANDBOXES
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import UNSCHEDULABLE, code


def exited(exit_code, reason):
    state = {"terminated": {"exitCode": exit_code, "reason": reason}}
    status = {"name": "main", "image": "example:1", "imageID": "x", "ready": False, "restartCount": 0}
    return {"phase": "Failed" if exit_code else "Succeeded", "containerStatuses": [status | {"state": state}]}


async def test_get_and_an_event_say_when_and_why_a_sandbox_ended_also_once_it_is_gone(world):
    async def lose_node(name):
        # What the node life cycle controller does to the Pods of a node that stays silent.
        target = {"type": "DisruptionTarget", "status": "True", "reason": "DeletionByTaintManager"}
        # Without a recent time, the disruption controller would call it stale and withdraw it.
        await world.set_pod_status(
            name, conditions=[target | {"lastTransitionTime": format_time(time.time())}]
        )
        await world.delete(PODS, name)

    async def evict(name):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        await world.kube.call("POST", PODS.path(world.namespace, name, "eviction"), eviction)

    causes = {
        "released": lambda _: world.client.release(claim="released"),
        "expired": lambda _: world.client.extend(claim="expired", lifetime_seconds=0.1, shorten=True),
        "out_of_memory": lambda name: world.set_pod_status(name, **exited(137, "OOMKilled")),
        "exited": lambda name: world.set_pod_status(name, **exited(0, "Completed")),
        "evicted": evict,
        "node_lost": lose_node,
        "pod_lost": lambda name: world.delete(PODS, name, gracePeriodSeconds=0),
        "deleted": lambda name: world.delete(SANDBOXES, name),
    }
    await world.full_pool(len(causes))
    held = {reason: (await world.claim(reason))["sandbox"] for reason in causes}

    for reason, cause in causes.items():
        await cause(held[reason]["name"])

    async def reasons_in_events():
        kinds = ("released", "sandbox_expired", "sandbox_ended")
        events = [event for kind in kinds for event in await world.events(kind, world.owner)]
        return sorted((event["claim"], event["reason"]) for event in events)

    await eventually_equal(reasons_in_events, sorted((reason, reason) for reason in causes))
    ended = {reason: await world.wait_for_state(held[reason]["id"], "ended", reason) for reason in causes}
    assert "code 137" in ended["out_of_memory"]["message"]
    for sandbox in held.values():
        assert "endedAt" in ended[sandbox["claim"]]
        await eventually_equal(lambda sandbox=sandbox: _route_state(world, sandbox), "ended")
        await world.client.release(sandbox["id"])
    await world.restart("claimer")
    assert await world.locks() == {}
    for reason, sandbox in held.items():
        for target in ({"sandbox": sandbox["id"]}, {"claim": reason}):
            assert (await world.ask("get", target))["sandbox"] == ended[reason]
        assert code(await world.ask("get", {"sandbox": sandbox["id"]}, "stranger")) == "not_found"
    stream = await world.bus.jetstream_request("$JS.API.STREAM.INFO.SANDFLEET_ENDINGS")
    assert stream["config"]["max_age"] == 24 * 3600 * 10**9


async def _route_state(world, sandbox):
    route = await last_message(world.bus, "SANDFLEET_ROUTES", f"sandfleet.internal.routes.{sandbox['id']}")
    return route and json.loads(route.body)["state"]


@pytest.mark.system
async def test_an_expiry_is_remembered_though_no_claimer_saw_it(world):
    await world.full_pool(1)
    sandbox = (await world.claim("job"))["sandbox"]
    # One that could still be extended would wait for a claimer.
    await world.delete(PODS, sandbox["name"])
    await world.wait_for_state(sandbox["id"], "ended", "pod_lost")
    await world.stop("claimer")

    expiry = {"spec": {"shutdownTime": sandbox["claimedAt"]}}
    await world.kube.patch(SANDBOXES, world.namespace, sandbox["name"], expiry)
    await eventually(lambda: world.events("sandbox_expired"))
    await world.start("claimer")

    await world.wait_for_state(sandbox["id"], "ended", "pod_lost")


async def test_explain_gives_a_waiting_claims_step_and_the_pods_own_reason(world):
    await world.apply_pool(1, template=UNSCHEDULABLE)
    claims = [
        asyncio.create_task(world.claim("for-stock")),
        asyncio.create_task(world.claim("for-its-pod", createOnNoStock=True)),
    ]

    await world.wait_for_step("for-stock", "waiting_for_stock", cause="node affinity/selector")
    explained = await world.wait_for_step("for-its-pod", "waiting_ready", cause="node affinity/selector")
    shown = await world.run("sandfleet", "explain", "for-its-pod")

    assert (explained["status"], explained["pool"], "token" in explained["sandbox"]) == (
        "waiting",
        "pool",
        False,
    )
    rows = dict(line.split("  ", 1) for line in shown.splitlines())
    assert rows["step"].strip().startswith("waiting_ready: ")
    assert rows["cause"].strip().startswith("Unschedulable: ")
    assert code(await world.ask("explain", {"claim": "for-stock"}, "stranger")) == "not_found"
    for claim_id in ("for-stock", "for-its-pod"):
        await world.client.release(claim=claim_id)
    await asyncio.gather(*claims)
    assert (await world.client.explain("for-stock")).message.startswith("cancelled: ")
    await world.claim("mistyped", wiat=False)
    assert "did you mean wait?" in (await world.wait_for_step("mistyped", "done"))["message"]


async def test_pods_are_marked_against_eviction_also_after_a_resume(world):
    async def marks(name):
        annotations = (await world.pod_of(name))["metadata"]["annotations"]
        keys = ("cluster-autoscaler.kubernetes.io/safe-to-evict", "karpenter.sh/do-not-disrupt")
        return [annotations.get(key) for key in keys]

    await world.full_pool(2)
    warm = await world.warm_names()
    sandbox = await world.client.claim("pool", namespace=world.namespace)

    await eventually_equal(lambda: marks(sandbox.name), ["false", "true"])
    assert await marks((warm - {sandbox.name}).pop()) == ["false", "true"]
    await sandbox.pause(accept_data_loss=True)
    await sandbox.resume()
    assert await marks(sandbox.name) == ["false", "true"]


@pytest.mark.system
async def test_a_release_that_failed_is_not_taken_for_the_reason_of_a_later_end(world):
    await world.full_pool(1)
    proxy = await world.start_behind_proxy("claimer")
    sandbox = (await world.claim("job"))["sandbox"]
    proxy.requests_flow.clear()
    release = asyncio.create_task(world.ask("release", {"sandbox": sandbox["id"]}))
    await eventually(lambda: proxy.drop_connections() or release.done())
    proxy.requests_flow.set()

    await world.client.extend(sandbox["id"], lifetime_seconds=0.1, shorten=True)

    await world.wait_until_gone(SANDBOXES, sandbox["name"])
    assert code(release.result()) == "unavailable"
    await world.wait_for_state(sandbox["id"], "ended", "expired")
