"""Finds the processes that the process node runs for a sandbox."""

import contextlib
import os
import sys
from pathlib import Path

from sandfleet.devstack.node.sandbox import namespaces
from sandfleet.devstack.processes import Process

FIREWALL, HOLDER = "sandfleet.firewall", str(namespaces.HOLDER)


async def pod_process(world, sandbox, argument):
    """The Python that has this argument; None if it does not run."""
    return find_pod_process((await world.pod_of(sandbox.name))["metadata"]["uid"], argument)


def find_pod_process(uid, argument):
    for directory in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            command = os.fsdecode((directory / "cmdline").read_bytes())
            program, *arguments = command.split("\0")
            is_named = program == sys.executable and argument in arguments
            if is_named and (uid in command or uid.encode() in (directory / "environ").read_bytes()):
                return Process.find(int(directory.name))
    return None
