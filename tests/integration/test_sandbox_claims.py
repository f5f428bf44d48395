"""SandboxClaim objects, and manifests that were written for OpenKruise Agents."""

import asyncio
import time
from pathlib import Path

import pytest

from sandfleet.kube import Rejected
from sandfleet.messages.base import format_time
from sandfleet.resources.names import SANDBOX_CLAIMS, SANDBOXES
from tests.support.pools import events_about
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import BAD_IMAGE, UNSCHEDULABLE, condition, name_of

MANIFESTS = Path(__file__).parents[1] / "support" / "kruise_manifests.yaml"


async def apply_claim(world, name="job", **spec):
    return await world.apply(SANDBOX_CLAIMS, "SandboxClaim", name, spec={"templateName": "pool", **spec})


async def status_of(world, name="job"):
    return (await world.kube.get(SANDBOX_CLAIMS, world.namespace, name)).get("status", {})


async def completed(world, name="job"):
    async def when_completed():
        obj = await world.kube.get(SANDBOX_CLAIMS, world.namespace, name)
        return obj.get("status", {}).get("phase") == "Completed" and obj

    obj = await eventually(when_completed)
    return condition(obj, "Completed")["reason"], obj["status"]["claimedReplicas"], obj


async def wait_until_claimed(world, count):
    async def claimed():
        return (await status_of(world)).get("claimedReplicas")

    await eventually_equal(claimed, count)


async def sandboxes_of(world, name="job"):
    return await world.objects(SANDBOXES, f"agents.kruise.io/claim-name={name}")


async def test_kubectl_alone_claims_replicas_and_the_ttl_removes_only_the_claim(world):
    await world.full_pool(2)
    warm, shutdown = await world.warm_names(), format_time(time.time() + 5000)
    await apply_claim(
        world, replicas=3, labels={"run": "42"}, annotations={"a": "b c"}, shutdownTime=shutdown
    )
    kubectl = ("kubectl", "-n", world.namespace)

    await world.run(*kubectl, "wait", "sandboxclaim/job", "--for=condition=Ready")

    columns = (await world.run(*kubectl, "get", "sbc", "--no-headers")).split()
    assert columns[:6] == ["job", "Completed", "pool", "3", "3", "AllReplicasClaimed"]
    held = await sandboxes_of(world)
    assert len(held) == 3
    assert warm < set(map(name_of, held))
    for sandbox in held:
        meta = sandbox["metadata"]
        assert (meta["labels"]["run"], meta["annotations"]["a"], sandbox["spec"]["shutdownTime"]) == (
            "42",
            "b c",
            shutdown,
        )
    owner = (await status_of(world))["owner"]
    assert [s["state"] for s in (await world.ask("list", {}, owner))["sandboxes"] if s["token"]] == [
        "running"
    ] * 3
    assert [e["reason"] for e in await eventually(lambda: events_about(world, "SandboxClaim"))] == [
        "ClaimCompleted"
    ]
    [event] = await eventually(lambda: world.events("sandbox_claim_completed"))
    assert (event["owner"], event["reason"]) == (f"ns-{world.namespace}", "AllReplicasClaimed")
    with pytest.raises(Rejected, match="replicas cannot be changed"):
        await world.kube.patch(SANDBOX_CLAIMS, world.namespace, "job", {"spec": {"replicas": 4}})
    await world.kube.patch(SANDBOX_CLAIMS, world.namespace, "job", {"spec": {"ttlAfterCompleted": "0s"}})
    await world.wait_until_gone(SANDBOX_CLAIMS, "job")
    assert await sandboxes_of(world) == held


@pytest.mark.system
async def test_a_timeout_keeps_what_was_claimed(world):
    await world.full_pool(2)
    await world.stop("pool-scaler")
    await apply_claim(world, replicas=3, claimTimeout="8s", createOnNoStock=False, ttlAfterCompleted="-1s")

    reason, claimed, obj = await completed(world)

    assert (reason, claimed, len(await sandboxes_of(world))) == ("TimeoutReached", 2, 2)
    assert (condition(obj, "TimedOut")["reason"], condition(obj)["status"]) == (
        "ClaimTimeoutReached",
        "False",
    )


async def test_each_way_to_fail_has_its_reason_and_holds_up_no_other(world):
    await world.full_pool(6, allowedImages=[BAD_IMAGE])
    await world.stop("pool-scaler")
    cases = {
        "no-pool": ({"templateName": "none"}, "SandboxSetNotFound", "has no pool none"),
        "bad-timeout": ({"claimTimeout": "soon"}, "InvalidSpec", "spec.claimTimeout: 'soon'"),
        "bad-ttl": ({"ttlAfterCompleted": "x"}, "InvalidSpec", "spec.ttlAfterCompleted"),
        "own-label": ({"labels": {"agents.kruise.io/claim-name": "x"}}, "InvalidSpec", "reserved"),
        "past": ({"shutdownTime": "2020-01-01T00:00:00Z"}, "InvalidSpec", "has passed"),
        "x" * 64: ({}, "InvalidSpec", "metadata.name"),
        "other-image": ({"inplaceUpdate": {"image": "other:1"}}, "Forbidden", "allowedImages"),
        "bad-image": ({"replicas": 6, "inplaceUpdate": {"image": BAD_IMAGE}}, "SetupFailed", "ErrImagePull"),
    }
    for name, (spec, _, _) in cases.items():
        await apply_claim(world, name, **spec)

    for name, (_, expected, cause) in cases.items():
        reason, claimed, obj = await completed(world, name)
        assert (reason, claimed, cause in obj["status"]["message"]) == (expected, 0, True), obj["status"]
    assert (len(await world.warm_sandboxes()), await world.locks()) == (4, {})
    await world.apply_owner(f"ns-{world.namespace}", maxSandboxes=2)
    await apply_claim(world, replicas=4)
    assert (await completed(world))[:2] == ("QuotaExceeded", 2)


@pytest.mark.system
async def test_g2_each_replica_gets_one_sandbox_though_its_claimer_dies_and_nats_is_lost(world):
    await world.full_pool(10)
    await world.stop("pool-scaler")
    await apply_claim(world, replicas=25, createOnNoStock=False, claimTimeout="10m")
    await wait_until_claimed(world, 10)
    first = await world.locks()

    await world.kill("claimer")
    await world.start("claimer-2")
    await world.wait_until_waiting(15)
    await world.wipe_nats()
    await asyncio.gather(world.start("claimer"), world.start("pool-scaler"))

    reason, claimed, obj = await completed(world)
    locks = await world.locks()
    assert (reason, claimed) == ("AllReplicasClaimed", 25)
    assert sorted(locks.values()) == sorted(f"{obj['metadata']['uid']}-{n}" for n in range(25))
    assert first.items() <= locks.items()


async def test_deleting_a_claim_stops_it_and_keeps_its_sandboxes(world):
    await world.full_pool(1)
    await world.stop("pool-scaler")
    await apply_claim(world, replicas=3, createOnNoStock=False, claimTimeout="10m")
    await wait_until_claimed(world, 1)
    await world.wait_until_waiting(2)

    await world.delete(SANDBOX_CLAIMS, "job")

    await world.wait_until_waiting(0)
    await world.start("pool-scaler")
    await world.wait_until_full(1)
    assert len(await world.locks()) == 1


async def test_manifests_for_openkruise_agents_apply_unchanged_if_they_ask_for_what_we_have(world):
    kubectl = ("kubectl", "-n", world.namespace)

    await world.run(*kubectl, "apply", "--validate=strict", "-f", str(MANIFESTS))

    await world.run(
        *kubectl, "wait", "sbs/workers", "sbs/inline", "sbx/single", "sbc/pair", "--for=condition=Ready"
    )
    assert len(await sandboxes_of(world, "pair")) == 2
    await world.run(*kubectl, "wait", "sbc/agent", "--for=condition=Completed")
    assert "agent" in (await status_of(world, "agent"))["message"]
    [published] = await world.stored(
        "SANDFLEET_OBJECTS_hub", f"sandfleet.objects.hub.*.*.sandboxclaims.{world.namespace}.agent"
    )
    assert b'"envVars":{"MODE":""}' in published.body, "G8"
    assert b"fast" not in published.body, "G8"


async def test_a_claim_that_waits_says_why_and_its_pool_cannot_be_swapped(world):
    await world.full_pool(0, template=UNSCHEDULABLE)
    await apply_claim(world, claimTimeout="10m")

    async def message():
        return "waiting: Unschedulable: 0/" in (await status_of(world)).get("message", "")

    await eventually(message)
    with pytest.raises(Rejected, match="delete it and create it again"):
        await apply_claim(world, templateName="other")
