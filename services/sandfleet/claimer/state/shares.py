"""Keeps each owner to its share of the streams that all owners write to (G10)."""

import asyncio
import math
from collections import Counter
from typing import NoReturn
from weakref import WeakValueDictionary

import structlog

from sandfleet.bus import Bus, BusError
from sandfleet.bus.streams import StreamInfo, count_messages, keep_newest, stream_info
from sandfleet.runtime.tasks import wait_for_event

# The rest is for records that exist already, and grow as their claims go on.
ROOM_FOR_NEW_RECORDS = 0.9
TYPICAL_BYTES = 1024
TRIM_ABOVE = 0.85
TRIM_TO = 0.75
TRIM_SECONDS = 2
# A look after each such part of the stream is written, so that it cannot fill between two looks.
LOOK_EVERY = 0.05

log = structlog.get_logger()


class RecordShares:
    """For a stream that drops nothing. An owner may take its share of the room that the others leave,
    so there is some left for the next, however many have taken theirs."""

    def __init__(self, bus: Bus, stream: str, share: float) -> None:
        self._bus = bus
        self._stream = stream
        self._room = math.inf
        self._share = share
        self._used = 0
        self._allowed: dict[str, int | None] = {}
        """How many more each may add before it is counted again. None if it has used its share."""
        self._counting: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def observe(self, info: StreamInfo) -> None:
        self._room = info.config["max_bytes"] * ROOM_FOR_NEW_RECORDS
        self._used = info.bytes
        self._allowed.clear()

    async def admits(self, owner: str, its_subjects: str) -> bool:
        """One more record. It asks NATS only once the stream holds enough for anyone to be over."""
        self._used += TYPICAL_BYTES
        if self._used < self._share * self._room:
            return True
        async with self._counting.setdefault(owner, asyncio.Lock()):
            allowed = self._allowed.get(owner, 0)
            if allowed == 0:
                allowed = await self._count_allowed(its_subjects)
            self._allowed[owner] = allowed and allowed - 1
            return allowed is not None

    async def _count_allowed(self, its_subjects: str) -> int | None:
        info = await stream_info(self._bus, self._stream)
        held = await count_messages(self._bus, self._stream, its_subjects) * info.mean_bytes
        left = self._share * (self._room - info.bytes + held) - held
        # Half, since other claimers add records too.
        return int(left / 2 / TYPICAL_BYTES) + 1 if left > 0 else None


class Trimmer:
    """For a stream that drops its oldest messages when it is full. Shortly before that, an owner that
    holds more than its share loses its own oldest."""

    def __init__(self, bus: Bus, stream: str, prefix: str, share: float) -> None:
        self._bus = bus
        self._stream = stream
        self._prefix = prefix
        self._share = share
        self._messages: Counter[str] = Counter()
        self._bytes: Counter[str] = Counter()
        self._bytes_until_look = 0.0
        self._due = asyncio.Event()

    def note(self, owner: str, size: int = 0) -> None:
        """The owner is adding a message. With no size, its messages count as the stream's average."""
        self._messages[owner] += 1
        self._bytes[owner] += size
        self._bytes_until_look -= max(size, TYPICAL_BYTES)
        if self._bytes_until_look < 0:
            self._due.set()

    async def run(self) -> NoReturn:
        while True:
            await wait_for_event(self._due, TRIM_SECONDS)
            self._due.clear()
            sizes = {owner: self._bytes[owner] / count for owner, count in self._messages.most_common()}
            self._messages.clear()
            self._bytes.clear()
            try:
                if sizes:
                    await self._trim(sizes)
            except BusError as error:
                log.info("cannot trim", stream=self._stream, why=str(error))
                await asyncio.sleep(TRIM_SECONDS)

    async def _trim(self, mean_sizes: dict[str, float]) -> None:
        info = await stream_info(self._bus, self._stream)
        limit = info.config["max_bytes"]
        self._bytes_until_look = limit * LOOK_EVERY
        if info.bytes < limit * TRIM_ABOVE:
            return
        for owner, mean_size in mean_sizes.items():
            its_subjects, size = f"{self._prefix}.{owner}.>", mean_size or info.mean_bytes
            count = await count_messages(self._bus, self._stream, its_subjects)
            if (held := min(count * size, info.bytes)) > self._share * info.bytes:
                kept = count * (1 - (info.bytes - limit * TRIM_TO) / held)
                await keep_newest(self._bus, self._stream, its_subjects, max(int(kept), 1))
                return
