"""The entries of a Secret, as a service that admits callers by them has last read them."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Generic, TypeVar

from sandfleet.kube import KubeError
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.resources.keys.api_keys import CACHED_SECONDS

RECHECK_SECONDS = 2

T = TypeVar("T")


class CachedKeys(Generic[T]):
    """While the hub is down, a key that worked goes on working, since nobody can revoke it (G10)."""

    def __init__(self, read: Callable[[], Awaitable[Mapping[str, T]]]) -> None:
        self._read = read
        self._known: Mapping[str, T] = {}
        self._read_at = -math.inf
        self._could_read = False
        self._reading = asyncio.Lock()

    async def named(self, name: str) -> tuple[str, T] | None:
        """Returns the entry with its name. Raises `unavailable` if it may exist, but cannot be read."""
        return await self._look_up(lambda: name)

    async def starting_with(self, prefix: str) -> tuple[str, T] | None:
        return await self._look_up(lambda: next((n for n in self._known if n.startswith(prefix)), ""))

    async def _look_up(self, pick: Callable[[], str]) -> tuple[str, T] | None:
        # An unknown key may have been made a moment ago.
        await self._read_since(time.monotonic() - (CACHED_SECONDS if pick() in self._known else 0))
        if entry := self._known.get(name := pick()):
            return name, entry
        if not self._could_read:
            raise SandfleetError(Code.UNAVAILABLE, "the key cannot be checked, as Kubernetes does not answer")
        return None

    async def _read_since(self, moment: float) -> None:
        """All who wait share the next read, so strangers cause one at a time."""
        if self._read_at >= moment:
            return
        async with self._reading:
            if self._read_at >= moment:
                return
            began = time.monotonic()
            try:
                async with asyncio.timeout(RECHECK_SECONDS if self._known else None):
                    self._known = await self._read()
                self._read_at, self._could_read = began, True
            except (KubeError, TimeoutError):
                self._read_at, self._could_read = time.monotonic(), False
