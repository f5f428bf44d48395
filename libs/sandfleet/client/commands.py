"""Running a command in a sandbox."""

import asyncio
import base64
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple, TypedDict

import aiohttp

from sandfleet.client.agent_link import AgentLink, Message
from sandfleet.client.options import check_known
from sandfleet.messages.errors import Code, SandfleetError

DEFAULT_TIMEOUT_SECONDS = 600
MAX_OUTPUT_BYTES = 64 << 20
INPUT_CHUNK_BYTES = 256 << 10
KILL_SECONDS = 5

Command = str | Sequence[str]


class ShellOptions(TypedDict, total=False):
    env: Annotated[dict[str, str] | None, "A variable to set."]
    cwd: Annotated[str | None, "The working directory. By default the user's home."]
    user: Annotated[str | None, "The sandbox's user to run as."]


class ProcessOptions(ShellOptions, total=False):
    timeout_seconds: Annotated[float | None, "When to kill it. By default 600 seconds; None for never."]


class RunOptions(ProcessOptions, total=False):
    stdin: Annotated[str | bytes | None, "The command's standard input. By default it has none."]
    on_stdout: Annotated[Callable[[bytes], object] | None, "Gets stdout as it comes, instead of the result."]
    on_stderr: Annotated[Callable[[bytes], object] | None, "Gets stderr as it comes, instead of the result."]


class Window(NamedTuple):
    cols: int
    rows: int


@dataclass(frozen=True)
class CommandResult:
    """A finished command's exit code and output."""

    exit_code: int
    """-1 if a signal ended it."""
    stdout: str
    stderr: str


class Process:
    """A command that runs in a sandbox."""

    def __init__(self, agent: AgentLink, events: AsyncGenerator[Message], pid: int, has_pty: bool) -> None:
        self.pid = pid
        self.exit_code: int | None = None
        self._agent = agent
        self._events = events
        self._input = "pty" if has_pty else "stdin"

    async def output(self) -> AsyncIterator[tuple[str, bytes]]:
        """Chunks of stdout, stderr or pty, until it has ended."""
        async for message in self._events:
            event = message.get("event", {})
            for stream, data in event.get("data", {}).items():
                yield stream, base64.b64decode(data)
            if "end" in event:
                self.exit_code = event["end"].get("exitCode", 0)
        if self.exit_code is None:
            raise SandfleetError(Code.UNAVAILABLE, "the agent did not say how the command ended")

    async def write(self, data: bytes) -> None:
        """Waits for as long as the command does not read."""
        for start in range(0, len(data), INPUT_CHUNK_BYTES):
            chunk = base64.b64encode(data[start : start + INPUT_CHUNK_BYTES]).decode()
            message = {"process": {"pid": self.pid}, "input": {self._input: chunk}}
            await self._agent.call("process.Process/SendInput", message, timeout=aiohttp.ClientTimeout())

    async def close_input(self) -> None:
        await self._tell("CloseStdin")

    async def resize(self, window: Window) -> None:
        await self._tell("Update", pty={"size": window._asdict()})

    async def kill(self) -> None:
        await self._tell("SendSignal", signal="SIGNAL_SIGKILL")

    async def _tell(self, method: str, **fields: object) -> None:
        await self._agent.call(f"process.Process/{method}", {"process": {"pid": self.pid}, **fields})


@contextlib.asynccontextmanager
async def started(
    agent: AgentLink, command: Command, options: ProcessOptions, *, has_input: bool, pty: Window | None = None
) -> AsyncIterator[Process]:
    """Leaving the block before the command has ended kills it."""
    words = ["/bin/bash", "-l", "-c", command] if isinstance(command, str) else list(command)
    if not words:
        raise SandfleetError(Code.INVALID, "command: must not be empty")
    config = {"cmd": words[0], "args": words[1:], "envs": options.get("env") or {}}
    request: Message = {"process": config | ({"cwd": cwd} if (cwd := options.get("cwd")) else {})}
    request |= {"stdin": has_input} | ({"pty": {"size": pty._asdict()}} if pty else {})
    timeout = options.get("timeout_seconds", DEFAULT_TIMEOUT_SECONDS)
    if timeout is not None and not 0 < timeout < 10**7:
        raise SandfleetError(Code.INVALID, "timeout_seconds: must be above 0 and under 115 days, or None")
    events = agent.stream("process.Process/Start", request, options.get("user"), timeout)
    async with contextlib.aclosing(events):
        first: Message = await anext(events, {})
        if not (pid := first.get("event", {}).get("start", {}).get("pid")):
            raise SandfleetError(Code.UNAVAILABLE, "the agent did not say that the command started")
        process = Process(agent, events, pid, pty is not None)
        try:
            yield process
        finally:
            if process.exit_code is None:
                with contextlib.suppress(SandfleetError, TimeoutError):
                    await asyncio.wait_for(process.kill(), KILL_SECONDS)


async def communicate(
    process: Process, source: AsyncIterator[bytes] | None, show: Callable[[str, bytes], object]
) -> int:
    """Feeds a process and shows its output concurrently, and returns its exit code."""

    async def feed(source: AsyncIterator[bytes]) -> None:
        try:
            async for data in source:
                await process.write(data)
            await process.close_input()
        except SandfleetError as error:
            if error.retryable:  # Any other means that it has ended or reads no more, which is its right.
                raise

    async def follow() -> None:
        async for stream, data in process.output():
            show(stream, data)

    following = asyncio.create_task(follow())
    tasks = [following, asyncio.create_task(feed(source))] if source else [following]
    try:
        for next_done in asyncio.as_completed(tasks):
            await next_done
            if following.done():
                following.result()
                break
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    assert process.exit_code is not None
    return process.exit_code


async def run(agent: AgentLink, command: Command, options: RunOptions) -> CommandResult:
    check_known(options, RunOptions)
    kept = {"stdout": bytearray(), "stderr": bytearray()}
    listeners = {"stdout": options.get("on_stdout"), "stderr": options.get("on_stderr")}
    stdin = options.get("stdin")

    def show(stream: str, data: bytes) -> None:
        if listener := listeners[stream]:
            listener(data)
        elif len(kept[stream]) + len(data) <= MAX_OUTPUT_BYTES:
            kept[stream] += data
        else:
            message = f"the command's {stream} is over {MAX_OUTPUT_BYTES >> 20} MiB; take it with on_{stream}"
            raise SandfleetError(Code.INVALID, message)

    async def source(data: str | bytes) -> AsyncIterator[bytes]:
        yield data.encode() if isinstance(data, str) else data

    async with started(agent, command, options, has_input=stdin is not None) as process:
        exit_code = await communicate(process, None if stdin is None else source(stdin), show)
    return CommandResult(exit_code, *(output.decode(errors="replace") for output in kept.values()))
