"""What the released commit stored, on the NATS of its day, opened by this one."""

import asyncio
import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import aiohttp
import pytest

from sandfleet.bus import Bus, Feed
from sandfleet.bus.server import greeting
from sandfleet.bus.streams import stream_info
from sandfleet.client import AsyncClient
from sandfleet.devstack import Stack, StackOptions
from sandfleet.devstack.processes import inherited_env
from tests.support.nats_servers import released_program

RELEASE = "f902f58"
REPOSITORY = Path(__file__).parents[2]
KEPT_STREAMS = ("SANDFLEET_RESULTS", "SANDFLEET_RECORDS", "SANDFLEET_ENDINGS", "SANDFLEET_EVENTS")
UP = """
import os, sys
from sandfleet.devstack import Stack, StackOptions
Stack(sys.argv[1]).up(StackOptions(pools=["base"], owner_pid=os.getppid()))
"""


@pytest.fixture
def stack(tmp_path):
    handle = Stack(tmp_path / "stack")
    yield handle
    handle.down()


@pytest.fixture
def released_python(tmp_path):
    """Runs Python with the released source and NATS ahead of ours, and returns its output."""
    archive = subprocess.check_output(["git", "archive", RELEASE, "libs", "services"], cwd=REPOSITORY)
    with tarfile.open(fileobj=io.BytesIO(archive)) as source:
        source.extractall(tmp_path / "released", filter="data")

    def run(*arguments, env=None):
        env = inherited_env() | (env or {})
        env["PYTHONPATH"] = f"{tmp_path}/released/libs:{tmp_path}/released/services"
        env["PATH"] = f"{Path(released_program()).parent}:{env['PATH']}"
        env.pop("PYTHONDONTWRITEBYTECODE", None)
        done = subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


async def streams_of(url):
    """The server's version, and when each stream was made and what it holds."""
    bus, found = await Bus(url).connect("test"), {}
    try:
        for name in KEPT_STREAMS:
            async with Feed(bus, name, ">", (held := []).append) as feed:
                await feed.catch_up()
            found[name] = (await stream_info(bus, name)).created, {(d.sequence, d.body) for d in held}
        return greeting(bus).version, found
    finally:
        await bus.close()


async def test_a_stack_of_the_released_commit_opens_whole(stack, released_python):
    def released(*arguments):
        return released_python("-m", "sandfleet.cli", *arguments, env=stack.env)

    released_python("-c", UP, stack.directory)
    kept = json.loads(released("claim", "base", "--id", "kept", "--timeout", "120s", "-o", "json"))["sandbox"]
    released("exec", "--claim", "kept", "--", "sh", "-c", "echo precious > $HOME/file")
    released("pause", "--claim", "kept")
    ended = json.loads(released("claim", "base", "--id", "ended", "--timeout", "120s", "-o", "json"))[
        "sandbox"
    ]
    released("release", "--claim", "ended")
    tenant = json.loads(released("owners", "add", "alice", "-o", "json"))
    api_key = stack.env["E2B_API_KEY"]
    for service in ("claimer", "pod-keeper"):  # So that the streams stand still.
        stack.stop(service)
    old_version, before = await streams_of(stack.nats_url)
    stack.stop("nats")
    released("dev", "down", "--dir", stack.directory)

    await asyncio.to_thread(stack.up, StackOptions(owner_pid=os.getpid()))

    new_version, after = await streams_of(stack.nats_url)
    assert old_version == "2.9.10" != new_version
    for name, (created, messages) in before.items():
        assert messages, name
        assert (after[name][0], messages - after[name][1]) == (created, set()), name
    async with AsyncClient(stack.nats_url) as client:
        sandbox = await client.get(claim="kept")
        assert (sandbox.id, sandbox.token, sandbox.state) == (kept["id"], kept["token"], "paused")
        await sandbox.resume()
        assert (await client.get(ended["id"])).reason == "released"
    assert released("exec", "--claim", "kept", "--", "sh", "-c", "cat $HOME/file") == "precious\n"
    async with AsyncClient(tenant["natsUrl"], owner="alice") as client:
        assert (await client.claim("base", timeout_seconds=120)).token
    async with (
        aiohttp.ClientSession(headers={"X-API-Key": api_key}) as http,
        http.get(f"{stack.env['E2B_API_URL']}/sandboxes/{kept['id']}") as response,
    ):
        assert response.status == 200
