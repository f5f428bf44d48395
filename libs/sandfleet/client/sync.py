"""The blocking client: the asyncio one, on a background thread."""

import asyncio
import contextlib
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Self, TypeVar, Unpack

from pydantic import PrivateAttr

from sandfleet.client.aio import AsyncClient, AsyncSandbox
from sandfleet.client.background import BACKGROUND
from sandfleet.client.claiming import ClaimedSandbox, ClaimOptions
from sandfleet.messages.errors import SandfleetError
from sandfleet.messages.replies import PoolInfo, ReleaseReply, SandboxInfo

T = TypeVar("T")


class Sandbox(ClaimedSandbox):
    """Use it in `with` to release it on exit, or at the latest when the interpreter exits."""

    _release: Callable[[], None] = PrivateAttr()

    def release(self) -> None:
        """Harmless if it has ended already."""
        self._release()

    def __enter__(self) -> Self:
        BACKGROUND.at_exit[self.id] = self.release
        return self

    def __exit__(self, *_: object) -> None:
        # Missing if the exit hook has released it, or if this is a fork of the process that holds it.
        if BACKGROUND.at_exit.pop(self.id, None):
            self.release()


class Client:
    """Like `AsyncClient`, and safe to use from several threads and after a fork. It connects on first use."""

    def __init__(self, nats_url: str | None = None, *, owner: str | None = None) -> None:
        self._async = AsyncClient(nats_url, owner=owner)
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
        claimed = self._run(lambda: self._async.claim(pool, **options), undo=AsyncSandbox.release)
        sandbox = Sandbox.model_construct(**vars(claimed))
        sandbox._release = lambda: self._run(claimed.release)
        return sandbox

    def get(self, sandbox: str | None = None, *, claim: str | None = None) -> SandboxInfo:
        return self._run(lambda: self._async.get(sandbox, claim=claim))

    def release(
        self, sandbox: str | None = None, *, claim: str | None = None, selector: str | None = None
    ) -> ReleaseReply:
        return self._run(lambda: self._async.release(sandbox, claim=claim, selector=selector))

    def pools(self, namespace: str | None = None) -> list[PoolInfo]:
        return self._run(lambda: self._async.pools(namespace))

    def list(self, selector: str = "") -> list[SandboxInfo]:
        return self._run(lambda: self._async.list(selector))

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
