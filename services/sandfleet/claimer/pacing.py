"""A rate limit under which owners take turns."""

import asyncio
import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass


@dataclass(eq=False, slots=True)
class Permit:
    on_grant: Callable[[], None]
    granted: bool = False


class Pacer:
    """A token bucket that holds a second's worth."""

    def __init__(self, per_second: float) -> None:
        self._per_second = per_second
        self._tokens = self._burst = max(per_second, 1)
        self._filled_at = 0.0
        self._lines: OrderedDict[str, OrderedDict[Permit, None]] = OrderedDict()
        self._timer: asyncio.TimerHandle | None = None

    @contextlib.contextmanager
    def queueing(self, owner: str, on_grant: Callable[[], None]) -> Iterator[Permit]:
        permit = Permit(on_grant)
        self._lines.setdefault(owner, OrderedDict())[permit] = None
        self._grant()
        try:
            yield permit
        finally:
            if not permit.granted:
                self._leave(owner, permit)

    def _grant(self) -> None:
        loop = asyncio.get_running_loop()
        self._tokens = min(self._tokens + (loop.time() - self._filled_at) * self._per_second, self._burst)
        self._filled_at = loop.time()
        while self._lines and self._tokens >= 1:
            owner, line = next(iter(self._lines.items()))
            permit = next(iter(line))
            self._lines.move_to_end(owner)
            self._leave(owner, permit)
            self._tokens -= 1
            permit.granted = True
            permit.on_grant()
        if self._timer:
            self._timer.cancel()
        wait = max((1 - self._tokens) / self._per_second, 0.001)
        self._timer = loop.call_later(wait, self._grant) if self._lines else None

    def _leave(self, owner: str, permit: Permit) -> None:
        del self._lines[owner][permit]
        if not self._lines[owner]:
            del self._lines[owner]
