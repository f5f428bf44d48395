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
        self._checking: asyncio.Task[None] | None = None

    @contextmanager
    def watching(self, write: asyncio.Timeout) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        timer = loop.call_later(SLOW_SECONDS, self._add, write, loop.time() + self._patience_seconds)
        try:
            yield
        finally:
            timer.cancel()
            self._deadlines.pop(write, None)
            if self._checking and not self._deadlines:
                self._checking.cancel()
                self._checking = None

    def _add(self, write: asyncio.Timeout, deadline: float) -> None:
        self._deadlines[write] = deadline
        self._checking = self._checking or asyncio.create_task(self._check())

    async def _check(self) -> None:
        while True:
            if not await self._server_answers():
                for write, deadline in self._deadlines.items():
                    if write.when() is None:
                        write.reschedule(deadline)
            await asyncio.sleep(CHECK_PAUSE_SECONDS)
