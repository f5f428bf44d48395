"""Trying a call to an agent again while the way to it is broken, as when a gateway restarts."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from sandfleet.messages.errors import Code, SandfleetError

RECONNECT_SECONDS = 120
FIRST_PAUSE_SECONDS = 0.05
LONGEST_PAUSE_SECONDS = 1

T = TypeVar("T")


class Retries:
    """One outage, which may last `seconds` from its first failure."""

    def __init__(self, seconds: float = RECONNECT_SECONDS) -> None:
        self._seconds = seconds
        self._give_up_at: float | None = None
        self._pause = FIRST_PAUSE_SECONDS

    async def pause_after(self, error: SandfleetError) -> None:
        """Raises `error` if it is a real answer, or if the time is up."""
        # A gateway that has just come back may be full of others' retries, or may still lack the route.
        is_recovering = self._give_up_at is not None and (
            error.code == Code.OVERLOADED
            or (error.code == Code.WRONG_STATE and error.message.endswith("was not found"))
        )
        self._give_up_at = self._give_up_at or time.monotonic() + self._seconds
        is_broken = error.code in (Code.UNAVAILABLE, Code.TIMEOUT)
        if not (is_broken or is_recovering) or time.monotonic() >= self._give_up_at:
            raise error
        await asyncio.sleep(self._pause)
        self._pause = min(2 * self._pause, LONGEST_PAUSE_SECONDS)

    async def call(self, attempt: Callable[[], Awaitable[T]]) -> T:
        while True:
            try:
                return await attempt()
            except SandfleetError as error:
                await self.pause_after(error)
