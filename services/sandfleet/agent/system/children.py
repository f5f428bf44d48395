"""Starts every child of the agent and reaps them all, with the orphans that come to PID 1.

asyncio's own subprocesses cannot be used beside this, since each would take the other's exit statuses.
"""

import asyncio
import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from sandfleet.agent.http.errors import paused
from sandfleet.agent.system.clock import RunClock
from sandfleet.agent.system.descriptors import Descriptor
from sandfleet.agent.system.users import User

STOP_SECONDS = 2


class Child:
    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        self._process = process
        self.pid = process.pid
        self.exited = asyncio.Event()

    async def wait(self) -> int:
        """The exit code, or minus the signal that ended it."""
        await self.exited.wait()
        return self._process.returncode

    def signal_group(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)

    def record_exit(self, status: int) -> None:
        self._process.returncode = os.waitstatus_to_exitcode(status)
        self.exited.set()


class Children:
    """The agent's running child processes."""

    def __init__(self) -> None:
        self._running: dict[int, Child] = {}
        self.clock = RunClock()
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)
        self._reap()  # A shell that became the agent may have left some.

    def start(self, command: Sequence[str], user: User | None = None, **options: Any) -> Child:
        """In a session of its own, so that a signal can reach all that it starts. Options are Popen's."""
        if user and self.clock.is_stopped:  # Its call came just before the pause.
            raise paused()
        if user and not user.is_agent:
            groups = os.getgrouplist(user.name, user.gid)
            options |= {"user": user.uid, "group": user.gid, "extra_groups": groups}
        command = [*user.launcher, *command] if user else command
        child = Child(subprocess.Popen(command, start_new_session=True, **options))
        self._running[child.pid] = child
        return child

    def start_piped(
        self, command: Sequence[str], user: User | None = None, **options: Any
    ) -> tuple[Child, Descriptor, Descriptor]:
        """With our ends of its stdin and stdout."""
        process_input, requests = Descriptor.pipe()
        answers, process_output = Descriptor.pipe()
        with process_input, process_output:
            try:
                child = self.start(command, user, stdin=process_input, stdout=process_output, **options)
            except BaseException:
                requests.close()
                answers.close()
                raise
        return child, requests, answers

    async def stop_all(self) -> None:
        children = list(self._running.values())
        for child in children:
            child.signal_group(signal.SIGTERM)
            child.signal_group(signal.SIGHUP)  # An interactive shell ignores SIGTERM.
        with suppress(TimeoutError):
            # Frozen ones cannot end by themselves.
            async with asyncio.timeout(0 if self.clock.is_stopped else STOP_SECONDS):
                for child in children:
                    await child.wait()
        for child in children:
            child.signal_group(signal.SIGKILL)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if child := self._running.pop(ended[0], None):
                    child.record_exit(ended[1])
