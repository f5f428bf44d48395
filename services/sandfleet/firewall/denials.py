"""The latest denials, counted by destination."""

import asyncio
import time
from dataclasses import dataclass
from typing import NamedTuple

from sandfleet.egress import wire

MAX_DESTINATIONS = 256
MAX_HOST_LENGTH = 253


class _Destination(NamedTuple):
    protocol: str
    source: str
    host: str | None
    address: str | None
    port: int | None


@dataclass(slots=True)
class _Count:
    total: int = 0
    unreported: int = 0
    last_at: float = 0


class DenialLog:
    """When it is full, the destination that was denied longest ago makes room."""

    def __init__(self) -> None:
        self._counts: dict[_Destination, _Count] = {}
        self._dropped = _Count()
        self.has_unreported = asyncio.Event()

    def record(
        self,
        protocol: str,
        source: str,
        *,
        host: str | None = None,
        address: str | None = None,
        port: int | None = None,
    ) -> None:
        if host is not None:
            host = "".join(each if "!" <= each <= "~" else "?" for each in host[:MAX_HOST_LENGTH])
        destination = _Destination(protocol, source, host, address, port)
        count = self._counts.pop(destination, None) or _Count()
        self._counts[destination] = _Count(count.total + 1, count.unreported + 1, time.monotonic())
        if len(self._counts) > MAX_DESTINATIONS:
            oldest = self._counts.pop(next(iter(self._counts)))
            self._dropped.total += oldest.total
            self._dropped.unreported += oldest.unreported
        self.has_unreported.set()

    def record_dropped(self, count: int) -> None:
        """Denials of which only the number is known."""
        self._dropped.total += count
        self._dropped.unreported += count

    def read(self, *, unreported: bool) -> wire.Denials:
        """The oldest first. With `unreported`, only what no such read gave before."""
        now, denials = time.monotonic(), []
        for (protocol, source, host, address, port), count in self._counts.items():
            if number := count.unreported if unreported else count.total:
                age = round(now - count.last_at, 3)
                denial = wire.Denial(protocol=protocol, source=source, count=number, ageSeconds=age)
                if host is not None:
                    denial["host"] = host
                if address is not None:
                    denial["address"] = address
                if port is not None:
                    denial["port"] = port
                denials.append(denial)
        dropped = self._dropped.unreported if unreported else self._dropped.total
        if unreported:
            for count in (*self._counts.values(), self._dropped):
                count.unreported = 0
            self.has_unreported.clear()
        return {"denials": denials, "dropped": dropped}
