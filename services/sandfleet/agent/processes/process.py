"""A running command's process: its input, its signals, and the copying of its output."""

import asyncio
import os
import signal
import termios
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from sandfleet.agent.http.errors import Failure
from sandfleet.agent.http.json_fields import Json
from sandfleet.agent.processes.launch import Launched
from sandfleet.agent.processes.output import Output
from sandfleet.agent.system.clock import RunClock
from sandfleet.agent.system.descriptors import Descriptor

# What a command left in the background may hold its output open for ever.
LATE_OUTPUT_SECONDS = 0.5
MAX_PIPE_BYTES = 2**20
NO_MEMORY_SECONDS = 1


class Process:
    def __init__(self, launched: Launched, config: Json, clock: RunClock) -> None:
        self._clock = clock
        self._child = launched.child
        self._input = launched.input
        self._outputs = launched.outputs
        self._input_turn = asyncio.Lock()
        self._is_overdue = False
        self.is_timed_out = False
        self.pid = launched.child.pid
        self.config = config

    @property
    def has_exited(self) -> bool:
        return self._child.exited.is_set()

    async def run(self, output: Output, seconds: float | None, *, descendants: bool) -> int:
        """Until it has ended and `output` has all that it wrote. Returns the code, as `Child.wait` does."""
        loop = asyncio.get_running_loop()
        async with asyncio.TaskGroup() as tasks:
            for name, source in self._outputs.items():
                tasks.create_task(self._copy(name, source, output))
            try:
                async with self._clock.timeout(seconds):
                    code = await self._child.wait()
            except TimeoutError:
                self.send_signal(signal.SIGKILL, descendants=descendants)
                code = await self._child.wait()
                self.is_timed_out = code == -signal.SIGKILL
            if self._input:
                self._input.close()
            cut_off = loop.call_later(LATE_OUTPUT_SECONDS, self._stop_waiting_for_output)
        cut_off.cancel()
        return code

    def send_signal(self, number: int, *, descendants: bool) -> None:
        """envd signals the process alone, and so a server that `npm run dev` started outlives its timeout."""
        if not descendants:
            if not self.has_exited:
                with suppress(PermissionError):  # It has become another user.
                    os.kill(self.pid, number)
        elif not (self.has_exited and _group_in_session(self.pid, self.pid)):  # Unless its pid is reused.
            # A shell with job control, and programs such as `timeout`, make groups of their own.
            pids = (int(name) for name in os.listdir("/proc") if name.isdecimal())  # noqa: PTH208
            for group in {self.pid, *filter(None, (_group_in_session(pid, self.pid) for pid in pids))}:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(group, number)

    @asynccontextmanager
    async def input_turn(self, kind: str, seconds: float) -> AsyncIterator[Descriptor]:
        """Its input, for one writer at a time. `kind` is stdin or pty."""
        process_input = self._input_of(kind)
        try:
            async with self._clock.timeout(seconds), self._input_turn:
                yield process_input
        except TimeoutError:
            message = f"process {self.pid} did not take its input within {seconds:g} s"
            raise Failure("deadline_exceeded", message) from None
        except OSError:
            raise Failure("failed_precondition", f"the input of process {self.pid} is closed") from None

    async def close_stdin(self) -> None:
        if self._input:
            async with self._input_turn:
                self._input_of("stdin").close()

    def resize(self, size: tuple[int, int]) -> None:
        if not (terminal := self._input_of("pty")).closed:
            termios.tcsetwinsize(terminal, size)

    def _input_of(self, kind: str) -> Descriptor:
        if (kind == "pty") != ("pty" in self._outputs):
            has = "no terminal" if kind == "pty" else "a terminal instead of stdin"
            raise Failure("failed_precondition", f"process {self.pid} has {has}")
        if not self._input:
            raise Failure("failed_precondition", f"process {self.pid} was started without stdin")
        return self._input

    async def _copy(self, name: str, source: Descriptor, output: Output) -> None:
        allowance = MAX_PIPE_BYTES  # All that the command itself can have left unread.
        while allowance > 0:
            await output.wait_for_readers()
            if not self._is_overdue:
                await source.wait_readable()
            chunk = source.read_now()
            if chunk == b"" or (chunk is None and self._is_overdue):
                break
            if chunk and self._is_overdue:
                allowance -= len(chunk)
            while chunk:
                before = output.end
                try:
                    output.append(name, chunk)
                    break
                except OSError:  # The sandbox is out of memory, which must not end the agent.
                    chunk = chunk[output.end - before :]
                    await asyncio.sleep(NO_MEMORY_SECONDS)
        source.discard_to_end()

    def _stop_waiting_for_output(self) -> None:
        self._is_overdue = True
        for source in self._outputs.values():
            source.wake()


def _group_in_session(pid: int, session: int) -> int | None:
    with suppress(ProcessLookupError, PermissionError):
        if os.getsid(pid) == session:
            return os.getpgid(pid)
    return None
