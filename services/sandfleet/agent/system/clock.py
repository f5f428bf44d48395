"""The time that passes for the sandbox's processes, which stands still while it is paused."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager


class Timer:
    def __init__(self, seconds: float, action: Callable[[], object], pending: set["Timer"]) -> None:
        self._seconds_left = seconds
        self._action = action
        self._pending = pending
        self._handle: asyncio.TimerHandle | None = None
        pending.add(self)

    def start(self) -> None:
        self._handle = self._handle or asyncio.get_running_loop().call_later(self._seconds_left, self._fire)

    def stop(self) -> None:
        if handle := self._handle:
            self._seconds_left, self._handle = handle.when() - asyncio.get_running_loop().time(), None
            handle.cancel()

    def cancel(self) -> None:
        self.stop()
        self._pending.discard(self)

    def _fire(self) -> None:
        self.cancel()
        self._action()


class RunClock:
    def __init__(self) -> None:
        self.is_stopped = False
        self._pending: set[Timer] = set()

    def call_later(self, seconds: float, action: Callable[[], object]) -> Timer:
        timer = Timer(seconds, action, self._pending)
        if not self.is_stopped:
            timer.start()
        return timer

    @asynccontextmanager
    async def timeout(self, seconds: float | None) -> AsyncIterator[None]:
        """As `asyncio.timeout`."""
        async with asyncio.timeout(None) as limit:
            timer = None if seconds is None else self.call_later(seconds, lambda: limit.reschedule(0))
            try:
                yield
            finally:
                if timer:
                    timer.cancel()

    def stop(self) -> None:
        self.is_stopped = True
        for timer in self._pending:
            timer.stop()

    def start(self) -> None:
        self.is_stopped = False
        for timer in self._pending:
            timer.start()
