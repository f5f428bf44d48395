"""autoResume and pauseWhenIdleSeconds."""

import asyncio
import io
import os
import signal
import time

import aiohttp
import pytest

from sandfleet.client import SandfleetError
from sandfleet.envd.signed_urls import SignedUrl
from sandfleet.kube.resource import PODS, VOLUME_CLAIMS
from sandfleet.resources.names import SANDBOXES
from sandfleet.resources.sandboxes.pauses import Pause
from tests.support.agent_pools import agent_spec, claim
from tests.support.previews import host_of, serve_command, served, view
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import code, name_of

PORT, LOOPBACK_PORT = 18731, 18732
VOLUME = {"metadata": {"name": "data"}, "spec": {"resources": {"requests": {"storage": "1Gi"}}}}
PREFLIGHT = {"Origin": "http://elsewhere.test", "Access-Control-Request-Method": "PUT"}


async def serving(world, **options):
    sandbox = await claim(world, previews="public", **options)
    await sandbox.run(serve_command(f"$POD_IP:{PORT}", f"127.0.0.1:{LOOPBACK_PORT}"))
    await served(world, sandbox.id, LOOPBACK_PORT)
    return sandbox


async def ask(world, sandbox, port, path="", method="GET", gateway="gateway", headers=None, **options):
    url = f"{world.stack.gateway_url(gateway)}/sandboxes/{sandbox.id}/{port}/{path}"
    headers = sandbox.headers if headers is None else headers
    async with world.http.request(method, url, headers=headers, **options) as response:
        is_json = response.content_type == "application/json"
        return response.status, await (response.json() if is_json else response.read())


def signed(sandbox, path, seconds, operation="read"):
    url = SignedUrl(operation, path, "", str(int(time.time() + seconds)), "")
    query = {"path": path, "signature_expiration": url.expiration}
    return {"path": "files", "headers": {}, "params": query | {"signature": url.signature_for(sandbox.token)}}


def socket_to(world, sandbox, port=PORT):
    url, host = f"{world.stack.gateway_url()}/ws", host_of(sandbox.id, port)
    return world.http.ws_connect(url, headers={"Host": host})


async def unfinished_post(world, sandbox, port=PORT, path="", **options):
    """Returns once it is with the gateway: its answer to come, and the event that ends its body."""
    finish = asyncio.Event()

    async def body():
        yield b"first"
        await finish.wait()
        yield b"second"

    answer = asyncio.ensure_future(ask(world, sandbox, port, path, "POST", data=body(), **options))
    await eventually_equal(lambda: world.metric("gateway", "sandfleet_gateway_open_requests"), 1)
    return answer, finish


async def state_of(sandbox):
    await sandbox.refresh()
    return sandbox.state


async def count(world, kind, sandbox):
    return sum(event["sandbox"] == sandbox.id for event in await world.events(kind, world.owner))


async def test_each_kind_of_admitted_request_wakes_a_sandbox_once_and_no_other_does(live_world):
    world, content = live_world, os.urandom(3 << 20)
    await world.apply_pool(0, **agent_spec(claimDefaults={"createOnNoStock": True, "autoResume": True}))
    options = {"pause_on_expiry": True, "lifetime_seconds": 100}
    sandbox, _ = await asyncio.gather(serving(world, **options), world.start("gateway-2"))
    assert sandbox.auto_resume
    await sandbox.pause()

    unwoken = await asyncio.gather(
        ask(world, sandbox, 49983, "envs", headers={"X-Access-Token": sandbox.token[:-1] + "x"}),
        ask(world, sandbox, 49983, "envs", "OPTIONS", headers=PREFLIGHT),
        ask(world, sandbox, 49983, **signed(sandbox, "big", -60)),
        ask(world, sandbox, 49983, "envs", headers=sandbox.headers | {"Sandfleet-Passive": "true"}),
    )
    assert [status for status, _ in unwoken] == [401, 204, 502, 502]
    assert await state_of(sandbox) == "paused"

    posts = [
        ask(world, sandbox, port, "", "POST", gateway, data=io.BytesIO(content))
        for gateway in ("gateway", "gateway-2")
        for port in (PORT, LOOPBACK_PORT) * 3
    ]
    *answers, _ = await asyncio.gather(*posts, sandbox.files.write("big", content))
    assert [(status, seen["size"]) for status, seen in answers] == [(200, len(content))] * 12
    await eventually_equal(lambda: count(world, "wake_requested", sandbox), 1)
    await sandbox.refresh()
    assert 250 < sandbox.pauses_at.timestamp() - time.time() <= 302

    await sandbox.pause()
    assert await ask(world, sandbox, 49983, **signed(sandbox, "big", 60)) == (200, content)
    # A browser sends its request only after the server has answered the preflight.
    await sandbox.pause()
    status, seen = await ask(world, sandbox, PORT, "", "OPTIONS", headers=PREFLIGHT)
    assert (status, seen["method"]) == (200, "OPTIONS")
    await sandbox.pause()
    async with socket_to(world, sandbox) as socket:
        assert (await socket.receive_json())["method"] == "GET"
        # An open socket is no reason to undo a pause, and does not hang in it.
        await sandbox.pause()
        assert (await socket.receive()).type in (aiohttp.WSMsgType.CLOSED, aiohttp.WSMsgType.ERROR)
    assert await state_of(sandbox) == "paused"

    # The agent refuses this before it has had the body, which must not spoil the connection for the next.
    expired = signed(sandbox, "big", -60, "write")
    await sandbox.run("true")
    assert (
        await ask(world, sandbox, 49983, method="POST", data=io.BytesIO(content), expect100=True, **expired)
    )[0] == 401

    # A gateway whose routes are out of date hears of the pause from the agent, also on a kept connection.
    await sandbox.run("true")
    await ask(world, sandbox, PORT)
    world.signal("route-keeper", signal.SIGSTOP)
    try:
        for request in (sandbox.files.write("late", content), sandbox.run("echo once >> runs")):
            await asyncio.gather(sandbox.run("true"), sandbox.run("true"))
            await sandbox.pause()
            await request
    finally:
        world.signal("route-keeper", signal.SIGCONT)
    assert (await sandbox.run("cmp big late && cat runs")).stdout == "once\n"

    # An upload that the agent has begun holds the pause up.
    upload, finish = await unfinished_post(world, sandbox, 49983, "files", params={"path": "slow"})
    await sandbox.run("until ls -A | grep -q ^.sandfleet-.*new; do sleep 0.02; done", timeout_seconds=20)
    pause = asyncio.ensure_future(world.ask("pause", {"sandbox": sandbox.id}))
    await world.wait_for_state(sandbox.id, "paused")
    finish.set()
    assert ((await upload)[0], code(await pause)) == (200, None)
    assert await sandbox.files.read("slow") == b"firstsecond"

    # One that is in a frozen server already is answered too.
    caught, finish = await unfinished_post(world, sandbox)
    assert code(await world.ask("pause", {"sandbox": sandbox.id, "mode": "files"})) == "wrong_state"
    finish.set()
    status, seen = await caught
    assert (status, seen["size"]) == (200, 11)

    # A caller whose command the pause has ended does not undo the pause.
    begun = asyncio.Event()
    waiting = asyncio.ensure_future(sandbox.run("echo begun; sleep 600", on_stdout=lambda _: begun.set()))
    await begun.wait()
    assert code(await world.ask("pause", {"sandbox": sandbox.id, "mode": "files"})) is None
    with pytest.raises(SandfleetError, match="it is paused"):
        await waiting
    assert await state_of(sandbox) == "paused"
    assert (await sandbox.run("cat runs")).stdout == "once\n"

    await world.delete(PODS, name_of(await world.pod_of(sandbox.name)), gracePeriodSeconds=0)
    await world.wait_for_state(sandbox.id, "paused")
    status, refusal = await eventually(lambda: lost(world, sandbox))
    assert (status, "resume it" in refusal["message"]) == (502, True)
    assert await state_of(sandbox) == "paused"


async def lost(world, sandbox):
    status, refusal = await ask(world, sandbox, 49983, "envs")
    assert refusal.get("reason") == "data_loss", refusal
    return status, refusal


async def test_a_used_sandbox_escapes_an_idle_pause_and_nobody_hangs_in_a_frozen_server(live_world):
    world = live_world
    await world.apply_pool(0, **agent_spec())
    sandbox = await serving(world, pause_when_idle_seconds=1000, pause_on_expiry=True)
    before = await world.sandbox(sandbox.name)

    # As the idle timer leaves it, if a command has come between its question and the freeze.
    pod_uid = before["status"]["podInfo"]["podUID"]
    pause = Pause(id="late", mode="memory", step="saving", at=time.time(), pod_uid=pod_uid, idle_seconds=1000)
    annotations = pause.annotation(was_due_at=sandbox.pauses_at.timestamp())
    patch = {"metadata": {"annotations": annotations}, "spec": {"paused": True, "pauseTime": None}}
    await world.kube.patch(SANDBOXES, world.namespace, sandbox.name, patch)
    await eventually_equal(lambda: count(world, "pause_called_off", sandbox), 1)
    await served(world, sandbox.id, PORT)
    assert (await world.sandbox(sandbox.name))["spec"]["pauseTime"] == before["spec"]["pauseTime"]

    caught, _ = await unfinished_post(world, sandbox)
    await sandbox.pause()
    for status, refusal in await asyncio.gather(caught, ask(world, sandbox, 49983, "envs")):
        assert (status, refusal["message"].endswith("it is paused")) == (502, True)


async def test_held_requests_are_bounded_and_a_failed_resume_is_told_and_not_repeated(world):
    await world.full_pool(1, volumeClaimTemplates=[VOLUME])
    for option in ({"pause_when_idle_seconds": 5}, {"pause_when_idle_seconds": -1}):
        with pytest.raises(SandfleetError, match=r"invalid: pauseWhenIdleSeconds"):
            await claim(world, **option)
    sandbox, _ = await asyncio.gather(
        claim(world, auto_resume=True, previews="public"),
        world.start("gateway-2", wake_seconds=2, max_held=2),
    )
    await sandbox.pause()
    await world.delete(VOLUME_CLAIMS, f"data-{sandbox.name}")
    await world.wait_until_gone(VOLUME_CLAIMS, f"data-{sandbox.name}")

    refusals = await asyncio.gather(*(ask(world, sandbox, PORT) for _ in range(5)))
    refusals += [await ask(world, sandbox, PORT) for _ in range(5)]
    for status, refusal in refusals:
        assert (status, refusal["reason"]) == (502, "data_loss")
        assert f"data-{sandbox.name}" in refusal["message"]
    _, _, refusal = await view(world, sandbox.id, PORT)
    assert refusal["message"].endswith("could not be resumed: data_loss")
    await eventually_equal(lambda: count(world, "wake_requested", sandbox), 1)

    # A drain waits for the requests that the gateway holds.
    world.signal("claimer", signal.SIGSTOP)
    try:
        held = asyncio.gather(*(ask(world, sandbox, PORT, gateway="gateway-2") for _ in range(3)))
        await eventually_equal(lambda: world.metric("gateway-2", "sandfleet_gateway_held_requests"), 2)
        world.signal("gateway-2", signal.SIGTERM)
        answers = sorted(await held, key=lambda answer: answer[0])
    finally:
        world.signal("claimer", signal.SIGCONT)
    assert [status for status, _ in answers] == [503, 504, 504]
    assert answers[-1][1]["message"].endswith("within 2 s: no claimer has answered")


@pytest.mark.system
async def test_g15_only_a_sandbox_that_could_be_reached_and_was_not_used_pauses(live_world):
    world = live_world
    await world.apply_pool(
        0, **agent_spec(claimDefaults={"createOnNoStock": True, "pauseWhenIdleSeconds": 2})
    )
    for option in ({"skip_init_runtime": True}, {"pause_mode": "volumes"}):
        with pytest.raises(SandfleetError, match=r"invalid: pauseWhenIdleSeconds: .*claimDefaults"):
            await claim(world, **option)
    sandbox, clock = await asyncio.gather(serving(world, auto_resume=True), claim(world, auto_resume=True))
    assert sandbox.pause_when_idle_seconds == 2

    async def pauses():
        """Once another sandbox, which was used later, has paused."""
        await clock.run("sleep 1")
        await world.wait_for_state(clock.id, "paused")
        return await count(world, "sandbox_idle", sandbox)

    command = await sandbox.start("cat", open_input=True)
    before = await pauses()
    assert await state_of(sandbox) == "running"
    async with socket_to(world, sandbox) as socket:
        await socket.receive_json()
        await command.kill()
        assert await pauses() == before
        assert await state_of(sandbox) == "running"

        await world.stop("gateway")
    await eventually(lambda: world.metric("claimer", "sandfleet_idle_checks_total", result="postponed"))
    assert await state_of(sandbox) == "running"
    await world.start("gateway")

    # Neither the server that a command left behind, nor a look at the metrics, keeps it running.
    async def state():
        await ask(world, sandbox, 49983, "metrics", headers=sandbox.headers | {"Sandfleet-Passive": "true"})
        return await state_of(sandbox)

    await eventually_equal(state, "paused")
    assert (await view(world, sandbox.id, PORT))[0] == 200
