"""A sandbox that the asyncio client has claimed."""

from collections.abc import Coroutine, Generator
from contextlib import AbstractAsyncContextManager
from datetime import datetime
from typing import TYPE_CHECKING, Any, Self, Unpack

from pydantic import PrivateAttr

from sandfleet.client.agent_link import AgentLink
from sandfleet.client.claiming import ClaimedSandbox
from sandfleet.client.code import AsyncContexts, CodeOptions, Execution, run_code
from sandfleet.client.commands import Command, CommandInfo, Commands, RunOptions, StartOptions
from sandfleet.client.files import AsyncFiles
from sandfleet.client.forwarding import ForwardOptions, PortForward, forwarding
from sandfleet.client.monitoring import (
    LogEntry,
    LogOptions,
    Usage,
    log_query,
    read_logs,
    read_usage,
    usage_query,
)
from sandfleet.client.options import (
    ExtendOptions,
    ForkOptions,
    Network,
    PauseOptions,
    ResumeOptions,
    SnapshotOptions,
    WaitOptions,
    documents_options,
)
from sandfleet.client.process import AsyncProcess, CommandResult
from sandfleet.client.snapshots import Fork, Progress
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.network_verbs import DenialsReply
from sandfleet.messages.snapshots import (
    SnapshotInfo,
)

if TYPE_CHECKING:
    from sandfleet.client.aio import AsyncClient


@documents_options
class AsyncSandbox(ClaimedSandbox):
    """A claimed sandbox. `async with` releases it on exit, and each change updates its fields."""

    _client: "AsyncClient" = PrivateAttr()

    @property
    def agent(self) -> AgentLink:
        """The low-level connection to the sandbox's agent, which `run` and `files` use."""
        return AgentLink(self._client._http, self)

    @property
    def files(self) -> AsyncFiles:
        """The calls that read and write the sandbox's files."""
        return AsyncFiles(self.agent, self)

    @property
    def contexts(self) -> AsyncContexts:
        """The calls that manage the contexts in which `run_code` keeps its state."""
        return AsyncContexts(self.agent)

    @property
    def _commands(self) -> Commands:
        return Commands(self.agent, self.id, self._client._epochs)

    async def run(self, command: Command, **options: Unpack[RunOptions]) -> CommandResult:
        """Runs a `command`, which is a line for bash or a list of a program and its arguments.

        `env` maps each variable's name to its value, and `user` is by default the sandbox's default user.
        An exit code other than 0 is no error. Cancelling the call, or Ctrl-C, kills the command. Raises
        `timeout` once it is killed for its time limit, `invalid` for over 64 MiB of stdout or stderr in the
        result, and `wrong_state` if the sandbox is not running or has no agent.

        The call outlasts a broken connection, and raises `unavailable` only after 120 seconds without one.
        Raises `OutputLost` if more was written meanwhile than the agent keeps, `data_loss` if the agent has
        restarted or no longer has the result of this id, and `conflict` if the id is another command's.
        """
        return await self._commands.run(command, options)

    async def start(self, command: Command, **options: Unpack[StartOptions]) -> AsyncProcess:
        """Starts a `command` as `run` does, and returns a handle on it without waiting for its end."""
        return await self._commands.start(command, options)

    async def connect(self, command: str | int) -> AsyncProcess:
        """Returns a handle on the `command` with this id or pid, which may have ended. Raises `not_found`.

        The handle reads the kept output from its beginning.
        """
        return await self._commands.connect(command)

    async def commands(self) -> list[CommandInfo]:
        """Returns the commands that run and the ended ones that are kept, in the order of their starts."""
        return await self._commands.list()

    async def run_code(self, code: str, **options: Unpack[CodeOptions]) -> Execution:
        """Runs a cell of `code`, which sees what earlier cells of its context have defined.

        An error in the cell is returned, and not raised. Cancelling the call, or Ctrl-C, interrupts the cell,
        and so does a broken connection, which raises `unavailable`. Raises `timeout`, `not_found` for an
        unknown context, `invalid` for a language that the sandbox lacks or over 64 MiB of output in the
        result, and `wrong_state` if the sandbox is not running, has no agent or cannot start the kernel.
        """
        return await run_code(self.agent, code, options)

    async def logs(self, **options: Unpack[LogOptions]) -> list[LogEntry]:
        """Returns the last 1,000 entries of the log of commands' starts and ends, oldest first."""
        return await read_logs(self.agent, log_query(options))

    async def usage(self, *, since: datetime | None = None, until: datetime | None = None) -> list[Usage]:
        """Returns samples of CPU, memory and disk from `since` to `until`, by default of the last hour."""
        return await read_usage(self.agent, usage_query(since, until))

    def forward_port(
        self, port: int, **options: Unpack[ForwardOptions]
    ) -> AbstractAsyncContextManager[PortForward]:
        """Carries TCP from this machine to the sandbox's `port`, for as long as the `with` block lasts.

        Raises `invalid` if it cannot listen, and `wrong_state` if the sandbox is not running or has no agent.
        """
        return forwarding(self._client._http, self, port, options)

    async def refresh(self) -> None:
        """Reads the sandbox's fields again. Raises what the client's `get` raises."""
        self._become(await self._client.get(self.id))

    async def extend(self, lifetime_seconds: float, **options: Unpack[ExtendOptions]) -> None:
        """Keeps the sandbox for `lifetime_seconds` from now. Raises what the client's `extend` raises."""
        self._become(await self._client.extend(self.id, lifetime_seconds=lifetime_seconds, **options))

    async def retain(self, paused_retention_seconds: float) -> None:
        """Sets its `paused_retention_seconds`. Raises what the client's `retain` raises."""
        self._become(await self._client.retain(self.id, paused_retention_seconds=paused_retention_seconds))

    async def pause(self, **options: Unpack[PauseOptions]) -> None:
        """Stops the sandbox and keeps its state. Raises what the client's `pause` raises."""
        self._become(await self._client.pause(self.id, **options))

    async def resume(self, **options: Unpack[ResumeOptions]) -> None:
        """Starts the paused sandbox again. Raises what the client's `resume` raises."""
        self._become(await self._client.resume(self.id, **options))

    async def update(self, *, image: str, **options: Unpack[WaitOptions]) -> None:
        """Changes the first container's `image`. Raises what the client's `update` raises."""
        self._become(await self._client.update(self.id, image=image, **options))

    async def update_network(self, network: Network) -> None:
        """Replaces all of its `network` rules. Raises what the client's `update_network` raises."""
        self._become(await self._client.update_network(self.id, network=network))

    async def denials(self) -> DenialsReply:
        """Returns the connections that its firewall has denied. Raises what the client's `denials` raises."""
        return await self._client.denials(self.id)

    async def take_snapshot(
        self, *, on_progress: Progress = None, **options: Unpack[SnapshotOptions]
    ) -> SnapshotInfo:
        """Saves the sandbox's files, as the client's `snapshot` does, also for `on_progress`."""
        return await self._client.snapshot(self.id, on_progress=on_progress, **options)

    async def fork(
        self, count: int = 1, *, on_progress: Progress = None, **options: Unpack[ForkOptions]
    ) -> "Fork[AsyncSandbox]":
        """Copies its files into `count` sandboxes, as the client's `fork` does, also for `on_progress`."""
        return await self._client.fork(self.id, count=count, on_progress=on_progress, **options)

    async def release(self) -> None:
        """Deletes the sandbox and its volumes. Raises no error if the sandbox has ended already."""
        try:
            await self._client.release(self.id)
        except SandfleetError as error:
            if error.code != Code.NOT_FOUND:
                raise

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.release()


class PendingClaim(Coroutine[Any, Any, AsyncSandbox]):
    """Await it to keep the sandbox, or use `async with` to release it on exit."""

    def __init__(self, claiming: Coroutine[Any, Any, AsyncSandbox]) -> None:
        self._claiming = claiming

    def __await__(self) -> Generator[Any, Any, AsyncSandbox]:
        return self._claiming.__await__()

    def send(self, value: Any) -> Any:
        return self._claiming.send(value)

    def throw(self, *error: Any) -> Any:
        return self._claiming.throw(*error)

    def close(self) -> None:
        self._claiming.close()

    async def __aenter__(self) -> AsyncSandbox:
        self._sandbox = await self._claiming
        return self._sandbox

    async def __aexit__(self, *_: object) -> None:
        await self._sandbox.release()
