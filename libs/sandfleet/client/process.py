"""A handle on a command in a sandbox, which outlives the connections to it."""

import asyncio
import base64
import contextlib
import secrets
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import aiohttp

from sandfleet.client.agent_link import AgentLink, Message
from sandfleet.client.retries import RECONNECT_SECONDS, Retries
from sandfleet.messages.errors import Code, SandfleetError

MAX_OUTPUT_BYTES = 64 << 20
INPUT_CHUNK_BYTES = 256 << 10

Events = AsyncGenerator[Message]
Listener = Callable[[bytes], object] | None


class Window(NamedTuple):
    """A terminal's size."""

    cols: int
    rows: int


class Output(NamedTuple):
    """A piece of a command's output. A terminal's counts as stdout."""

    stream: str
    """`stdout` or `stderr`. Or `gap`, with a line that says how many bytes are missing here."""
    data: bytes


@dataclass(frozen=True)
class CommandResult:
    """A finished command's exit code and output."""

    exit_code: int
    """-1 if a signal ended it."""
    stdout: str
    stderr: str


class OutputLost(SandfleetError):
    """A command has ended, but wrote more than the agent keeps while nobody read it: `data_loss`."""

    result: CommandResult
    """Its exit code, and the rest of its output."""


@dataclass
class _Writer:
    """The agent counts each writer's input, and so knows what is sent again."""

    name: str = field(default_factory=lambda: secrets.token_hex(8))
    offset: int = 0


async def read_start(events: Events) -> Message:
    """The event with which a command's stream begins."""
    first: Message = await anext(events, {})
    if not (start := first.get("event", {}).get("start", {})).get("pid"):
        await events.aclose()
        raise SandfleetError(Code.UNAVAILABLE, "the agent did not say that the command started")
    return dict(start)


class AsyncProcess:
    """A command in a sandbox, with its `id` and `pid`. Dropping the handle leaves the command running.

    `exit_code` is None until the handle has read to the end, and `lost_bytes` counts the gaps that it met.
    A call whose connection breaks goes on by itself, and raises `unavailable` after 120 seconds in vain.
    """

    def __init__(
        self,
        agent: AgentLink,
        start: Message,
        events: Events | None,
        *,
        has_terminal: bool = False,
        writer: str | None = None,
    ) -> None:
        self.pid: int = start["pid"]
        self.id: str | None = start.get("id")  # An agent of release 0.1.0 has none, and keeps no output.
        self.has_terminal: bool = start.get("hasTerminal", has_terminal)
        self.exit_code: int | None = None
        self.lost_bytes = 0
        self._agent = agent
        self._opened = (start, events) if events else None
        self._selector = {"id": self.id} if self.id else {"pid": self.pid}
        self._offset = 0
        self._is_timed_out = False
        self._kept = {"stdout": bytearray(), "stderr": bytearray()}
        self._writer = _Writer(writer) if writer else _Writer()
        self._write_turn = asyncio.Lock()

    async def output(self, *, follow: bool = True) -> AsyncGenerator[Output]:
        """Yields the output that this handle has not read yet: to the end, or without `follow` up to now.

        Raises `data_loss` if the agent has restarted, or no longer keeps the command.
        """
        if not self.id and not follow:
            raise too_old("keeps no output")
        retries, is_reconnect = self._retries(), False
        while self.exit_code is None:
            events = None
            try:
                start, events = await self._attach(follow, is_reconnect)
                retries, is_reconnect = self._retries(), True
                if (missing := start.get("offset", self._offset) - self._offset) > 0:
                    self._offset += missing
                    self.lost_bytes += missing
                    yield Output("gap", f"[sandfleet: {missing} bytes of output are no longer kept]".encode())
                offset = self._offset
                async for message in events:
                    event = message.get("event", {})
                    for stream, text in event.get("data", {}).items():
                        data = base64.b64decode(text)
                        offset += len(data)
                        self._offset = max(self._offset, offset)
                        yield Output("stderr" if stream == "stderr" else "stdout", data)
                    if "end" in event:
                        self.exit_code = event["end"].get("exitCode", 0)
                        self._is_timed_out = "timedOut" in event["end"]
                break
            except SandfleetError as error:
                if error.code == Code.NOT_FOUND:
                    why = "the agent has restarted, or the command ended too long ago"
                    raise SandfleetError(Code.DATA_LOSS, f"command {self.id} is gone: {why}") from None
                if self.exit_code is None:
                    await retries.pause_after(error)
            finally:
                if events and self.id:  # An attached reader that does not read would hold the command up.
                    await events.aclose()
        if follow and self.exit_code is None:
            raise SandfleetError(Code.UNAVAILABLE, "the agent did not say how the command ended")

    async def wait(self, *, on_stdout: Listener = None, on_stderr: Listener = None) -> CommandResult:
        """Returns the exit code, with the output that `output` has not yielded. Cancelling kills nothing.

        `on_stdout` and `on_stderr` get those bytes as they come, instead of the result. Raises `timeout` if
        the command was killed for its time limit, `OutputLost` after a gap, and `invalid` over 64 MiB.
        """
        listeners, has_gap = {"stdout": on_stdout, "stderr": on_stderr}, False
        async with contextlib.aclosing(self.output()) as pieces:
            async for stream, data in pieces:
                if stream == "gap":
                    has_gap = True
                elif listener := listeners[stream]:
                    listener(data)
                else:
                    self._keep(stream, data)
        assert self.exit_code is not None
        if self._is_timed_out:
            raise SandfleetError(Code.TIMEOUT, f"command {self.id} ran out of time, and was killed")
        result = CommandResult(
            self.exit_code, *(each.decode(errors="replace") for each in self._kept.values())
        )
        if has_gap:
            ended = f"command {self.id} ended with exit code {self.exit_code}"
            lost = OutputLost(Code.DATA_LOSS, f"{ended}, but {self.lost_bytes} bytes of its output are lost")
            lost.result = result
            raise lost
        return result

    async def write(self, data: str | bytes) -> None:
        """Sends `data` to its input or terminal, and waits while it does not read.

        Raises `invalid` if it has no open input, and `not_found` if it has ended.
        """
        whole, kind = (
            data.encode() if isinstance(data, str) else data,
            "pty" if self.has_terminal else "stdin",
        )
        async with self._write_turn:
            # After a failure the agent's count is unknown, so a later call must be a new writer.
            writer, self._writer = self._writer, _Writer()
            for start in range(0, len(whole), INPUT_CHUNK_BYTES):
                chunk = whole[start : start + INPUT_CHUNK_BYTES]
                fields = {"input": {kind: base64.b64encode(chunk).decode()}}
                place = {"writer": writer.name, "offset": writer.offset}
                await self._tell("SendInput", fields | place, timeout=aiohttp.ClientTimeout())
                writer.offset += len(chunk)
            self._writer = writer

    async def close_input(self) -> None:
        """Ends its input, unless it has ended itself. For a terminal, write Ctrl-D instead."""
        async with self._write_turn:
            await self._tell_if_running("CloseStdin", {})

    async def resize(self, cols: int, rows: int) -> None:
        """Gives its terminal `cols` columns and `rows` rows. Raises `invalid` if it has none."""
        await self._tell_if_running("Update", {"pty": {"size": {"cols": cols, "rows": rows}}})

    async def send_signal(self, name: str) -> bool:
        """Sends the signal of this `name`, such as SIGTERM, to it and all that it started.

        Returns whether it was running. A broken connection raises `unavailable`, since a program may treat
        a second signal differently.
        """
        fields = {"signal": f"SIGNAL_{name}", "descendants": True}
        return await self._tell_if_running("SendSignal", fields, Retries(0))

    async def kill(self) -> bool:
        """Kills it and all that it started. Returns whether it was running."""
        return await self._tell_if_running("SendSignal", {"signal": "SIGNAL_SIGKILL", "descendants": True})

    async def _attach(self, follow: bool, is_reconnect: bool) -> tuple[Message, Events]:
        """A pause may be what broke the stream, and a reconnect must not undo that."""
        if opened := self._opened:
            self._opened = None if self.id else opened
            return opened
        request = {"process": self._selector, "offset": self._offset, "until": "end" if follow else "now"}
        events = self._agent.stream("process.Process/Connect", request, None, None, wakes=not is_reconnect)
        return await read_start(events), events

    async def _detach(self) -> None:
        if opened := self._opened:
            await opened[1].aclose()

    def _keep(self, stream: str, data: bytes) -> None:
        self._kept[stream] += data
        if len(self._kept[stream]) > MAX_OUTPUT_BYTES:
            message = f"the command's {stream} is over {MAX_OUTPUT_BYTES >> 20} MiB; take it with on_{stream}"
            raise SandfleetError(Code.INVALID, message)

    def _retries(self) -> Retries:
        return Retries(RECONNECT_SECONDS if self.id else 0)

    async def _tell(
        self, method: str, fields: Message, retries: Retries | None = None, **options: Any
    ) -> None:
        procedure, message = f"process.Process/{method}", {"process": self._selector, **fields}
        await (retries or self._retries()).call(lambda: self._agent.call(procedure, message, **options))

    async def _tell_if_running(self, method: str, fields: Message, retries: Retries | None = None) -> bool:
        try:
            await self._tell(method, fields, retries)
        except SandfleetError as error:
            if error.code != Code.NOT_FOUND:
                raise
            return False
        return True


def too_old(lack: str) -> SandfleetError:
    return SandfleetError(Code.WRONG_STATE, f"the sandbox runs the agent of release 0.1.0, which {lack}")
