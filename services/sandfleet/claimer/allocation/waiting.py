"""What a claim waits with, and what it holds meanwhile.

Thousands of claims wait at once, and `asyncio.Event` and `ExitStack` would each take a kilobyte of every one.
"""

import asyncio
from collections.abc import Awaitable
from contextlib import AbstractContextManager
from typing import Self, TypeVar

T = TypeVar("T")


class Wakeup:
    """An event with one waiter."""

    __slots__ = ("_timer", "_waiter", "is_set")

    def __init__(self) -> None:
        self.is_set = False
        self._waiter: asyncio.Future[None] | None = None
        self._timer: asyncio.TimerHandle | None = None

    def set(self) -> None:
        self.is_set = True
        self.end_wait()

    def clear(self) -> None:
        self.is_set = False

    def wait(self, seconds: float) -> Awaitable[None]:
        """Until it is set, or for that long."""
        loop = asyncio.get_running_loop()
        self._waiter = waiter = loop.create_future()
        if self.is_set:
            self.end_wait()
        else:
            self._timer = loop.call_later(seconds, self.end_wait)
        return waiter

    def end_wait(self) -> None:
        """Also call this once the waiter has been cancelled, or the timer outlives it."""
        if self._timer:
            self._timer.cancel()
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
        self._waiter = self._timer = None


class Holdings:
    """Contexts that are left together, last first. They must neither raise then, nor look at an error."""

    __slots__ = ("_entered",)

    def __init__(self) -> None:
        self._entered: tuple[AbstractContextManager[object], ...] = ()

    def enter_context(self, context: AbstractContextManager[T]) -> T:
        value = context.__enter__()
        self._entered += (context,)
        return value

    def close(self) -> None:
        entered, self._entered = self._entered, ()
        for context in reversed(entered):
            context.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
