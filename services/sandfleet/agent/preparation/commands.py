"""Runs the start command in the background, and tries the ready command until it passes."""

import asyncio
import os
import sys
from contextlib import suppress
from pathlib import Path
from signal import SIGKILL

from sandfleet.agent.http.errors import Failure
from sandfleet.agent.http.json_fields import Fields
from sandfleet.agent.processes.launch import launch
from sandfleet.agent.system.children import Children
from sandfleet.agent.system.descriptors import Descriptor
from sandfleet.agent.system.users import User
from sandfleet.envd.preparation import FIRST_READY_PAUSE_SECONDS, LONGEST_READY_PAUSE_SECONDS, START_SECONDS

BASH = Path("/bin/bash")
TAIL_BYTES = 300
PAUSE_GROWTH = 1.3
# What a command left in the background may hold its output open for ever.
LATE_OUTPUT_SECONDS = 0.2


class Run:
    """One run of a command, as the default user. Nothing of a claim's reaches it."""

    def __init__(
        self, line: str, user: User, children: Children, tasks: asyncio.TaskGroup, *, is_logged: bool = False
    ) -> None:
        shell, *words = (str(BASH), "-l", "-c") if BASH.exists() else ("/bin/sh", "-c")
        message = Fields({"process": {"cmd": shell, "args": [*words, line]}, "stdin": False})
        launched = launch(children, message, user, {})
        self.child = launched.child
        self._tail = b""
        self._is_logged = is_logged
        self._readers = [tasks.create_task(self._read(each)) for each in launched.outputs.values()]

    async def failure(self) -> str | None:
        """Waits for its end. None if that is an exit with 0."""
        if not (code := await self.child.wait()):
            return None
        await asyncio.wait(self._readers, timeout=LATE_OUTPUT_SECONDS)
        ending = f"was ended by signal {-code}" if code < 0 else f"exited with code {code}"
        return ending + self.last_output()

    def last_output(self) -> str:
        lines = " | ".join(filter(None, map(str.strip, self._tail.decode(errors="replace").splitlines())))
        return f"; its last output: {lines}" if lines else ""

    async def _read(self, output: Descriptor) -> None:
        with output:
            while chunk := await output.read():
                self._tail = (self._tail + chunk)[-TAIL_BYTES:]
                if self._is_logged:
                    with suppress(OSError):  # In a thread, since the container's log may be slow.
                        await asyncio.to_thread(os.write, sys.stdout.fileno(), chunk)


class Commands:
    def __init__(self, user: User, children: Children, tasks: asyncio.TaskGroup) -> None:
        self._user = user
        self._children = children
        self._tasks = tasks
        self._started: Run | None = None
        self._ready_problem = ""

    def start(self, line: str) -> None:
        self._started = Run(line, self._user, self._children, self._tasks, is_logged=True)

    async def wait_until_ready(self, line: str, seconds: float) -> None:
        """Raises `Failure` as soon as the start command fails. One that exits with 0 has not failed."""
        trying = asyncio.create_task(self._try_until_ready(line, seconds))
        try:
            if started := self._started:
                ending = asyncio.create_task(started.child.wait())
                await asyncio.wait([trying, ending], return_when=asyncio.FIRST_COMPLETED)
                ending.cancel()
                if started.child.exited.is_set() and (failure := await started.failure()):
                    raise Failure("failed_precondition", f"the start command {failure}")
            await trying
        finally:
            trying.cancel()

    async def _try_until_ready(self, line: str, seconds: float) -> None:
        clock, pause = self._children.clock, FIRST_READY_PAUSE_SECONDS
        if not line:
            with suppress(TimeoutError):
                async with clock.timeout(START_SECONDS):
                    await (self._started.child.wait() if self._started else asyncio.sleep(0))
            return
        try:
            async with clock.timeout(seconds):
                while clock.is_stopped or not await self._passes(line):
                    await asyncio.sleep(pause)
                    pause = min(pause * PAUSE_GROWTH, LONGEST_READY_PAUSE_SECONDS)
        except TimeoutError:
            message = f"the ready command did not pass within {seconds:g} s: it {self._ready_problem}"
            raise Failure("failed_precondition", message) from None

    async def _passes(self, line: str) -> bool:
        run = Run(line, self._user, self._children, self._tasks)
        try:
            failure = await run.failure()
        except asyncio.CancelledError:
            run.child.signal_group(SIGKILL)
            self._ready_problem = self._ready_problem or f"never ended{run.last_output()}"
            raise
        self._ready_problem = failure or ""
        return failure is None
