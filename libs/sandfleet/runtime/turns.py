"""A limit on jobs at once, within which owners take turns."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator

from sandfleet.messages.errors import Code, SandfleetError

WAIT_SECONDS = 600
MAX_WAITING_PER_OWNER = 1000


class Turns:
    """A free place goes to the owner that has the fewest. Given two places, no owner takes them all."""

    def __init__(
        self, what: str, at_once: int, per_owner: int | None = None, wait_seconds: float = WAIT_SECONDS
    ) -> None:
        self._what = what
        self._wait_seconds = wait_seconds
        self._at_once = at_once
        self._per_owner = min(per_owner or at_once, max(1, at_once * 3 // 4))
        self._running: Counter[str] = Counter()
        self._waiting: dict[str, list[asyncio.Event]] = {}

    def waiting(self) -> int:
        return sum(map(len, self._waiting.values()))

    def running(self) -> int:
        return self._running.total()

    def is_free_for(self, owner: str) -> bool:
        return self.running() < self._at_once and self._running[owner] < self._per_owner

    @contextlib.asynccontextmanager
    async def turn(self, owner: str) -> AsyncIterator[None]:
        if len(self._waiting.get(owner, ())) >= MAX_WAITING_PER_OWNER:
            raise SandfleetError(Code.OVERLOADED, f"{owner} has {MAX_WAITING_PER_OWNER} {self._what} waiting")
        given = asyncio.Event()
        self._waiting.setdefault(owner, []).append(given)
        try:
            self._give()
            try:
                async with asyncio.timeout(self._wait_seconds):
                    await given.wait()
            except TimeoutError:
                problem = f"other {self._what} left it no turn for {self._wait_seconds:g} s"
                raise SandfleetError(Code.OVERLOADED, problem) from None
            yield
        finally:
            if given.is_set():
                self._running -= Counter([owner])
            else:
                self._waiting[owner].remove(given)
                if not self._waiting[owner]:
                    del self._waiting[owner]
            self._give()

    def _give(self) -> None:
        while self._waiting and self._running.total() < self._at_once:
            owner = min(self._waiting, key=self._running.__getitem__)
            if self._running[owner] >= self._per_owner:
                return
            first, *rest = self._waiting.pop(owner)
            if rest:  # Behind the other owners.
                self._waiting[owner] = rest
            self._running[owner] += 1
            first.set()
