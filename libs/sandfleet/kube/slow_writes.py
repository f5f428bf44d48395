"""Tells a write that an admission webhook delays from one that went to a server which has fallen silent."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

SLOW_SECONDS = 5
CHECK_PAUSE_SECONDS = 1


class SlowWrites:
    def __init__(self, server_answers: Callable[[], Awaitable[bool]], patience_seconds: float) -> None:
        """While the server answers nothing else, a write is interrupted once it is `patience_seconds` old."""
        self._server_answers = server_answers
        self._patience_seconds = patience_seconds
        self._deadlines: dict[asyncio.Timeout, float] = {}
        self._young: dict[asyncio.Timeout, float] = {}
        """When each of the other writes began, oldest first. They share one timer."""
        self._timer: asyncio.TimerHandle | None = None
        self._checking: asyncio.Task[None] | None = None

    @contextmanager
    def watching(self, write: asyncio.Timeout) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        self._young[write] = loop.time()
        self._timer = self._timer or loop.call_later(SLOW_SECONDS, self._find_slow_ones)
        try:
            yield
        finally:
            self._young.pop(write, None)
            self._deadlines.pop(write, None)
            if self._checking and not self._deadlines:
                self._checking.cancel()
                self._checking = None

    def _find_slow_ones(self) -> None:
        loop, self._timer = asyncio.get_running_loop(), None
        for write, began_at in list(self._young.items()):
            if (wait := began_at + SLOW_SECONDS - loop.time()) > 0:
                self._timer = loop.call_later(wait, self._find_slow_ones)
                break
            self._deadlines[write] = self._young.pop(write) + self._patience_seconds
            self._checking = self._checking or asyncio.create_task(self._check())

    async def _check(self) -> None:
        while True:
            if not await self._server_answers():
                for write, deadline in self._deadlines.items():
                    if write.when() is None:
                        write.reschedule(deadline)
            await asyncio.sleep(CHECK_PAUSE_SECONDS)
