"""The blocking client: the asyncio one, on a thread of its own."""

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Self, TypeVar, Unpack

from pydantic import PrivateAttr

from sandfleet.client.aio import AsyncClient, AsyncSandbox
from sandfleet.client.claiming import ClaimedSandbox, ClaimOptions
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.replies import PoolInfo, ReleaseReply, SandboxInfo

T = TypeVar("T")


class Sandbox(ClaimedSandbox):
    """Use it in `with` to release it on exit."""

    _release: Callable[[], None] = PrivateAttr()

    def release(self) -> None:
        """Harmless if it has ended already."""
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class Client:
    """Like `AsyncClient`, and safe to share between threads. It connects on first use."""

    def __init__(self, nats_url: str | None = None, *, owner: str | None = None) -> None:
        self._async = AsyncClient(nats_url, owner=owner)
        self.owner = self._async.owner
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="sandfleet-client", daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Claims that still wait are cancelled. Sandboxes stay claimed."""
        if not self._loop.is_closed():
            asyncio.run_coroutine_threadsafe(self._finish(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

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
        if self._loop.is_closed():
            raise SandfleetError(Code.UNAVAILABLE, "the client is closed")
        started: list[asyncio.Task[T]] = []

        async def start() -> T:
            started.append(asyncio.create_task(call(), name=f"call-{id(self)}"))
            return await started[0]

        async def abandon() -> None:
            for task in started:
                task.cancel()
                with contextlib.suppress(asyncio.CancelledError, SandfleetError):
                    result = await task
                    if undo:
                        await undo(result)

        try:
            return asyncio.run_coroutine_threadsafe(start(), self._loop).result()
        except SandfleetError:
            raise
        except concurrent.futures.CancelledError:
            raise SandfleetError(Code.CANCELLED, "the client was closed") from None
        except BaseException:  # Ctrl-C, or whatever a signal handler raised.
            asyncio.run_coroutine_threadsafe(abandon(), self._loop).result()
            raise

    async def _finish(self) -> None:
        calls = [task for task in asyncio.all_tasks() if task.get_name() == f"call-{id(self)}"]
        for call in calls:
            call.cancel()
        await asyncio.gather(*calls, return_exceptions=True)
        await self._async.close()
        await asyncio.sleep(0)  # Lets the tasks that were just cancelled end before the loop does.
