"""One periodic reading that stands in for many tasks' own checks, for as long as it shows nothing new."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, NoReturn, TypeVar

from sandfleet.bus.ticks import until_tick

T = TypeVar("T")


class Survey(Generic[T]):
    """It only wakes tasks, which then check for themselves. `read` returns None if it fails."""

    def __init__(self, read: Callable[[], Awaitable[T | None]], seconds: float) -> None:
        self._read = read
        self._seconds = seconds
        self._waiting: dict[asyncio.Future[None], Callable[[T], bool]] = {}

    async def until(self, is_due: Callable[[T], bool]) -> None:
        """Returns after the first reading that fails, or for which `is_due` holds."""
        due = asyncio.get_running_loop().create_future()
        self._waiting[due] = is_due
        try:
            await due
        finally:
            del self._waiting[due]

    async def run(self) -> NoReturn:
        while True:
            await asyncio.sleep(until_tick(self._seconds))
            if self._waiting:
                reading = await self._read()
                for due, is_due in self._waiting.items():
                    if not due.done() and (reading is None or is_due(reading)):
                        due.set_result(None)
