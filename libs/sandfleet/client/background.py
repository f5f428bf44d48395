"""The event loop on which the blocking clients of this process do their work."""

import asyncio
import atexit
import concurrent.futures
import contextlib
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from sandfleet.messages.errors import Code, SandfleetError

T = TypeVar("T")


class Background:
    """An event loop on a daemon thread, which starts on first use and again after a fork."""

    def __init__(self) -> None:
        self._inherited: list[object] = []
        self._reset()
        atexit.register(self._exit)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self.exited = False
        self.at_exit: dict[object, Callable[[], object]] = {}
        """Run, newest first, just before the interpreter stops the loop's thread."""

    def start(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        if self.exited:  # Waiting for a thread that no longer runs would hang the exit.
            work.close()
            raise SandfleetError(Code.UNAVAILABLE, "the interpreter is exiting")
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=self._loop.run_forever, name="sandfleet", daemon=True).start()
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def run(
        self,
        call: Callable[[], Coroutine[Any, Any, T]],
        running: set[asyncio.Task[Any]],
        undo: Callable[[T], Awaitable[None]] | None = None,
    ) -> T:
        """An interrupt cancels the call and waits for that. If it had just succeeded, it is undone."""
        started: list[asyncio.Task[T]] = []

        async def begin() -> T:
            started.append(task := asyncio.create_task(call()))
            running.add(task)
            task.add_done_callback(running.discard)
            return await task

        async def abandon() -> None:
            for task in started:
                task.cancel()
                with contextlib.suppress(asyncio.CancelledError, SandfleetError):
                    result = await task
                    if undo:
                        await undo(result)

        try:
            return self.start(begin()).result()
        except SandfleetError:
            raise
        except concurrent.futures.CancelledError:
            raise SandfleetError(Code.CANCELLED, "the client was closed") from None
        except BaseException:  # Ctrl-C, or whatever a signal handler raised.
            self.start(abandon()).result()
            raise

    def _after_fork(self) -> None:
        # The parent's loop has no thread here. Collecting it would unregister the parent's sockets.
        self._inherited.append((self._loop, self.at_exit))
        self._reset()

    def _exit(self) -> None:
        while self.at_exit:
            with contextlib.suppress(SandfleetError):
                self.at_exit.popitem()[1]()
        self.exited = True


BACKGROUND = Background()
