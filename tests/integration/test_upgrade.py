"""What the released commit stored, on the NATS of its day, opened by this one."""

import asyncio
import json
import os
import subprocess

import aiohttp
import pytest

from sandfleet.bus import Bus, StreamReader
from sandfleet.bus.server import greeting
from sandfleet.bus.streams import stream_info
from sandfleet.client import AsyncClient
from sandfleet.devstack import Stack, StackOptions
from sandfleet.runtime.discovery import service_names
from tests.support.nats_servers import released_program
from tests.support.released import SERVICES, released_runner
from tests.support.waiting import eventually, eventually_equal

pytestmark = [pytest.mark.system, pytest.mark.timeout(600)]

KEPT_STREAMS = ("SANDFLEET_RESULTS", "SANDFLEET_RECORDS", "SANDFLEET_ENDINGS", "SANDFLEET_EVENTS")
UP = """
import os, sys
from sandfleet.devstack import Stack, StackOptions
Stack(sys.argv[1]).up(StackOptions(services=sys.argv[2:], members=1, pools=["base"], owner_pid=os.getppid()))
"""
OLD_CLIENT = """
from sandfleet.client import Client
with Client() as client:
    print(client.get(claim="kept").run("cat $HOME/file").stdout, end="")
    with client.claim("base", timeout_seconds=120) as sandbox:
        print(sandbox.run("echo new").stdout, end="")
"""


@pytest.fixture
def stack(tmp_path):
    handle = Stack(tmp_path / "stack")
    yield handle
    handle.down()


@pytest.fixture
def released_python(tmp_path):
    """Runs Python with the released source and NATS ahead of ours, and returns its output."""
    return released_runner(tmp_path / "released", released_program())


async def streams_of(url):
    """The server's version, and when each stream was made and what it holds."""
    bus, found = await Bus(url).connect("test"), {}
    try:
        for name in KEPT_STREAMS:
            async with StreamReader(bus, name, ">", (held := []).append) as feed:
                await feed.catch_up()
            found[name] = (await stream_info(bus, name)).created, {(d.sequence, d.body) for d in held}
        return greeting(bus).version, found
    finally:
        await bus.close()


def kubectl(stack, *arguments):
    done = subprocess.run(["kubectl", *arguments], env=os.environ | stack.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def indexed(stack):
    """What a search finds of the member's ConfigMaps."""
    query = ("--context", "search", "get", "configmaps", "-l", "kept", "-o", "json")
    items = json.loads(kubectl(stack, *query))["items"]
    return {item["metadata"]["name"]: (item["metadata"]["uid"], item["data"]) for item in items}


def put_in_member(stack, name):
    kubectl(stack, "--context", "member-1", "create", "configmap", name, "--from-literal", f"value={name}")
    kubectl(stack, "--context", "member-1", "label", "configmap", name, "kept=yes")


def stored_objects(stack):
    """The UID of each Sandbox and volume claim."""
    listed = json.loads(kubectl(stack, "get", "sandboxes,persistentvolumeclaims", "-o", "json"))["items"]
    return {item["metadata"]["uid"] for item in listed if "deletionTimestamp" not in item["metadata"]}


async def test_g11_a_stack_of_the_released_commit_opens_whole(stack, released_python):
    def released(*arguments):
        return released_python("-m", "sandfleet.cli", *arguments, env=stack.env)

    def claim(claim_id):
        answer = released("claim", "base", "--id", claim_id, "--timeout", "120s", "-o", "json")
        return json.loads(answer)["sandbox"]

    def pool_is_full():
        pool = json.loads(kubectl(stack, "get", "sandboxset", "base", "-o", "json"))
        held = kubectl(stack, "get", "sandboxes", "-o", "name").split()
        return pool["status"].get("availableReplicas") == pool["spec"]["replicas"] == len(held) - 2

    released_python("-c", UP, stack.directory, *SERVICES)
    kept, running, ended = claim("kept"), claim("running"), claim("ended")
    released("release", "--claim", "ended")
    for claim_id in ("kept", "running"):
        released("exec", "--claim", claim_id, "--", "sh", "-c", f"echo {claim_id} > $HOME/file")
    released("pause", "--claim", "kept")
    tenant = json.loads(released("owners", "add", "alice", "-o", "json"))
    api_keys = stack.env["E2B_API_KEY"], released("keys", "create", "ci", "--owner", "default").strip()
    for name in ("first", "second"):
        put_in_member(stack, name)
    await eventually_equal(lambda: indexed(stack).keys(), {"first", "second"})
    await eventually(pool_is_full)
    rows, objects = indexed(stack), stored_objects(stack)
    for service in ("claimer", "pod-keeper"):  # So that the streams stand still.
        stack.stop(service)
    old_version, streams = await streams_of(stack.nats_url)
    stack.stop("nats")
    released("dev", "down", "--dir", stack.directory)

    # Without the inventory's writer at first, which would make up for lost rows.
    services = [name for name in service_names() if name != "cluster-synchro"]
    await asyncio.to_thread(stack.up, StackOptions(services=services, owner_pid=os.getpid()))

    await eventually_equal(lambda: indexed(stack), rows)
    await asyncio.to_thread(stack.start, "cluster-synchro")
    put_in_member(stack, "third")
    await eventually(lambda: "third" in indexed(stack))
    assert rows.items() <= indexed(stack).items()

    new_version, after = await streams_of(stack.nats_url)
    assert old_version == "2.9.10" != new_version
    for name, (created, messages) in streams.items():
        assert messages, name
        assert (after[name][0], messages - after[name][1]) == (created, set()), name

    async with AsyncClient(stack.nats_url) as client:
        sandbox = await client.get(claim="kept")
        assert (sandbox.id, sandbox.token, sandbox.state) == (kept["id"], kept["token"], "paused")
        assert (sandbox.pause_mode, sandbox.saved_at) == ("volumes", None)
        await sandbox.resume()
        assert (await sandbox.run("cat $HOME/file")).stdout == "kept\n"
        assert (await client.get(ended["id"])).reason == "released"

        async def running_again():
            found = await client.get(claim="running")
            return found.state == "running" and found

        sandbox = await eventually(running_again)
        assert (sandbox.id, sandbox.token) == (running["id"], running["token"])
        assert (await sandbox.run("cat $HOME/file")).stdout == "running\n"
    await eventually(pool_is_full)
    assert stored_objects(stack) == objects

    repeated = claim("running")
    assert (repeated["id"], repeated["token"]) == (running["id"], running["token"])
    assert released_python("-c", OLD_CLIENT, env=stack.env) == "kept\nnew\n"
    async with AsyncClient(tenant["natsUrl"], owner="alice") as client:
        assert (await client.claim("base", timeout_seconds=120)).token
        assert await client.templates.exists("base")
    for key in api_keys:
        async with (
            aiohttp.ClientSession(headers={"X-API-Key": key}) as http,
            http.get(f"{stack.env['E2B_API_URL']}/sandboxes/{kept['id']}") as response,
        ):
            assert response.status == 200
