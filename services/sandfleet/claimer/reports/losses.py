"""Tells when NATS has lost reports: their whole stream, or its latest writes."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import NamedTuple

from sandfleet.bus import Bus
from sandfleet.bus.streams import last_message, next_message, stream_info
from sandfleet.claimer.reports.facts import WHOLE, BatchKey
from sandfleet.kube import Conflict, Kube, KubeError
from sandfleet.kube.resource import CONFIG_MAPS
from sandfleet.messages.base import format_time, parse_time
from sandfleet.messages.subjects import NOBODY, REPORTS, REPORTS_STREAM

REPORTS_CONFIG_MAP = "sandfleet-reports"
CHECKPOINT_SUBJECT = BatchKey(NOBODY, NOBODY).subject(WHOLE, "checkpoint")
_FIRST, _CHECKPOINT, _LOST = "firstStreamCreatedAt", "checkpoint", "writesLostAt"
# The servers of a cluster each have their own time for one stream.
SAME_STREAM_SECONDS = 1
HUB_SECONDS = 1.5


class _Checkpoint(NamedTuple):
    stream_created_at: float
    sequence: int


class StreamLosses:
    """A ConfigMap names the first stream that held a report. Any later one has replaced it.

    It also names the last checkpoint, a message that follows the facts. The next is written only over that
    one, so no later write can hide that the stream has gone back.
    """

    def __init__(self, bus: Bus, hub: Kube, namespace: str, now: Callable[[], float]) -> None:
        self._bus = bus
        self._hub = hub
        self._namespace = namespace
        self._now = now
        self._first: float | None = None
        self._writes_lost_at = 0.0

    async def lost_at(self) -> float | None:
        """The time of the last loss that is known. Reports from before it may be missing."""
        created = (await stream_info(self._bus, REPORTS_STREAM)).created
        with contextlib.suppress(KubeError, TimeoutError):
            async with asyncio.timeout(HUB_SECONDS if self._first else None):
                await self._check(created)
        present = parse_time(created) or 0
        replaced_at = present if self._first and present > self._first + SAME_STREAM_SECONDS else 0
        return max(replaced_at, self._writes_lost_at) or None

    async def checkpoint(self) -> None:
        """From now on, it shows if NATS loses what it has stored so far. Raises `BusError`."""
        created = (await stream_info(self._bus, REPORTS_STREAM)).created
        with contextlib.suppress(KubeError, TimeoutError):
            async with asyncio.timeout(HUB_SECONDS):
                last = await self._check(created)
                sequence = await self._bus.publish_acked(CHECKPOINT_SUBJECT, b"{}", after=last)
                await self._write({_CHECKPOINT: f"{created} {sequence}"})

    async def _check(self, created: str) -> int:
        """Notes a loss of writes. Returns the sequence of the stream's checkpoint."""
        data = await self._read(created)  # First, so that the stream cannot be the older of the two.
        self._first = parse_time(data.get(_FIRST))
        self._writes_lost_at = max(self._writes_lost_at, parse_time(data.get(_LOST)) or 0)
        stream, _, sequence = data.get(_CHECKPOINT, "").partition(" ")
        known = _Checkpoint(parse_time(stream) or 0, int(sequence) if sequence.isdecimal() else 0)
        present = await self._last_checkpoint()
        if present < known.sequence and await self._has_lost(known, parse_time(created) or 0):
            lost_at = format_time(self._now())
            self._writes_lost_at = parse_time(lost_at) or 0
            await self._write({_LOST: lost_at, _CHECKPOINT: None})
        return present

    async def _has_lost(self, known: _Checkpoint, created_at: float) -> bool:
        """A checkpoint also goes with its stream, or with its age, but then so has all before it."""
        if created_at > known.stream_created_at + SAME_STREAM_SECONDS:
            return False
        if (await stream_info(self._bus, REPORTS_STREAM)).last_sequence < known.sequence:
            return True
        oldest = await next_message(self._bus, REPORTS_STREAM, f"{REPORTS}.>", 0)
        has_older = oldest is not None and oldest.sequence <= known.sequence
        # Asked again, since a stream without a leader seems to have no message.
        return has_older and await self._last_checkpoint() < known.sequence

    async def _last_checkpoint(self) -> int:
        stored = await last_message(self._bus, REPORTS_STREAM, CHECKPOINT_SUBJECT)
        return stored.sequence if stored else 0

    async def _read(self, created: str) -> dict[str, str]:
        found = await self._hub.get(CONFIG_MAPS, self._namespace, REPORTS_CONFIG_MAP)
        if found is None:
            meta = {"namespace": self._namespace, "name": REPORTS_CONFIG_MAP}
            with contextlib.suppress(Conflict):
                found = await self._hub.create(CONFIG_MAPS, {"metadata": meta, "data": {_FIRST: created}})
        return dict((found or {}).get("data", {}))

    async def _write(self, data: dict[str, str | None]) -> None:
        await self._hub.patch(CONFIG_MAPS, self._namespace, REPORTS_CONFIG_MAP, {"data": data})
