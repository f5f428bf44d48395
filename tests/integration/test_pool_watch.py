"""`sandfleet pools --watch`, on a pipe and on a terminal."""

import asyncio
import itertools
import json
import os
import pty
import re
import signal

import pytest

from tests.support.waiting import eventually, eventually_equal
from tests.support.world import UNSCHEDULABLE

HIDE_CURSOR, SHOW_CURSOR, ERASE_LINE = b"\x1b[?25l", b"\x1b[?25h", b"\x1b[2K"


async def line_of(stream):
    return (await asyncio.wait_for(stream.readline(), 60)).decode()


@pytest.mark.system
async def test_a_pipe_gets_only_changes_also_after_restarts(world):
    await world.full_pool(1)
    command = ("sandfleet", "pools", "--watch", "-n", world.namespace)
    watch, table = await world.spawn(*command, "-o", "json"), await world.spawn(*command)
    seen = []

    async def stock():
        seen.append(json.loads(await line_of(watch.stdout)))
        return [(pool["desired"], pool["available"]) for pool in seen[-1]["pools"]]

    assert await stock() == [(1, 1)]
    assert (await line_of(table.stdout)).startswith("As of ")

    await world.stop("claimer")
    assert "Out of date, and trying again: no claimer is running" in await line_of(watch.stderr)
    await world.stop("nats")
    await world.restore()
    assert await line_of(watch.stderr) == "Up to date again\n"
    await world.scale(2)
    await eventually_equal(stock, [(2, 2)])

    for process in (watch, table):
        process.send_signal(signal.SIGINT)
        assert await asyncio.wait_for(process.wait(), 30) == 130
    assert all(before != after for before, after in itertools.pairwise(seen))
    assert b"Traceback" not in await watch.stderr.read()
    shown = (await table.stdout.read()).decode()
    assert re.search(rf"^{world.namespace} +pool +1 +1 ", shown, re.MULTILINE)
    assert "\x1b" not in shown


async def test_a_terminal_is_redrawn_and_gets_its_cursor_back(world):
    await world.full_pool(0)
    (ours, theirs), shown = pty.openpty(), bytearray()
    asyncio.get_running_loop().add_reader(ours, lambda: shown.extend(os.read(ours, 65536)))
    try:
        env = world.command_env() | {"TERM": "xterm", "COLUMNS": "300"}
        watch = await world.spawn("sandfleet", "pools", "-w", "-n", world.namespace, stdout=theirs, env=env)
        await eventually(lambda: re.search(rb"pool +0 +0 ", shown))
        await world.apply_pool(1, template=UNSCHEDULABLE)
        await eventually(lambda: re.search(rb"pool +1 +0 ", shown))

        watch.send_signal(signal.SIGINT)

        assert await asyncio.wait_for(watch.wait(), 30) == 130
        await eventually(lambda: shown.rfind(SHOW_CURSOR) > shown.rfind(HIDE_CURSOR) >= 0)
        assert ERASE_LINE in shown
        assert await watch.stderr.read() == b""
    finally:
        asyncio.get_running_loop().remove_reader(ours)
        os.close(ours)
        os.close(theirs)


async def test_a_refusal_ends_the_watch(world):
    await world.apply_owner()
    assert "forbidden" in await world.run("sandfleet", "pools", "--watch", "-n", "elsewhere", expect=1)
