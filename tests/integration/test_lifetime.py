"""extend, pause and resume."""

import asyncio
import json
import time

import pytest

from sandfleet.client import SandfleetError
from sandfleet.kube.resource import PODS, VOLUME_CLAIMS
from sandfleet.messages.base import format_time
from sandfleet.resources.names import SANDBOXES
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import QUOTAS, SERVING, code, condition, name_of

VOLUME = {"metadata": {"name": "data"}, "spec": {"resources": {"requests": {"storage": "1Gi"}}}}


async def claimed(world, **options):
    await world.full_pool(1, volumeClaimTemplates=[VOLUME])
    return await world.client.claim("pool", namespace=world.namespace, **options)


def seconds_left(moment):
    return moment.timestamp() - time.time()


@pytest.mark.system
async def test_volumes_id_and_token_survive_a_pause_and_every_gateway_follows(
    live_world, both_template_forms
):
    world = live_world
    container = SERVING["spec"]["containers"][0] | {"volumeMounts": [{"name": "data", "mountPath": "/data"}]}
    await world.apply_pool(0, template={"spec": {"containers": [container]}}, volumeClaimTemplates=[VOLUME])
    await world.start("gateway-2")
    sandbox = await world.client.claim("pool", namespace=world.namespace, create_on_no_stock=True)
    before = sandbox.model_copy()

    async def request(method, path, gateway="gateway", data=None):
        url = f"{world.stack.gateway_url(gateway)}/sandboxes/{before.id}/8000/{path}"
        async with world.http.request(method, url, headers=before.headers, data=data) as response:
            return response.status, await response.text()

    for path in ("files/data/note", "files/note"):
        assert await request("PUT", path, data="kept?") == (204, "")
    await sandbox.pause()

    assert (sandbox.state, sandbox.ip, await world.pod(sandbox.name)) == ("paused", None, None)
    status, refusal = await request("GET", "", "gateway-2")
    assert (status, "is paused" in refusal) == (502, True)

    await sandbox.resume()

    for gateway in ("gateway", "gateway-2"):
        status, answer = await request("GET", "", gateway)
        assert (status, json.loads(answer)["ip"]) == (200, sandbox.ip)
    assert sandbox.ip != before.ip
    assert (sandbox.id, sandbox.token, sandbox.expires_at) == (before.id, before.token, before.expires_at)
    assert await request("GET", "files/data/note") == (200, "kept?")
    assert (await request("GET", "files/note"))[0] == 404
    assert [name_of(obj) for obj in await world.objects(VOLUME_CLAIMS)] == [f"data-{sandbox.name}"]
    await sandbox.release()
    await eventually_equal(lambda: world.objects(VOLUME_CLAIMS), [])


async def test_extend_moves_the_end_later_and_earlier_only_if_asked(world):
    sandbox = await claimed(world, lifetime_seconds=100)

    await sandbox.extend(5000)
    extended = sandbox.expires_at
    await sandbox.extend(100)

    assert sandbox.expires_at == extended
    assert 4900 < seconds_left(extended) <= 5001
    assert (await world.sandbox(sandbox.name))["spec"]["shutdownTime"] == format_time(extended.timestamp())
    assert len(await eventually(lambda: world.events("extended"))) == 1
    for verb in ("extend", "resume"):
        request = {"sandbox": sandbox.id, "lifetimeSeconds": 9000}
        assert code(await world.ask(verb, request, "stranger")) == "not_found"
    await sandbox.extend(0.1, shorten=True)
    await world.wait_until_gone(SANDBOXES, sandbox.name)
    for change in (sandbox.extend(100), sandbox.pause(), sandbox.resume()):
        with pytest.raises(SandfleetError, match=r"wrong_state: .* has ended \(expired\)"):
            await change


@pytest.mark.system
async def test_an_extended_sandbox_outlives_its_first_end(world):
    sandbox = await claimed(world, lifetime_seconds=10)
    await sandbox.extend(600)
    witness = await world.client.claim("pool", namespace=world.namespace, lifetime_seconds=10)

    await world.wait_until_gone(SANDBOXES, witness.name)

    assert (await world.client.get(sandbox.id)).state == "running"


async def test_pause_and_resume_are_safe_to_repeat_and_to_follow_at_once(world):
    sandbox = await claimed(world)

    for _ in range(5):
        await sandbox.pause(timeout_seconds=0)
        await sandbox.resume(timeout_seconds=0)
    await sandbox.resume()
    await asyncio.gather(sandbox.pause(), sandbox.pause())
    paused = await world.sandbox(sandbox.name)
    await asyncio.gather(sandbox.resume(), sandbox.resume())

    assert (paused["status"]["phase"], condition(paused, "SandboxPaused")["status"]) == ("Paused", "True")
    assert (sandbox.state, sandbox.ip) == ("running", (await world.pod(sandbox.name))["status"]["podIP"])
    for kind in ("pause_requested", "sandbox_paused", "resume_requested", "sandbox_resumed"):
        assert await eventually(lambda kind=kind: world.events(kind, world.owner))


async def test_a_pause_time_pauses_once_and_a_resume_calls_it_off(world):
    sandbox = await claimed(world)
    await sandbox.pause(after_seconds=500)
    assert (sandbox.state, seconds_left(sandbox.pauses_at) > 400) == ("running", True)
    await sandbox.resume()
    assert sandbox.pauses_at is None

    # As with kubectl, and without the shutdownTime that would set a timer too.
    spec = {"pauseTime": format_time(time.time() + 2), "shutdownTime": None}
    await world.kube.patch(SANDBOXES, world.namespace, sandbox.name, {"spec": spec})
    await world.wait_until_gone(PODS, sandbox.name)
    await world.wait_for_state(sandbox.id, "paused")
    await world.kube.patch(SANDBOXES, world.namespace, sandbox.name, {"spec": {"paused": False}})

    assert "pausesAt" not in await world.wait_for_state(sandbox.id, "running")


@pytest.mark.system
async def test_pause_on_expiry_pauses_after_each_run_and_a_paused_sandbox_still_expires(world):
    sandbox = await claimed(world, lifetime_seconds=1, pause_on_expiry=True)
    assert seconds_left(sandbox.expires_at) > 29 * 86400

    await world.wait_for_state(sandbox.id, "paused")
    await sandbox.resume(timeout_seconds=0)
    assert sandbox.pauses_at
    await world.wait_for_state(sandbox.id, "paused")
    await sandbox.resume(lifetime_seconds=600)
    await sandbox.extend(900)

    assert (sandbox.state, seconds_left(sandbox.pauses_at) > 800) == ("running", True)
    await sandbox.pause()
    await world.kube.patch(
        SANDBOXES, world.namespace, sandbox.name, {"spec": {"shutdownTime": format_time(time.time())}}
    )
    await world.wait_until_gone(SANDBOXES, sandbox.name)


async def test_a_resume_that_waits_for_quota_says_so_and_goes_on_by_itself(world):
    sandbox = await claimed(world)
    await sandbox.pause()
    await world.apply_quota("none", {"pods": "0"})

    async def refusal():
        reply = await world.ask("resume", {"sandbox": sandbox.id, "timeoutSeconds": 0.3})
        return code(reply), "quota" in reply["error"]["message"]

    await eventually_equal(refusal, ("timeout", True))
    await world.delete(QUOTAS, "none")

    await world.wait_for_state(sandbox.id, "running")


async def test_waiting_for_a_pause_holds_up_none_of_the_owners_other_requests(world):
    sandbox = await claimed(world)
    await world.stop("pod-keeper")
    pauses = [asyncio.create_task(world.ask("pause", {"sandbox": sandbox.id})) for _ in range(40)]

    await world.wait_for_state(sandbox.id, "paused")
    await sandbox.release()

    assert {code(reply) for reply in await asyncio.gather(*pauses)} == {"wrong_state"}


async def test_the_commands_extend_pause_resume_and_update(world):
    await world.full_pool(1, allowedImages=["example:*"], volumeClaimTemplates=[VOLUME])

    async def shown(*command):
        return dict(line.split(maxsplit=1) for line in (await world.run("sandfleet", *command)).splitlines())

    first = await shown(
        "claim", "pool", "-n", world.namespace, "--id", "job", "--image", "example:2", "--pause-on-expiry"
    )
    extended = await shown("extend", first["id"], "--lifetime", "5h")
    paused = await shown("pause", "--claim", "job")
    resumed = await shown("resume", first["id"], "--lifetime", "3h")
    updated = json.loads(
        await world.run("sandfleet", "update", first["id"], "--image", "example:1", "-o", "json")
    )

    assert (first["image"], first["pauses"], extended["pauses"]) == ("example:2", "in 60m", "in 5h")
    assert (paused["state"], resumed["state"], resumed["pauses"]) == ("paused", "running", "in 3h")
    assert (updated["sandbox"]["image"], updated["sandbox"]["token"]) == ("example:1", first["token"])


@pytest.mark.system
async def test_a_pod_that_a_node_refuses_on_resume_is_replaced(world):
    sandbox = await claimed(world)
    assert (await world.pod(sandbox.name))["spec"]["terminationGracePeriodSeconds"] == 5
    await sandbox.pause()
    await world.stop("hub-node")
    await sandbox.resume(timeout_seconds=0)
    await eventually(lambda: world.pod(sandbox.name))

    await world.set_pod_status(sandbox.name, phase="Failed", reason="OutOfcpu", message="no room")
    await world.start("hub-node")

    await world.wait_for_state(sandbox.id, "running")

    async def is_told():
        return any("no room" in event["message"] for event in await world.events("sandbox_not_ready"))

    await eventually(is_told)
