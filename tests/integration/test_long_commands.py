"""Commands across a gateway's death, `ps` and `logs`, and E2B's routes for logs and metrics."""

import asyncio
import json
import os
import pty
import signal
import termios
from datetime import datetime

import pytest

from sandfleet.client import Client, CommandResult
from tests.support.agent_pools import agent_spec, claim
from tests.support.waiting import eventually

# Prints `before`, and goes on once it has a line of input.
SCRIPT = "echo ran >> $0; echo before; read line; seq 20000; echo $line; cat $0 >&2; exit 7"
NUMBERS = "".join(f"{number}\n" for number in range(1, 20001))


@pytest.fixture
async def sandbox(e2b_world):
    await e2b_world.apply_pool(0, **agent_spec())
    return await claim(e2b_world, id="job")


async def ask(world, path):
    headers = {"X-API-KEY": os.environ["E2B_API_KEY"]}
    async with world.http.get(os.environ["E2B_API_URL"] + path, headers=headers) as answer:
        return await answer.json()


async def test_g13_a_gateway_that_is_killed_under_a_command_costs_its_caller_nothing(e2b_world, sandbox):
    world, chunks = e2b_world, []
    script = SCRIPT.replace("read line", "until [ -e fed ]; do sleep 0.05; done")
    running = asyncio.create_task(sandbox.run(["sh", "-c", script, "runs"], on_stdout=chunks.append))
    with Client(world.stack.nats_url, owner=world.owner) as client:
        feeder = client.get(sandbox.id).start("cat; touch fed", open_input=True)
        feeder.write("one ")
        await eventually(lambda: chunks)

        await world.kill("gateway")
        writing = asyncio.create_task(asyncio.to_thread(feeder.write, "two"))
        await world.start("gateway")

        await writing
        feeder.close_input()
        assert b"".join(piece.data for piece in feeder.output()) == b"one two"
        assert feeder.exit_code == feeder.wait().exit_code == 0
    assert await running == CommandResult(7, "", "ran\n")
    assert b"".join(chunks).decode() == f"before\n{NUMBERS}\n"


@pytest.mark.system
async def test_g13_exec_outlasts_a_gateway_and_its_id_runs_once_and_ps_and_logs_show_it(e2b_world, sandbox):
    world, command = e2b_world, ("exec", "-i", "--id", "tests", sandbox.id, "sh", "-c", SCRIPT, "runs")
    first = await world.spawn("sandfleet", *command, stdin=asyncio.subprocess.PIPE)
    assert await first.stdout.readline() == b"before\n"
    world.signal("gateway", signal.SIGKILL)
    first.stdin.write(b"fed\n")
    await world.restart("gateway")
    assert (*await first.communicate(), first.returncode) == (f"{NUMBERS}fed\n".encode(), b"ran\n", 7)
    whole = (f"before\n{NUMBERS}fed\n", "ran\n")
    assert await world.outputs("sandfleet", *command, expect=7) == whole
    assert await world.outputs("sandfleet", "logs", "--claim", "job", "tests", "--follow") == whole

    server = ("sh", "-c", "echo up; exec sleep 600", "\x1b[2J")
    server_id = (await world.run("sandfleet", "exec", "-d", sandbox.id, *server)).strip()
    await world.run_until(lambda text: text == "up\n", "sandfleet", "logs", sandbox.id, server_id)
    running, everything, log = [
        await world.run("sandfleet", *words, sandbox.id) for words in (["ps"], ["ps", "-a"], ["logs"])
    ]
    assert server_id in running and "tests" not in running and "exited (7)" in everything
    assert "Ended: exit status 7" in log and "\\x1b[2J" in log and "\x1b" not in running + log


@pytest.mark.system
async def test_exec_runs_a_program_on_our_terminal(e2b_world, sandbox):
    ours, theirs = pty.openpty()
    try:
        termios.tcsetwinsize(theirs, (31, 91))
        before = termios.tcgetattr(theirs)
        script = 'until [ "$(stty size)" = "12 34" ]; do sleep 0.05; done; read code; exit $code'
        command = ("sandfleet", "exec", "-it", sandbox.id, "sh", "-c", script)
        program = await e2b_world.spawn(*command, stdin=theirs, stdout=theirs)
        await eventually(lambda: termios.tcgetattr(theirs) != before)
        termios.tcsetwinsize(theirs, (12, 34))
        program.send_signal(signal.SIGWINCH)
        os.write(ours, b"9\r")
        assert await program.wait() == 9, await program.stderr.read()
        assert termios.tcgetattr(theirs) == before
    finally:
        os.close(ours)
        os.close(theirs)


async def test_e2bs_routes_and_our_client_give_the_same_logs_and_metrics(e2b_world, sandbox):
    world, route = e2b_world, f"/sandboxes/{sandbox.id}/logs"
    await sandbox.run("cat; exit 3", env={"KEY": "hidden"}, stdin="hidden")
    entries = await sandbox.logs()
    messages = ["The agent started", "Started: cat; exit 3", "Ended: exit status 3"]
    assert [entry.message for entry in entries] == messages and "hidden" not in repr(entries)
    assert await sandbox.logs(since=entries[1].timestamp, search="ed: ") == entries[1:]

    old, cursor = await ask(world, route), round(entries[1].timestamp.timestamp() * 1000)
    assert [json.loads(each["line"])["level"] for each in old["logs"]] == ["info", "info", "warn"]
    assert [datetime.fromisoformat(each["timestamp"]) for each in old["logs"]] == [
        e.timestamp for e in entries
    ]
    assert (await ask(world, f"{route}?start={cursor + 1}"))["logEntries"] == old["logEntries"][2:]
    for query, wanted in {
        "": [0, 1, 2],
        "level=warn": [2],
        "search=Started": [1],
        f"cursor={cursor}&limit=1": [1],
        f"cursor={cursor}&direction=backward": [1, 0],
    }.items():
        assert await ask(world, f"/v2{route}?{query}") == {"logs": [old["logEntries"][at] for at in wanted]}
    assert "level must be" in (await ask(world, f"/v2{route}?level=loud"))["message"]

    latest = (await ask(world, f"/sandboxes/metrics?sandbox_ids={sandbox.id},unknown"))["sandboxes"]
    assert list(latest) == [sandbox.id] and latest[sandbox.id] in [s.plain() for s in await sandbox.usage()]
    await sandbox.release()
    assert await ask(world, route) == {"logs": [], "logEntries": []}
