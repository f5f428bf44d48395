"""The blocking client: the asyncio one, on a background thread."""

import asyncio
import contextlib
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any, Self, TypeVar, Unpack

from pydantic import PrivateAttr

from sandfleet.bus import NatsSecurity
from sandfleet.client.admin import AsyncAdmin
from sandfleet.client.aio import AsyncClient, AsyncSandbox
from sandfleet.client.background import BACKGROUND
from sandfleet.client.batch import AsyncBatch, BatchResult
from sandfleet.client.claiming import ClaimedSandbox, ClaimOptions
from sandfleet.client.commands import Command, CommandResult, RunOptions
from sandfleet.client.sync_files import Files
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.replies import Explanation, PoolInfo, ReleaseReply, SandboxInfo

T = TypeVar("T")


class Sandbox(ClaimedSandbox):
    """Like `AsyncSandbox`. `with` releases it on exit, or at the latest when the interpreter exits."""

    _client: "Client" = PrivateAttr()

    @property
    def files(self) -> Files:
        return Files(self._client._async._handle(self).files, self._client._run)

    def run(self, command: Command, **options: Unpack[RunOptions]) -> CommandResult:
        """An interrupt kills the command. `on_stdout` and `on_stderr` run on the client's thread."""
        return self._client._run(lambda: self._client._async._handle(self).run(command, **options))

    def refresh(self) -> None:
        self._become(self._client.get(self.id))

    def extend(self, lifetime_seconds: float, *, shorten: bool = False) -> None:
        self._become(self._client.extend(self.id, lifetime_seconds=lifetime_seconds, shorten=shorten))

    def pause(
        self,
        *,
        after_seconds: float | None = None,
        accept_data_loss: bool | None = None,
        timeout_seconds: float | None = None,
    ) -> None:
        self._become(
            self._client.pause(
                self.id,
                after_seconds=after_seconds,
                accept_data_loss=accept_data_loss,
                timeout_seconds=timeout_seconds,
            )
        )

    def resume(
        self,
        *,
        lifetime_seconds: float | None = None,
        accept_data_loss: bool | None = None,
        timeout_seconds: float | None = None,
    ) -> None:
        self._become(
            self._client.resume(
                self.id,
                lifetime_seconds=lifetime_seconds,
                accept_data_loss=accept_data_loss,
                timeout_seconds=timeout_seconds,
            )
        )

    def update(self, *, image: str, timeout_seconds: float | None = None) -> None:
        self._become(self._client.update(self.id, image=image, timeout_seconds=timeout_seconds))

    def release(self) -> None:
        """Harmless if it has ended already."""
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
        async def following() -> BatchResult[AsyncSandbox] | None:
            return await anext(self._batch, None)

        while result := self._client._run(following):
            sandbox = self._client._adopt(result.sandbox) if result.sandbox else None
            yield BatchResult(result.claim, sandbox, result.error)

    def release(self) -> ReleaseReply:
        return self._client._run(self._batch.release)


class Admin:
    """Like `AsyncAdmin`."""

    def __init__(self, client: "Client", admin: AsyncAdmin) -> None:
        self._run = client._run
        self._admin = admin

    def release(
        self,
        sandbox: str | None = None,
        *,
        owner: str | None = None,
        claim: str | None = None,
        selector: str | None = None,
        batch: str | None = None,
    ) -> ReleaseReply:
        return self._run(
            lambda: self._admin.release(sandbox, owner=owner, claim=claim, selector=selector, batch=batch)
        )

    def list(
        self, selector: str = "", *, owner: str | None = None, batch: str | None = None
    ) -> list[SandboxInfo]:
        return self._run(lambda: self._admin.list(selector, owner=owner, batch=batch))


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
        """Claims that still wait are cancelled. Sandboxes stay claimed."""
        if not BACKGROUND.exited:
            BACKGROUND.start(self._finish()).result()

    def claim(self, pool: str, **options: Unpack[ClaimOptions]) -> Sandbox:
        """An interrupt during the wait cancels the claim, or releases the sandbox that it got meanwhile."""
        return self._adopt(self._run(lambda: self._async.claim(pool, **options), undo=AsyncSandbox.release))

    def claim_batch(self, pool: str, count: int, **options: Unpack[ClaimOptions]) -> Batch:
        return Batch(self, self._async.claim_batch(pool, count, **options))

    @property
    def admin(self) -> Admin:
        return Admin(self, self._async.admin)

    def get(self, sandbox: str | None = None, *, claim: str | None = None) -> Sandbox:
        return self._adopt(self._run(lambda: self._async.get(sandbox, claim=claim)))

    def extend(
        self,
        sandbox: str | None = None,
        *,
        claim: str | None = None,
        lifetime_seconds: float,
        shorten: bool = False,
    ) -> Sandbox:
        return self._adopt(
            self._run(
                lambda: self._async.extend(
                    sandbox, claim=claim, lifetime_seconds=lifetime_seconds, shorten=shorten
                )
            )
        )

    def pause(
        self,
        sandbox: str | None = None,
        *,
        claim: str | None = None,
        after_seconds: float | None = None,
        keep_seconds: float | None = None,
        accept_data_loss: bool | None = None,
        timeout_seconds: float | None = None,
    ) -> Sandbox:
        return self._adopt(
            self._run(
                lambda: self._async.pause(
                    sandbox,
                    claim=claim,
                    after_seconds=after_seconds,
                    keep_seconds=keep_seconds,
                    accept_data_loss=accept_data_loss,
                    timeout_seconds=timeout_seconds,
                )
            )
        )

    def resume(
        self,
        sandbox: str | None = None,
        *,
        claim: str | None = None,
        lifetime_seconds: float | None = None,
        shorten: bool | None = None,
        accept_data_loss: bool | None = None,
        timeout_seconds: float | None = None,
    ) -> Sandbox:
        return self._adopt(
            self._run(
                lambda: self._async.resume(
                    sandbox,
                    claim=claim,
                    lifetime_seconds=lifetime_seconds,
                    shorten=shorten,
                    accept_data_loss=accept_data_loss,
                    timeout_seconds=timeout_seconds,
                )
            )
        )

    def update(
        self,
        sandbox: str | None = None,
        *,
        claim: str | None = None,
        image: str,
        timeout_seconds: float | None = None,
    ) -> Sandbox:
        return self._adopt(
            self._run(
                lambda: self._async.update(sandbox, claim=claim, image=image, timeout_seconds=timeout_seconds)
            )
        )

    def explain(self, claim: str) -> Explanation:
        return self._run(lambda: self._async.explain(claim))

    def release(
        self,
        sandbox: str | None = None,
        *,
        claim: str | None = None,
        selector: str | None = None,
        batch: str | None = None,
    ) -> ReleaseReply:
        return self._run(lambda: self._async.release(sandbox, claim=claim, selector=selector, batch=batch))

    def pools(self, namespace: str | None = None) -> list[PoolInfo]:
        return self._run(lambda: self._async.pools(namespace))

    def list(self, selector: str = "", *, batch: str | None = None) -> list[Sandbox]:
        return [self._adopt(found) for found in self._run(lambda: self._async.list(selector, batch=batch))]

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
