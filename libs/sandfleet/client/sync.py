"""The blocking client: the asyncio one, on a background thread."""

import asyncio
import contextlib
import functools
import inspect
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from datetime import datetime
from typing import Any, ParamSpec, Self, TypeVar, Unpack

from pydantic import PrivateAttr

from sandfleet.bus import NatsSecurity
from sandfleet.client.admin import AsyncAdmin
from sandfleet.client.aio import AsyncClient
from sandfleet.client.background import BACKGROUND
from sandfleet.client.batch import AsyncBatch, BatchResult
from sandfleet.client.blocking import Method, blocking
from sandfleet.client.claiming import ClaimedSandbox
from sandfleet.client.code import AsyncContexts, CodeOptions, Execution
from sandfleet.client.commands import Command, CommandInfo, RunOptions, StartOptions
from sandfleet.client.events import Events
from sandfleet.client.files import DEFAULT_URL_SECONDS, AsyncFiles, FileEvent
from sandfleet.client.forwarding import ForwardOptions, PortForward
from sandfleet.client.monitoring import LogEntry, LogOptions, Usage
from sandfleet.client.options import (
    ClaimOptions,
    ExtendOptions,
    ForkOptions,
    Network,
    PauseOptions,
    ResumeOptions,
    SnapshotOptions,
    WaitOptions,
    documented_like,
)
from sandfleet.client.process import AsyncProcess, CommandResult, Output
from sandfleet.client.sandbox import AsyncSandbox
from sandfleet.client.secrets import Secrets
from sandfleet.client.snapshots import Fork, Progress
from sandfleet.client.templates.calls import AsyncTemplates
from sandfleet.client.watching import SandboxChanges
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.network_verbs import DenialsReply
from sandfleet.messages.replies import ReleaseReply, SandboxInfo
from sandfleet.messages.snapshots import SnapshotInfo
from sandfleet.messages.templates import LogEntry as BuildLogEntry

P = ParamSpec("P")
T = TypeVar("T")


def _blocking_for_sandbox(method: Method[P, Coroutine[Any, Any, AsyncSandbox]]) -> Method[P, "Sandbox"]:
    """Like `blocking`, for a method of the client that returns a sandbox."""

    @functools.wraps(method)
    def call(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> "Sandbox":
        return self._adopt(self._run(lambda: method(self._async, *args, **kwargs)))

    call.__signature__ = inspect.signature(method).replace(return_annotation=Sandbox)  # type: ignore[attr-defined]
    return call


@documented_like(AsyncFiles)
class Files:
    """Like `AsyncFiles`."""

    def __init__(self, client: "Client", files: AsyncFiles) -> None:
        self._client = client
        self._run = client._run
        self._async = files

    def as_user(self, user: str | None) -> "Files":
        return Files(self._client, self._async.as_user(user))

    def read_chunks(self, path: str) -> Iterator[bytes]:
        return self._client._iterate(self._async.read_chunks(path))

    @contextlib.contextmanager
    def watch(
        self,
        path: str = ".",
        *,
        recursive: bool = False,
        timeout_seconds: float | None = None,
        allow_network_mounts: bool = False,
    ) -> Iterator[Iterator[FileEvent]]:
        watching = self._async.watch(
            path,
            recursive=recursive,
            timeout_seconds=timeout_seconds,
            allow_network_mounts=allow_network_mounts,
        )
        events = self._run(watching.__aenter__)
        try:
            yield self._client._iterate(events)
        finally:
            self._run(lambda: watching.__aexit__(None, None, None))

    def download_url(self, path: str, *, lifetime_seconds: float = DEFAULT_URL_SECONDS) -> str:
        return self._async.download_url(path, lifetime_seconds=lifetime_seconds)

    def upload_url(self, path: str, *, lifetime_seconds: float = DEFAULT_URL_SECONDS) -> str:
        return self._async.upload_url(path, lifetime_seconds=lifetime_seconds)

    read = blocking(AsyncFiles.read)
    write = blocking(AsyncFiles.write)
    write_many = blocking(AsyncFiles.write_many)
    upload = blocking(AsyncFiles.upload)
    download = blocking(AsyncFiles.download)
    stat = blocking(AsyncFiles.stat)
    exists = blocking(AsyncFiles.exists)
    make_directory = blocking(AsyncFiles.make_directory)
    move = blocking(AsyncFiles.move)
    remove = blocking(AsyncFiles.remove)
    list = blocking(AsyncFiles.list)


class Contexts:
    """Like `AsyncContexts`."""

    def __init__(self, client: "Client", contexts: AsyncContexts) -> None:
        self._run = client._run
        self._async = contexts

    create = blocking(AsyncContexts.create)
    restart = blocking(AsyncContexts.restart)
    remove = blocking(AsyncContexts.remove)
    list = blocking(AsyncContexts.list)


@documented_like(AsyncProcess)
class Process:
    """Like `AsyncProcess`. `on_stdout` and `on_stderr` of `wait` are called on the client's thread."""

    def __init__(self, client: "Client", process: AsyncProcess) -> None:
        self.id, self.pid, self.has_terminal = process.id, process.pid, process.has_terminal
        self._client = client
        self._run = client._run
        self._async = process

    @property
    def exit_code(self) -> int | None:
        """None until this handle has read to the end."""
        return self._async.exit_code

    @property
    def lost_bytes(self) -> int:
        """How much output was no longer kept when this handle came to read it."""
        return self._async.lost_bytes

    def output(self, *, follow: bool = True) -> Iterator[Output]:
        return self._client._iterate(self._async.output(follow=follow))

    wait = blocking(AsyncProcess.wait)
    write = blocking(AsyncProcess.write)
    close_input = blocking(AsyncProcess.close_input)
    resize = blocking(AsyncProcess.resize)
    send_signal = blocking(AsyncProcess.send_signal)
    kill = blocking(AsyncProcess.kill)


@documented_like(AsyncSandbox)
class Sandbox(ClaimedSandbox):
    """A claimed sandbox. `with` releases it on exit, or at the latest when the interpreter exits.

    Each change updates its fields. The callbacks of `run` and `run_code` are called on the client's thread.
    """

    _client: "Client" = PrivateAttr()

    @property
    def files(self) -> Files:
        """The calls that read and write the sandbox's files."""
        return Files(self._client, self._client._async._handle(self).files)

    @property
    def contexts(self) -> Contexts:
        """The calls that manage the contexts in which `run_code` keeps its state."""
        return Contexts(self._client, self._client._async._handle(self).contexts)

    def run(self, command: Command, **options: Unpack[RunOptions]) -> CommandResult:
        return self._client._run(lambda: self._client._async._handle(self).run(command, **options))

    def start(self, command: Command, **options: Unpack[StartOptions]) -> Process:
        sandbox = self._client._async._handle(self)
        return Process(self._client, self._client._run(lambda: sandbox.start(command, **options)))

    def connect(self, command: str | int) -> Process:
        sandbox = self._client._async._handle(self)
        return Process(self._client, self._client._run(lambda: sandbox.connect(command)))

    def commands(self) -> list[CommandInfo]:
        return self._client._run(self._client._async._handle(self).commands)

    def run_code(self, code: str, **options: Unpack[CodeOptions]) -> Execution:
        return self._client._run(lambda: self._client._async._handle(self).run_code(code, **options))

    def logs(self, **options: Unpack[LogOptions]) -> list[LogEntry]:
        return self._client._run(lambda: self._client._async._handle(self).logs(**options))

    def usage(self, *, since: datetime | None = None, until: datetime | None = None) -> list[Usage]:
        return self._client._run(lambda: self._client._async._handle(self).usage(since=since, until=until))

    @contextlib.contextmanager
    def forward_port(self, port: int, **options: Unpack[ForwardOptions]) -> Iterator[PortForward]:
        forwarding = self._client._async._handle(self).forward_port(port, **options)
        forward = self._client._run(forwarding.__aenter__)
        try:
            yield forward
        finally:
            self._client._run(lambda: forwarding.__aexit__(None, None, None))

    def refresh(self) -> None:
        self._become(self._client.get(self.id))

    def extend(self, lifetime_seconds: float, **options: Unpack[ExtendOptions]) -> None:
        self._become(self._client.extend(self.id, lifetime_seconds=lifetime_seconds, **options))

    def retain(self, paused_retention_seconds: float) -> None:
        self._become(self._client.retain(self.id, paused_retention_seconds=paused_retention_seconds))

    def pause(self, **options: Unpack[PauseOptions]) -> None:
        self._become(self._client.pause(self.id, **options))

    def resume(self, **options: Unpack[ResumeOptions]) -> None:
        self._become(self._client.resume(self.id, **options))

    def update(self, *, image: str, **options: Unpack[WaitOptions]) -> None:
        self._become(self._client.update(self.id, image=image, **options))

    def update_network(self, network: Network) -> None:
        self._become(self._client.update_network(self.id, network=network))

    def denials(self) -> DenialsReply:
        return self._client.denials(self.id)

    def take_snapshot(
        self, *, on_progress: Progress = None, **options: Unpack[SnapshotOptions]
    ) -> SnapshotInfo:
        return self._client.snapshot(self.id, on_progress=on_progress, **options)

    def fork(
        self, count: int = 1, *, on_progress: Progress = None, **options: Unpack[ForkOptions]
    ) -> "Fork[Sandbox]":
        return self._client.fork(self.id, count=count, on_progress=on_progress, **options)

    def release(self) -> None:
        try:
            self._client.release(self.id)
        except SandfleetError as error:
            if error.code != Code.NOT_FOUND:
                raise

    def __enter__(self) -> Self:
        BACKGROUND.at_exit[self.id] = self.release
        return self

    def __exit__(self, *_: object) -> None:
        # Missing if the exit hook has released it, or if this is a fork of the process that holds it.
        if BACKGROUND.at_exit.pop(self.id, None):
            self.release()


@documented_like(AsyncBatch)
class Batch:
    """Like `AsyncBatch`. Its claims are sent when you first ask for a result."""

    def __init__(self, client: "Client", batch: AsyncBatch[AsyncSandbox]) -> None:
        self.name = batch.name
        self.count = batch.count
        self._client = client
        self._batch = batch

    def __enter__(self) -> Self:
        BACKGROUND.at_exit[self] = self.release
        return self

    def __exit__(self, *_: object) -> None:
        if BACKGROUND.at_exit.pop(self, None):
            self.release()

    def __iter__(self) -> Iterator[BatchResult[Sandbox]]:
        for result in self._client._iterate(self._batch):
            sandbox = self._client._adopt(result.sandbox) if result.sandbox else None
            yield BatchResult(result.claim, sandbox, result.error)

    def release(self) -> ReleaseReply:
        return self._client._run(self._batch.release)


@documented_like(AsyncAdmin)
class Admin:
    """Like `AsyncAdmin`."""

    def __init__(self, client: "Client", admin: AsyncAdmin) -> None:
        self._run = client._run
        self._iterate = client._iterate
        self._async = admin
        self.events = Events(client._run, client._iterate, admin.events)

    def watch(
        self, selector: str = "", *, owner: str | None = None, batch: str | None = None
    ) -> Iterator[SandboxChanges[SandboxInfo]]:
        return self._iterate(self._async.watch(selector, owner=owner, batch=batch))

    get = blocking(AsyncAdmin.get)
    report = blocking(AsyncAdmin.report)
    batches = blocking(AsyncAdmin.batches)
    pools = blocking(AsyncAdmin.pools)
    pool_activity = blocking(AsyncAdmin.pool_activity)
    waiting = blocking(AsyncAdmin.waiting)
    templates = blocking(AsyncAdmin.templates)
    fleet = blocking(AsyncAdmin.fleet)
    release = blocking(AsyncAdmin.release)
    list = blocking(AsyncAdmin.list)


@documented_like(AsyncTemplates)
class Templates:
    """Like `AsyncTemplates`. `on_log` is called on the client's thread."""

    def __init__(self, client: "Client", templates: AsyncTemplates) -> None:
        self._client = client
        self._run = client._run
        self._async = templates

    def logs(
        self, build: str, *, follow: bool = False, namespace: str | None = None
    ) -> Iterator[BuildLogEntry]:
        return self._client._iterate(self._async.logs(build, follow=follow, namespace=namespace))

    build = blocking(AsyncTemplates.build)
    start_build = blocking(AsyncTemplates.start_build)
    wait = blocking(AsyncTemplates.wait)
    get_build = blocking(AsyncTemplates.get_build)
    cancel = blocking(AsyncTemplates.cancel)
    get = blocking(AsyncTemplates.get)
    exists = blocking(AsyncTemplates.exists)
    builds = blocking(AsyncTemplates.builds)
    tags = blocking(AsyncTemplates.tags)
    tag = blocking(AsyncTemplates.tag)
    untag = blocking(AsyncTemplates.untag)
    delete = blocking(AsyncTemplates.delete)
    list = blocking(AsyncTemplates.list)


@documented_like(AsyncClient)
class Client:
    """Like `AsyncClient`, and safe to use from several threads and after a fork. It connects on first use."""

    def __init__(
        self, nats_url: str | None = None, *, owner: str | None = None, security: NatsSecurity | None = None
    ) -> None:
        self._async = AsyncClient(nats_url, owner=owner, security=security)
        self._running: set[asyncio.Task[Any]] = set()
        self.owner = self._async.owner
        weakref.finalize(self, _close_soon, self._async).atexit = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the connections and cancels the claims that still wait. Sandboxes stay claimed."""
        if not BACKGROUND.exited:
            BACKGROUND.start(self._finish()).result()

    def claim(self, pool: str | None = None, **options: Unpack[ClaimOptions]) -> Sandbox:
        return self._adopt(self._run(lambda: self._async.claim(pool, **options), undo=AsyncSandbox.release))

    def claim_batch(self, pool: str | None, count: int, **options: Unpack[ClaimOptions]) -> Batch:
        return Batch(self, self._async.claim_batch(pool, count, **options))

    @property
    def admin(self) -> Admin:
        """The calls that show and release the sandboxes of any owner."""
        return Admin(self, self._async.admin)

    @property
    def templates(self) -> Templates:
        """The calls that build and manage the owner's templates."""
        return Templates(self, self._async.templates)

    @property
    def events(self) -> Events:
        """The calls that read the owner's events and audit events."""
        return Events(self._run, self._iterate, self._async.events)

    @property
    def secrets(self) -> Secrets:
        """The calls that manage the owner's secrets."""
        return Secrets(self._run, self._async.secrets)

    get = _blocking_for_sandbox(AsyncClient.get)
    extend = _blocking_for_sandbox(AsyncClient.extend)
    retain = _blocking_for_sandbox(AsyncClient.retain)
    pause = _blocking_for_sandbox(AsyncClient.pause)
    resume = _blocking_for_sandbox(AsyncClient.resume)
    update = _blocking_for_sandbox(AsyncClient.update)
    update_network = _blocking_for_sandbox(AsyncClient.update_network)
    denials = blocking(AsyncClient.denials)
    explain = blocking(AsyncClient.explain)
    release = blocking(AsyncClient.release)
    pools = blocking(AsyncClient.pools)
    pool_activity = blocking(AsyncClient.pool_activity)
    waiting = blocking(AsyncClient.waiting)
    snapshot = blocking(AsyncClient.snapshot)
    snapshots = blocking(AsyncClient.snapshots)
    delete_snapshot = blocking(AsyncClient.delete_snapshot)
    report = blocking(AsyncClient.report)
    batches = blocking(AsyncClient.batches)
    expect = blocking(AsyncClient.expect)
    announcement = blocking(AsyncClient.announcement)
    announcements = blocking(AsyncClient.announcements)
    wait_for_announcement = blocking(AsyncClient.wait_for_announcement)
    cancel_announcement = blocking(AsyncClient.cancel_announcement)

    def fork(
        self,
        sandbox: str | None = None,
        *,
        claim: str | None = None,
        count: int = 1,
        on_progress: Progress = None,
        **options: Unpack[ForkOptions],
    ) -> Fork[Sandbox]:
        made = self._run(
            lambda: self._async.fork(sandbox, claim=claim, count=count, on_progress=on_progress, **options)
        )
        children = [
            BatchResult(each.claim, self._adopt(each.sandbox) if each.sandbox else None, each.error)
            for each in made.children
        ]
        return Fork(made.id, children, made.kept)

    def list(self, selector: str = "", *, batch: str | None = None) -> list[Sandbox]:
        return [self._adopt(found) for found in self._run(lambda: self._async.list(selector, batch=batch))]

    def watch(self, selector: str = "", *, batch: str | None = None) -> Iterator[SandboxChanges[Sandbox]]:
        for news in self._iterate(self._async.watch(selector, batch=batch)):
            yield SandboxChanges([*map(self._adopt, news.changed)], news.gone, news.is_complete)

    def scan(self) -> Iterator[Sandbox]:
        return map(self._adopt, self._iterate(self._async.scan()))

    def _iterate(self, items: AsyncIterator[T]) -> Iterator[T]:
        async def following() -> T | None:
            return await anext(items, None)

        while (item := self._run(following)) is not None:
            yield item

    def _adopt(self, claimed: AsyncSandbox) -> Sandbox:
        sandbox = Sandbox.model_construct(**vars(claimed))
        sandbox._client = self
        return sandbox

    def _run(
        self, call: Callable[[], Coroutine[Any, Any, T]], undo: Callable[[T], Awaitable[None]] | None = None
    ) -> T:
        return BACKGROUND.run(call, self._running, undo)

    async def _finish(self) -> None:
        calls = [call for call in self._running if call.get_loop() is asyncio.get_running_loop()]
        for call in calls:
            call.cancel()
        await asyncio.gather(*calls, return_exceptions=True)
        await self._async.close()


def _close_soon(client: AsyncClient) -> None:
    if client.is_open:
        with contextlib.suppress(SandfleetError):
            BACKGROUND.start(client.close())
