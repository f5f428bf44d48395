"""Starting, finding and listing the commands of a sandbox."""

import asyncio
import contextlib
import hashlib
import secrets
import shlex
from collections.abc import AsyncIterator, Callable, Sequence
from datetime import datetime
from typing import Annotated, TypedDict

from sandfleet.client.agent_link import AgentLink, Message
from sandfleet.client.monitoring import parse_list
from sandfleet.client.options import check_known
from sandfleet.client.process import AsyncProcess, CommandResult, Listener, Window, read_start, too_old
from sandfleet.client.retries import Retries
from sandfleet.messages.base import Model
from sandfleet.messages.errors import Code, SandfleetError

DEFAULT_TIMEOUT_SECONDS = 600
FIRST_CONTACT_SECONDS = 5
KILL_SECONDS = 5
KEPT_EPOCHS = 10_000
DEFAULT_TERM = "xterm-256color"

Command = str | Sequence[str]


class ShellOptions(TypedDict, total=False):
    env: Annotated[dict[str, str] | None, "A variable to set."]
    cwd: Annotated[str | None, "The working directory. By default the user's home."]
    user: Annotated[str | None, "The sandbox's user to run as."]


class NamedOptions(ShellOptions, total=False):
    id: Annotated[str | None, "The command's id. A repeat joins the first run, and never starts another."]


class RunOptions(NamedOptions, total=False):
    timeout_seconds: Annotated[float | None, "When to kill it. By default 600 seconds; None for never."]
    stdin: Annotated[str | bytes | None, "The command's standard input. By default it has none."]
    on_stdout: Annotated[Callable[[bytes], object] | None, "Gets stdout as it comes, instead of the result."]
    on_stderr: Annotated[Callable[[bytes], object] | None, "Gets stderr as it comes, instead of the result."]


class StartOptions(NamedOptions, total=False):
    timeout_seconds: Annotated[float | None, "When to kill it. By default never."]
    open_input: Annotated[bool | None, "Give it a standard input to write to. By default it has none."]
    terminal: Annotated[tuple[int, int] | None, "Run it on a terminal of so many columns and rows."]


class CommandInfo(Model):
    """A command that runs in a sandbox, or that has ended and is still kept."""

    pid: int
    command: str
    """Cut to 300 characters."""
    id: str | None = None
    user: str | None = None
    has_terminal: bool = False
    started_at: datetime | None = None
    ended_at: datetime | None = None
    exit_code: int | None = None
    """None while it runs, and -1 if a signal ended it."""
    timed_out: bool = False
    output_bytes: int = 0


class Commands:
    """The commands of one sandbox.

    A start carries an id, and the agent's latest epoch that we know of. From these the agent can tell whether
    a start that is sent again has run, or that it cannot know. `epochs` holds them, by sandbox.
    """

    def __init__(self, agent: AgentLink, sandbox_id: str, epochs: dict[str, str]) -> None:
        self._agent = agent
        self._sandbox_id = sandbox_id
        self._epochs = epochs

    async def run(self, command: Command, options: RunOptions) -> CommandResult:
        check_known(options, RunOptions)
        stdin = options.get("stdin")
        data = stdin.encode() if isinstance(stdin, str) else stdin
        seconds = options.get("timeout_seconds", DEFAULT_TIMEOUT_SECONDS)
        request = _request(command, options, has_input=data is not None)
        if data and options.get("id"):
            request["inputDigest"] = hashlib.sha256(data).hexdigest()

        async def source(data: bytes) -> AsyncIterator[bytes]:
            yield data

        async with self._killed_on_exit(request, options, seconds) as process:
            listeners = options.get("on_stdout"), options.get("on_stderr")
            return await communicate(process, None if data is None else source(data), *listeners)

    def foreground(
        self, command: Command, options: StartOptions
    ) -> contextlib.AbstractAsyncContextManager[AsyncProcess]:
        """Leaving the block before the command has ended kills it."""
        return self._killed_on_exit(_start_request(command, options), options, options.get("timeout_seconds"))

    async def start(self, command: Command, options: StartOptions) -> AsyncProcess:
        check_known(options, StartOptions)
        request = _start_request(command, options) | {"until": "start"}
        return await self._start(request, options, options.get("timeout_seconds"))

    async def connect(self, command: str | int) -> AsyncProcess:
        request = {"process": {"pid" if isinstance(command, int) else "id": command}, "until": "start"}
        return await self._opening_retries().call(lambda: self._open("Connect", request))

    async def list(self) -> list[CommandInfo]:
        try:
            return parse_list(CommandInfo, await self._agent.fetch("GET", "commands"))
        except SandfleetError as error:
            if error.code != Code.NOT_FOUND:
                raise
        running = (await self._agent.call("process.Process/List", {})).get("processes", [])  # Release 0.1.0.
        return [
            CommandInfo(pid=each["pid"], command=shlex.join([each["config"]["cmd"], *each["config"]["args"]]))
            for each in running
        ]

    @contextlib.asynccontextmanager
    async def _killed_on_exit(
        self, request: Message, options: NamedOptions, seconds: float | None
    ) -> AsyncIterator[AsyncProcess]:
        # A repeat brings the same input from its beginning, unless it is typed.
        process = await self._start(request, options, seconds, writer=None if "pty" in request else "first")
        is_stopped = False
        try:
            yield process
        except SandfleetError as error:
            is_stopped = error.code == Code.WRONG_STATE  # If it is paused, a kill would wake the sandbox.
            raise
        finally:
            if process.exit_code is None and not is_stopped:
                await _try_to_kill(process)
            await process._detach()

    async def _start(
        self, request: Message, options: NamedOptions, seconds: float | None, writer: str | None = None
    ) -> AsyncProcess:
        if seconds is not None and not 0 < seconds < 10**7:
            raise SandfleetError(Code.INVALID, "timeout_seconds: must be above 0 and under 115 days, or None")
        if (chosen := options.get("id")) == "":
            raise SandfleetError(Code.INVALID, "id: must not be empty")
        remembered = None if chosen else self._epochs.get(self._sandbox_id)
        epoch = remembered or await self._opening_retries().call(self._ask_epoch)
        if chosen and not epoch:
            raise too_old("knows no ids of commands")
        request |= {"id": chosen or f"r-{secrets.token_hex(8)}", "generatedId": not chosen, "offset": 0}
        retries = Retries()
        try:
            while True:
                try:
                    message = request | {"epoch": epoch}
                    return await self._open("Start", message, options.get("user"), seconds, writer)
                except SandfleetError as error:
                    if remembered and error.code == Code.DATA_LOSS:  # Stale, but this was the first sending.
                        epoch = await retries.call(self._ask_epoch)
                    elif not epoch:
                        raise
                    else:
                        await retries.pause_after(error)
                        if not await retries.call(self._ask_epoch):  # A new image has brought an old agent.
                            raise
                    remembered = None
        except asyncio.CancelledError:
            await _try_to_kill(AsyncProcess(self._agent, {"pid": 0, "id": request["id"]}, None))
            raise

    async def _open(
        self,
        method: str,
        request: Message,
        user: str | None = None,
        seconds: float | None = None,
        writer: str | None = None,
    ) -> AsyncProcess:
        events = self._agent.stream(f"process.Process/{method}", request, user, seconds)
        start = await read_start(events)
        self._remember(start.get("epoch"))
        if "id" in start and request.get("until") == "start":
            with contextlib.suppress(SandfleetError):
                await anext(events, None)  # To its end, so that the connection can be used again.
            await events.aclose()
            return AsyncProcess(self._agent, start, None)
        return AsyncProcess(self._agent, start, events, has_terminal="pty" in request, writer=writer)

    async def _ask_epoch(self) -> str | None:
        """None for an agent of release 0.1.0, which would run a command again."""
        try:
            return str((await self._agent.fetch("GET", "commands/epoch"))["epoch"])
        except SandfleetError as error:
            if error.code != Code.NOT_FOUND:
                raise
            return None

    def _opening_retries(self) -> Retries:
        """A sandbox that was never reached more likely has a wrong address than an outage."""
        return Retries() if self._sandbox_id in self._epochs else Retries(FIRST_CONTACT_SECONDS)

    def _remember(self, epoch: str | None) -> None:
        self._epochs.pop(self._sandbox_id, None)
        if epoch:
            self._epochs[self._sandbox_id] = epoch
        if len(self._epochs) > KEPT_EPOCHS:
            del self._epochs[next(iter(self._epochs))]


async def communicate(
    process: AsyncProcess, source: AsyncIterator[bytes] | None, on_stdout: Listener, on_stderr: Listener
) -> CommandResult:
    """Feeds a process while it waits for its end."""

    async def feed(source: AsyncIterator[bytes]) -> None:
        try:
            async for data in source:
                await process.write(data)
            await process.close_input()
        except SandfleetError as error:
            if error.retryable:  # Any other means that it has ended or reads no more, which is its right.
                raise

    if not source:
        return await process.wait(on_stdout=on_stdout, on_stderr=on_stderr)
    waiting = asyncio.create_task(process.wait(on_stdout=on_stdout, on_stderr=on_stderr))
    feeding = asyncio.create_task(feed(source))
    try:
        await asyncio.wait([waiting, feeding], return_when=asyncio.FIRST_COMPLETED)
        if not waiting.done():
            feeding.result()
        return await waiting
    finally:
        waiting.cancel()
        feeding.cancel()
        await asyncio.gather(waiting, feeding, return_exceptions=True)


async def _try_to_kill(process: AsyncProcess) -> None:
    with contextlib.suppress(SandfleetError, TimeoutError):
        await asyncio.wait_for(process.kill(), KILL_SECONDS)


def _request(command: Command, options: ShellOptions, *, has_input: bool) -> Message:
    words = ["/bin/bash", "-l", "-c", command] if isinstance(command, str) else list(command)
    if not words:
        raise SandfleetError(Code.INVALID, "command: must not be empty")
    config = {"cmd": words[0], "args": words[1:], "envs": options.get("env") or {}}
    config |= {"cwd": cwd} if (cwd := options.get("cwd")) else {}
    return {"process": config, "stdin": has_input, "descendants": True}


def _start_request(command: Command, options: StartOptions) -> Message:
    if (size := options.get("terminal")) is None:
        return _request(command, options, has_input=bool(options.get("open_input")))
    if not isinstance(size, Sequence) or len(size) != len(Window._fields):
        raise SandfleetError(Code.INVALID, "terminal: must be a pair of columns and rows")
    request = _request(command, options, has_input=True)
    request["process"]["envs"] = {"TERM": DEFAULT_TERM, **request["process"]["envs"]}
    return request | {"pty": {"size": Window(*size)._asdict()}}
