"""Sandboxes with work in their files and in their memory, and what a pause has kept of that."""

import contextlib
import os
from pathlib import Path

import pytest

from sandfleet.client import SandfleetError
from sandfleet.resources.names import SANDBOXES
from sandfleet.resources.sandboxes.sandbox import Sandbox
from tests.support.agent_pools import claim
from tests.support.waiting import eventually

# /tmp is on no volume.
NOTE = "/tmp/note"


async def working(world, note="work", **options):
    sandbox = await claim(world, **options)
    await sandbox.run(f"printf {note} > {NOTE}; sleep 9999 > /dev/null 2>&1 &")
    return sandbox


async def kept_by(sandbox):
    """Its note, and the state of its process, which is S unless that is frozen. None for what is gone."""
    state = "sed -n 's/^[0-9]* (sleep) \\(.\\).*/\\1/p' /proc/[0-9]*/stat"
    note, _, process = (await sandbox.run(f"cat {NOTE}; echo; {state}")).stdout.partition("\n")
    return note or None, process.strip() or None


async def done(world, verb, sandbox, **fields):
    reply = await world.ask(verb, {"sandbox": sandbox.id, **fields})
    assert "error" not in reply, reply
    return reply["sandbox"]


async def refused(world, verb, sandbox, **fields):
    error = (await world.ask(verb, {"sandbox": sandbox.id, **fields}))["error"]
    return error["code"], error["message"]


async def error_of(call):
    with pytest.raises(SandfleetError) as raised:
        await call
    return raised.value.code, raised.value.message


def patch_spec(world, sandbox, **spec):
    return world.kube.patch(SANDBOXES, world.namespace, sandbox.name, {"spec": spec})


def once(world, sandbox, holds):
    """Waits until this holds of its Sandbox, and returns that."""

    async def reached():
        stored = Sandbox.read("hub", await world.sandbox(sandbox.name))
        assert holds(stored), stored
        return stored

    return eventually(reached)


async def signal_agent(world, name, number):
    """To the agent of a sandbox on the test's own stack, and to its worker."""
    mark = f"SANDFLEET_AGENT_POD_UID={(await world.pod_of(name))['metadata']['uid']}".encode()
    found = 0
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            words = (process / "cmdline").read_bytes().split(b"\0")
            is_agent = b"python" in words[0] and any(word.startswith(b"sandfleet.agent") for word in words)
            if is_agent and mark in (process / "environ").read_bytes().split(b"\0"):
                os.kill(int(process.name), number)
                found += 1
    assert found
