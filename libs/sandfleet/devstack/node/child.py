"""One running command of a pod, with all that it starts."""

import asyncio
import json
import os
import signal
import socket
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Self

from sandfleet.devstack.node.workspace import Launch

JAIL_SECONDS = 10
MAX_INFO_BYTES = 4096


class Child:
    def __init__(self, process: asyncio.subprocess.Process, command_group: int) -> None:
        self._process = process
        self._command_group = command_group
        self._kill_timers: list[asyncio.TimerHandle] = []

    @classmethod
    async def start(cls, launch: Launch, log: Path) -> Self:
        if not launch.jail:
            process = await _spawn(launch.command, launch, log)
            return cls(process, process.pid)
        # Bubblewrap dies of SIGTERM instead of passing it on, so learn the group that it runs the command in.
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                command = [*launch.jail, "--info-fd", str(theirs.fileno()), "--", *launch.command]
                process = await _spawn(command, launch, log, theirs.fileno())
            try:
                return cls(process, await _jailed_pid(ours))
            except BaseException:
                _signal_group(process.pid, signal.SIGKILL)
                raise

    def terminate(self, grace_seconds: float) -> None:
        """SIGTERM now and SIGKILL later. A further call can only bring the SIGKILL forward."""
        if self._process.returncode is None:
            if not self._kill_timers and not _signal_group(self._command_group, signal.SIGTERM):
                grace_seconds = 0  # The command has not started yet.
            self._kill_timers.append(asyncio.get_running_loop().call_later(grace_seconds, self._kill))

    async def wait(self) -> int:
        """The exit code as a container runtime reports it. Cancelling kills the command."""
        try:
            code = await self._process.wait()
        finally:
            for timer in self._kill_timers:
                timer.cancel()
            self._kill()  # Whatever it started ends with it, as in a container.
        return code if code >= 0 else 128 - code

    def _kill(self) -> None:
        _signal_group(self._command_group, signal.SIGKILL)
        _signal_group(self._process.pid, signal.SIGKILL)


async def _spawn(
    command: list[str], launch: Launch, log: Path, *keep_open: int
) -> asyncio.subprocess.Process:
    with log.open("ab") as output:
        return await asyncio.create_subprocess_exec(
            *command,
            env=dict(launch.env),
            cwd=launch.directory,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=keep_open,
            start_new_session=True,
        )


async def _jailed_pid(info: socket.socket) -> int:
    info.setblocking(False)
    text = b""
    async with asyncio.timeout(JAIL_SECONDS):
        while b"}" not in text:
            if not (more := await asyncio.get_running_loop().sock_recv(info, MAX_INFO_BYTES)):
                raise OSError("bubblewrap failed; the container's log says why")
            text += more
    return int(json.loads(text)["child-pid"])


def _signal_group(group: int, number: int) -> bool:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)
        return True
    return False
