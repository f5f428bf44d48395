"""A gateway that is told to stop, under real commands."""

import os
import signal

import aiohttp
import e2b
import pytest

from sandfleet.devstack.processes import Process, ProcessTable
from tests.support.agent_pools import agent_spec
from tests.support.waiting import eventually, eventually_equal

pytestmark = pytest.mark.system

ECHO_A_LINE = "echo before; read line; echo $line; exit 3"


async def running_command(world):
    await world.full_pool(1, "base", **agent_spec())
    sandbox = await e2b.AsyncSandbox.create()
    return sandbox, await sandbox.commands.run(ECHO_A_LINE, background=True, stdin=True, timeout=0)


async def assert_ends_whole(sandbox, command):
    await sandbox.commands.send_stdin(command.pid, "after\n")
    with pytest.raises(e2b.CommandExitException) as ended:
        await command.wait()
    assert (ended.value.stdout, ended.value.exit_code) == ("before\nafter\n", 3)


async def on_a_new_connection(url, headers=None):
    async with aiohttp.ClientSession() as http, http.get(url, headers=headers) as response:
        return response.status, response.headers.get("Connection")


async def test_a_command_outlives_a_restart_of_the_gateway_at_its_address(e2b_world):
    world = e2b_world
    sandbox, command = await running_command(world)
    old = Process.find(world.stack.pid("gateway"))

    await world.restart("gateway")

    assert old.alive and world.stack.pid("gateway") != old.pid
    assert (await sandbox.commands.run("echo new")).stdout == "new\n"
    await assert_ends_whole(sandbox, command)
    await eventually(lambda: not old.alive)


async def test_a_stopping_gateway_turns_unready_then_serves_only_its_commands(e2b_world):
    world = e2b_world
    sandbox, command = await running_command(world)
    own = await world.client.get(sandbox.sandbox_id)
    envs = (own.url_for(49983, "/envs"), own.headers)

    world.signal("gateway", signal.SIGTERM)

    await eventually_equal(lambda: world.is_ready("gateway"), False)
    await eventually_equal(lambda: on_a_new_connection(*envs), (503, "close"))
    await assert_ends_whole(sandbox, command)
    await eventually(lambda: "gateway" not in world.stack.running())


async def test_a_gateway_serves_during_its_delay_and_cuts_streams_off_when_its_time_is_up(e2b_world):
    world = e2b_world
    await world.restart("gateway", drain_delay_seconds=600)
    sandbox, command = await running_command(world)
    own = await world.client.get(sandbox.sandbox_id)

    world.signal("gateway", signal.SIGTERM)
    await eventually_equal(lambda: on_a_new_connection(world.stack.gateway_url()), (503, "close"))
    assert await on_a_new_connection(own.url_for(49983, "/envs"), own.headers) == (200, "close")
    await command.disconnect()

    await world.restart("gateway", drain_seconds=0.1)
    await sandbox.commands.connect(command.pid, timeout=0)
    world.signal("gateway", signal.SIGTERM)
    await eventually(lambda: "gateway" not in world.stack.running())
    assert '"cut_off": 1' in world.stack.log_path("gateway").read_text()


def test_what_drains_survives_its_successors_start_and_not_the_stacks_end(tmp_path):
    for folder in ("logs", "pids"):
        (tmp_path / folder).mkdir()
    table = ProcessTable(tmp_path)
    table.spawn("gateway", ["sleep", "60"], {"PATH": os.environ["PATH"]})
    old = table.find("gateway")

    table.hand_over("gateway", signal.SIGCONT, lambda: True, grace_seconds=0)
    table.stop(["gateway"], grace_seconds=0)  # As each start does.
    assert old.alive and table.running() == []

    table.kill_all()
    assert not old.alive
