"""A rate limit under which owners take turns."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from sandfleet.runtime.round_robin import RoundRobin


@dataclass(eq=False, slots=True)
class Grant:
    """An owner's request for one token, which is `granted` when its turn comes."""

    owner: str
    on_grant: Callable[[], None]
    granted: bool = False


class FairRateLimiter:
    """A token bucket that holds a second's worth."""

    def __init__(self, per_second: float) -> None:
        self._per_second = per_second
        self._tokens = self._burst = max(per_second, 1)
        self._filled_at = 0.0
        self._waiting: RoundRobin[Grant] = RoundRobin(lambda grant: grant.owner)
        self._timer: asyncio.TimerHandle | None = None

    @contextlib.contextmanager
    def queueing(self, owner: str, on_grant: Callable[[], None]) -> Iterator[Grant]:
        grant = Grant(owner, on_grant)
        self._waiting.add(grant)
        self._grant()
        try:
            yield grant
        finally:
            self._waiting.discard(grant)

    def _grant(self) -> None:
        loop = asyncio.get_running_loop()
        self._tokens = min(self._tokens + (loop.time() - self._filled_at) * self._per_second, self._burst)
        self._filled_at = loop.time()
        while self._waiting and self._tokens >= 1:
            grant = self._waiting.take()
            self._tokens -= 1
            grant.granted = True
            grant.on_grant()
        if self._timer:
            self._timer.cancel()
        wait = max((1 - self._tokens) / self._per_second, 0.001)
        self._timer = loop.call_later(wait, self._grant) if self._waiting else None
