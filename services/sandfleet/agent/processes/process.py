"""A running command: its input, and its output on the way to whoever is attached."""

import asyncio
import base64
import signal
import termios
from collections.abc import Iterator
from contextlib import contextmanager

from sandfleet.agent.http.errors import Failure
from sandfleet.agent.http.json_fields import Json
from sandfleet.agent.processes.launch import Launched
from sandfleet.agent.system.descriptors import Descriptor

QUEUED_EVENTS = 2
# What a command left in the background may hold its output open for ever.
LATE_OUTPUT_SECONDS = 0.5
MAX_PIPE_BYTES = 2**20


class Process:
    def __init__(self, launched: Launched, config: Json, tag: str) -> None:
        self._child = launched.child
        self._input = launched.input
        self._outputs = launched.outputs
        self._input_turn = asyncio.Lock()
        self._readers: list[asyncio.Queue[Json]] = []
        self._is_overdue = False
        self.pid = launched.child.pid
        self.config = config
        self.tag = tag

    @contextmanager
    def attach(self) -> Iterator[asyncio.Queue[Json]]:
        """The events from now on. The slowest reader sets the pace; with none, output is dropped."""
        events: asyncio.Queue[Json] = asyncio.Queue(QUEUED_EVENTS)
        self._readers.append(events)
        try:
            yield events
        finally:
            self._readers.remove(events)
            while not events.empty():  # Frees whoever waits to put one.
                events.get_nowait()

    async def run(self, seconds: float | None) -> Json:
        """Until it has ended and its output is passed on. Returns the last event."""
        loop = asyncio.get_running_loop()
        async with asyncio.TaskGroup() as tasks:
            for name, output in self._outputs.items():
                tasks.create_task(self._copy(name, output))
            try:
                async with asyncio.timeout(seconds):
                    code = await self._child.wait()
            except TimeoutError:
                self.send_signal(signal.SIGKILL)
                code = await self._child.wait()
            if self._input:
                self._input.close()
            cut_off = loop.call_later(LATE_OUTPUT_SECONDS, self._stop_waiting_for_output)
        cut_off.cancel()
        return {"end": _ending(code)}

    async def publish(self, event: Json) -> None:
        for events in list(self._readers):
            if events in self._readers:
                await events.put(event)

    def send_signal(self, number: int) -> None:
        self._child.signal_group(number)

    async def send_input(self, kind: str, data: bytes, seconds: float) -> None:
        """`kind` is stdin or pty."""
        process_input = self._input_of(kind)
        try:
            async with asyncio.timeout(seconds), self._input_turn:
                await process_input.write(data)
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

    async def _copy(self, name: str, output: Descriptor) -> None:
        allowance = MAX_PIPE_BYTES  # All that the command itself can have left unread.
        while allowance > 0:
            if not self._is_overdue:
                await output.wait_readable()
            chunk = output.read_now()
            if chunk == b"" or (chunk is None and self._is_overdue):
                break
            if chunk and self._is_overdue:
                allowance -= len(chunk)
            if chunk and self._readers:
                await self.publish({"data": {name: base64.b64encode(chunk).decode()}})
        output.discard_to_end()

    def _stop_waiting_for_output(self) -> None:
        self._is_overdue = True
        for output in self._outputs.values():
            output.wake()


def _ending(code: int) -> Json:
    status = f"exit status {code}" if code >= 0 else f"signal: {str(signal.strsignal(-code)).lower()}"
    ending = {"exitCode": max(code, -1), "exited": code >= 0, "status": status}
    return ending | {"error": status} if code else ending
