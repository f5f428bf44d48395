"""Pause, resume and wake through the unmodified E2B SDK."""

import asyncio
import os
import time
from datetime import datetime

import e2b
import pytest
from e2b.exceptions import SandboxException

from sandfleet.kube.resource import PODS
from tests.clients.harness import let_time_out
from tests.support.agent_pools import SERVER, agent_spec, container_of
from tests.support.waiting import eventually, eventually_equal

pytestmark = pytest.mark.system

SDK = e2b.AsyncSandbox
FILES = ("in-home", "/var/tmp/outside")
DAY = 86400


@pytest.fixture
async def world(e2b_world):
    """Its pool has no volume."""
    spec = agent_spec(volumeClaimTemplates=None)
    del container_of(spec)["volumeMounts"]
    await e2b_world.apply_pool(0, "base", **spec)
    return e2b_world


async def ask(world, method, path, body=None):
    url, headers = os.environ["E2B_API_URL"] + path, {"X-API-KEY": os.environ["E2B_API_KEY"]}
    async with world.http.request(method, url, json=body, headers=headers) as response:
        return response.status, await response.json(content_type=None)


async def pause_mode(world, sandbox):
    return (await ask(world, "GET", f"/sandboxes/{sandbox.sandbox_id}"))[1].get("pauseMode")


async def leave_state(sandbox, text):
    await sandbox.files.write_files([{"path": path, "data": text} for path in FILES])
    await (await sandbox.commands.run("sleep 600", background=True, timeout=0)).disconnect()


async def state_of(sandbox):
    """What its files say, and whether a process runs."""
    [text] = {await sandbox.files.read(path) for path in FILES}
    return text, bool(await sandbox.commands.list())


async def test_a_pause_keeps_memory_unless_the_pause_or_the_connect_drops_it(world):
    sandbox = await SDK.create(envs={"KEY": "value"})
    await leave_state(sandbox, "first")
    assert await sandbox.pause(strict=True)
    assert await pause_mode(world, sandbox) == "full"
    path = f"/sandboxes/{sandbox.sandbox_id}"
    statuses = [(await ask(world, "POST", path + route, {}))[0] for route in ("/resume", "/connect")]
    assert (statuses, await pause_mode(world, sandbox)) == ([201, 200], None)
    await sandbox.connect(on_resume="reboot")  # It runs, and is left alone.
    assert await state_of(sandbox) == ("first", True)

    await sandbox.pause(mode="full")
    await sandbox.connect(on_resume="reboot")
    assert await state_of(sandbox) == ("first", False)

    await leave_state(sandbox, "second")
    await sandbox.pause(mode="filesystem")
    assert (await pause_mode(world, sandbox), await world.objects(PODS)) == ("filesystem", [])
    await sandbox.connect()
    assert await state_of(sandbox) == ("second", False)
    assert (await sandbox.commands.run("echo $KEY")).stdout == "value\n"
    assert (await sandbox.get_info()).metadata == {}
    assert await SDK.list_snapshots().next_items() == []


async def test_a_pause_on_timeout_has_its_own_mode_and_retention_and_waits_for_a_connect(world):
    lifecycle = {"on_timeout": {"action": "pause", "mode": "filesystem"}, "paused_retention": 2 * DAY}
    sandbox = await SDK.create(lifecycle=lifecycle)
    await leave_state(sandbox, "kept")
    await sandbox.pause()
    await sandbox.connect()
    assert await state_of(sandbox) == ("kept", True)
    assert (await sandbox.get_info()).paused_expires_at is None

    await let_time_out(sandbox.sandbox_id)
    await eventually_equal(lambda: world.objects(PODS), [])
    assert not await sandbox.is_running()
    assert await pause_mode(world, sandbox) == "filesystem"

    async def days_kept():
        info = await sandbox.get_info()
        expiry, retention = info.paused_expires_at, info.lifecycle["paused_retention"]
        return retention and retention / DAY, expiry and round((expiry.timestamp() - time.time()) / DAY)

    assert await days_kept() == (2, 2)
    for days in 90, None, 1:
        await sandbox.set_paused_retention(days and days * DAY)
        assert await days_kept() == (days, days)
    assert (await ask(world, "PUT", f"/sandboxes/{sandbox.sandbox_id}/paused-retention", {}))[0] == 400

    await sandbox.connect(timeout=100)
    assert await state_of(sandbox) == ("kept", False)
    info = await sandbox.get_info()
    assert (info.lifecycle["on_timeout"], info.lifecycle["auto_resume"]) == ("pause", False)
    assert 30 < info.end_at.timestamp() - time.time() <= 101


async def test_requests_for_a_preview_wake_the_server_that_ran_before_the_timeout(world):
    sandbox = await SDK.create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    await sandbox.files.write("server.py", SERVER.read_text())
    await sandbox.commands.run("python3 server.py >/dev/null 2>&1 &")

    async def is_served():
        headers = {"Host": sandbox.get_host(8000)}
        async with world.http.get(world.stack.gateway_url(), headers=headers) as response:
            return response.status == 200

    await eventually(is_served)
    await let_time_out(sandbox.sandbox_id)
    assert await sandbox.get_metrics() == []
    assert await pause_mode(world, sandbox) == "full"

    assert await asyncio.gather(is_served(), is_served()) == [True, True]
    info = await sandbox.get_info()
    assert (info.state, info.lifecycle["auto_resume"]) == ("running", True)
    assert info.end_at.timestamp() > time.time() + 200


async def test_g12_only_a_reboot_goes_back_to_older_files_after_a_lost_pod(world):
    sandbox = await SDK.create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    await leave_state(sandbox, "saved")
    await sandbox.pause()
    await leave_state(sandbox, "not saved")
    [pod] = await world.objects(PODS)
    await world.delete(PODS, pod["metadata"]["name"])
    await world.wait_for_state(sandbox.sandbox_id, "paused")

    with pytest.raises(SandboxException, match=r"409.*last saved at 2.*reboot"):
        await sandbox.connect()
    with pytest.raises(SandboxException):
        await state_of(sandbox)

    await sandbox.connect(on_resume="reboot")
    assert await state_of(sandbox) == ("saved", False)
    info = await sandbox.get_info()
    assert info.metadata["sandfleet.io/lost"] == "changes"
    assert info.started_at <= datetime.fromisoformat(info.metadata["sandfleet.io/saved-at"])
