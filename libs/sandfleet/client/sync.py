"""The blocking client: the asyncio one, on a background thread."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from typing import Any, Self, TypeVar, Unpack

from pydantic import PrivateAttr

from sandfleet.bus import NatsSecurity
from sandfleet.client.admin import AsyncAdmin
from sandfleet.client.aio import AsyncClient, AsyncSandbox
from sandfleet.client.background import BACKGROUND
from sandfleet.client.batch import AsyncBatch, BatchResult
from sandfleet.client.claiming import ClaimedSandbox
from sandfleet.client.commands import Command, CommandResult, RunOptions
from sandfleet.client.options import (
    AdminReleaseOptions,
    ClaimOptions,
    ExtendOptions,
    PauseOptions,
    ReleaseOptions,
    ResumeOptions,
    WaitOptions,
    documented_like,
)
from sandfleet.client.sync_files import Files
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.replies import Explanation, PoolInfo, ReleaseReply, SandboxInfo

T = TypeVar("T")


@documented_like(AsyncSandbox)
class Sandbox(ClaimedSandbox):
    """A claimed sandbox. `with` releases it on exit, or at the latest when the interpreter exits.

    Each change updates its fields. `on_stdout` and `on_stderr` of `run` are called on the client's thread.
    """

    _client: "Client" = PrivateAttr()

    @property
    def files(self) -> Files:
        """The calls that read and write the sandbox's files."""
        return Files(self._client._async._handle(self).files, self._client._run)

    def run(self, command: Command, **options: Unpack[RunOptions]) -> CommandResult:
        return self._client._run(lambda: self._client._async._handle(self).run(command, **options))

    def refresh(self) -> None:
        self._become(self._client.get(self.id))

    def extend(self, lifetime_seconds: float, **options: Unpack[ExtendOptions]) -> None:
        self._become(self._client.extend(self.id, lifetime_seconds=lifetime_seconds, **options))

    def pause(self, **options: Unpack[PauseOptions]) -> None:
        self._become(self._client.pause(self.id, **options))

    def resume(self, **options: Unpack[ResumeOptions]) -> None:
        self._become(self._client.resume(self.id, **options))

    def update(self, *, image: str, **options: Unpack[WaitOptions]) -> None:
        self._become(self._client.update(self.id, image=image, **options))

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
        self._admin = admin

    def release(self, sandbox: str | None = None, **options: Unpack[AdminReleaseOptions]) -> ReleaseReply:
        return self._run(lambda: self._admin.release(sandbox, **options))

    def list(
        self, selector: str = "", *, owner: str | None = None, batch: str | None = None
    ) -> list[SandboxInfo]:
        return self._run(lambda: self._admin.list(selector, owner=owner, batch=batch))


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

    def claim(self, pool: str, **options: Unpack[ClaimOptions]) -> Sandbox:
        return self._adopt(self._run(lambda: self._async.claim(pool, **options), undo=AsyncSandbox.release))

    def claim_batch(self, pool: str, count: int, **options: Unpack[ClaimOptions]) -> Batch:
        return Batch(self, self._async.claim_batch(pool, count, **options))

    @property
    def admin(self) -> Admin:
        """The calls that list and release the sandboxes of any owner."""
        return Admin(self, self._async.admin)

    def get(self, sandbox: str | None = None, *, claim: str | None = None) -> Sandbox:
        return self._sandbox_from(lambda: self._async.get(sandbox, claim=claim))

    def extend(
        self,
        sandbox: str | None = None,
        *,
        claim: str | None = None,
        lifetime_seconds: float,
        **options: Unpack[ExtendOptions],
    ) -> Sandbox:
        return self._sandbox_from(
            lambda: self._async.extend(sandbox, claim=claim, lifetime_seconds=lifetime_seconds, **options)
        )

    def pause(
        self, sandbox: str | None = None, *, claim: str | None = None, **options: Unpack[PauseOptions]
    ) -> Sandbox:
        return self._sandbox_from(lambda: self._async.pause(sandbox, claim=claim, **options))

    def resume(
        self, sandbox: str | None = None, *, claim: str | None = None, **options: Unpack[ResumeOptions]
    ) -> Sandbox:
        return self._sandbox_from(lambda: self._async.resume(sandbox, claim=claim, **options))

    def update(
        self,
        sandbox: str | None = None,
        *,
        claim: str | None = None,
        image: str,
        **options: Unpack[WaitOptions],
    ) -> Sandbox:
        return self._sandbox_from(lambda: self._async.update(sandbox, claim=claim, image=image, **options))

    def explain(self, claim: str) -> Explanation:
        return self._run(lambda: self._async.explain(claim))

    def release(self, sandbox: str | None = None, **options: Unpack[ReleaseOptions]) -> ReleaseReply:
        return self._run(lambda: self._async.release(sandbox, **options))

    def pools(self, namespace: str | None = None) -> list[PoolInfo]:
        return self._run(lambda: self._async.pools(namespace))

    def list(self, selector: str = "", *, batch: str | None = None) -> list[Sandbox]:
        return [self._adopt(found) for found in self._run(lambda: self._async.list(selector, batch=batch))]

    def scan(self) -> Iterator[Sandbox]:
        return map(self._adopt, self._iterate(self._async.scan()))

    def _iterate(self, items: AsyncIterator[T]) -> Iterator[T]:
        async def following() -> T | None:
            return await anext(items, None)

        while (item := self._run(following)) is not None:
            yield item

    def _sandbox_from(self, call: Callable[[], Coroutine[Any, Any, AsyncSandbox]]) -> Sandbox:
        return self._adopt(self._run(call))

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
