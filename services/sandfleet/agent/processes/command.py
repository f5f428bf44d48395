"""What is known of a command, while it runs and for a time after."""

import signal
import time
from dataclasses import dataclass, field

from sandfleet.agent.http.errors import Failure
from sandfleet.agent.http.json_fields import Json
from sandfleet.agent.processes.output import Output
from sandfleet.agent.processes.process import Process

MAX_WRITERS = 256


@dataclass(kw_only=True, eq=False, slots=True)
class Command:
    id: str
    pid: int
    tag: str
    line: str  # Its words, cut short.
    user: str
    has_terminal: bool
    output: Output
    process: Process | None  # Until its end.
    started_at: float = field(default_factory=time.time)
    ended_at: float | None = None
    ending: Json | None = None  # The event.
    written: dict[str, int] = field(default_factory=dict)  # The bytes of input taken from each writer.

    def record_end(self, code: int, *, is_timed_out: bool) -> Json:
        status = f"exit status {code}" if code >= 0 else f"signal: {str(signal.strsignal(-code)).lower()}"
        self.ending = {"exitCode": max(code, -1), "exited": code >= 0, "status": status}
        self.ending |= ({"error": status} if code else {}) | ({"timedOut": True} if is_timed_out else {})
        self.process, self.ended_at = None, time.time()
        self.output.finish()
        return self.ending

    def running(self) -> Process:
        if not self.process:
            raise Failure("not_found", f"process with pid {self.pid} not found: it has ended")
        return self.process

    async def send_input_once(self, kind: str, data: bytes, seconds: float, writer: str, offset: int) -> None:
        """`offset` counts what this writer sent before. What the command already has is left out."""
        if data and offset + len(data) <= self.written.get(writer, 0):
            return
        process = self.running()
        if writer not in self.written and len(self.written) >= MAX_WRITERS:
            message = f"process {self.pid} has had {MAX_WRITERS} writers, which is the limit"
            raise Failure("resource_exhausted", message)
        self.written.setdefault(writer, 0)

        def count(size: int) -> None:
            self.written[writer] += size

        async with process.input_turn(kind, seconds) as process_input:
            if offset > (taken := self.written[writer]):
                raise Failure("failed_precondition", f"the input from offset {taken} to {offset} is missing")
            await process_input.write(data[taken - offset :], count)

    def summary(self) -> Json:
        ending = self.ending or {}
        return {
            "id": self.id,
            "pid": self.pid,
            "command": self.line,
            "user": self.user,
            "hasTerminal": self.has_terminal,
            "startedAt": self.started_at,
            "endedAt": self.ended_at,
            "exitCode": ending.get("exitCode"),
            "timedOut": "timedOut" in ending,
            "outputBytes": self.output.end,
        }
