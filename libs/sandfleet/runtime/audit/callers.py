"""Who sent a request: its subject names the owner, and a voucher may prove which API key that used."""

import asyncio
import contextlib
import math
import time
from collections.abc import Mapping
from contextvars import ContextVar

from sandfleet.bus import Bus, BusError
from sandfleet.messages.actors import OWNER, UNKNOWN, VOUCHER_HEADER, Actor, ActorKind
from sandfleet.runtime.audit.key_directory import SUBJECT, KeyDirectory, voucher_digest

PUBLISHES = (SUBJECT,)
ASK_SECONDS = 2

current_actor: ContextVar[Actor] = ContextVar("actor", default=UNKNOWN)
"""Of the request that this task serves. Other tasks may inherit it, so only a verb's own code reads it."""


def voucher_in(headers: Mapping[str, str] | None) -> str | None:
    return headers.get(VOUCHER_HEADER) if headers else None


class Callers:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._directory = KeyDirectory()
        self._read_at = -math.inf
        self._reading = asyncio.Lock()

    async def actor(self, owner: str, voucher: str | None) -> Actor:
        """A voucher that cannot be verified counts for nothing."""
        if not voucher:
            return OWNER
        named = voucher.partition(".")[0]
        if named not in self._directory.valid:  # It may have been made a moment ago.
            with contextlib.suppress(BusError, TimeoutError):
                async with asyncio.timeout(ASK_SECONDS):
                    await self.keys()
        key, digest = self._directory.valid.get(named), self._directory.vouchers.get(named)
        if key and key.owner == owner and digest == voucher_digest(voucher):
            return Actor(kind=ActorKind.KEY, name=key.name)
        return OWNER

    async def keys(self) -> KeyDirectory:
        """As they are now. All who wait share the next request."""
        asked_at = time.monotonic()
        async with self._reading:
            if self._read_at < asked_at:
                began_at, version = time.monotonic(), self._directory.version.encode()
                if news := await self._bus.request(SUBJECT, version, timeout=ASK_SECONDS):
                    self._directory = KeyDirectory.model_validate_json(news)
                self._read_at = began_at
        return self._directory
