"""Keeps each owner to its share of the audit stream, at the cost of its own oldest events alone."""

import asyncio
from collections import Counter
from typing import NoReturn

import structlog
from prometheus_client import Counter as MetricCounter

from sandfleet.bus import Bus, BusError
from sandfleet.bus.streams import count_messages, keep_newest, stream_info
from sandfleet.messages.subjects import AUDIT_STREAM
from sandfleet.runtime.audit.log import share_of
from sandfleet.runtime.tasks import wait_for_event

# The rest is for what arrives between two looks.
ROOM = 0.9
ALWAYS_KEPT = 100
LOOK_SECONDS = 2
LOOK_AFTER_EVENTS = 100

REPLACED = MetricCounter(
    "sandfleet_audit_events_replaced", "Audit events that gave way to newer ones of an owner over its share."
)

log = structlog.get_logger()


def events_to_keep(held: int, added: int, others: int, room: int, share: float) -> int:
    """An owner over its share stops growing, but never shrinks because others have grown."""
    return max(int(share * (room - others)), held - added, ALWAYS_KEPT)


class AuditShares:
    """The stream refuses events when it is full, so nothing else ever removes one before its time."""

    def __init__(self, bus: Bus, share: float) -> None:
        self._bus = bus
        self._share = share
        self._added: Counter[str] = Counter()
        self._until_look = LOOK_AFTER_EVENTS
        self._due = asyncio.Event()

    def note(self, owner: str) -> None:
        self._added[owner] += 1
        self._until_look -= 1
        if self._until_look < 0:
            self._due.set()

    async def run(self) -> NoReturn:
        while True:
            await wait_for_event(self._due, LOOK_SECONDS)
            self._due.clear()
            try:
                if self._added:
                    await self._trim()
            except BusError as error:
                log.info("cannot trim", stream=AUDIT_STREAM, why=str(error))
                await asyncio.sleep(LOOK_SECONDS)

    async def _trim(self) -> None:
        info = await stream_info(self._bus, AUDIT_STREAM)
        room = int(info.config["max_bytes"] * ROOM / max(info.mean_bytes, 1))
        self._until_look = max(LOOK_AFTER_EVENTS, room // 50)
        if info.messages <= self._share * room:
            self._added.clear()
            return
        for owner in list(self._added):
            its_subjects = share_of(owner)
            held = await count_messages(self._bus, AUDIT_STREAM, its_subjects)
            kept = events_to_keep(held, self._added[owner], max(info.messages - held, 0), room, self._share)
            if kept < held:
                await keep_newest(self._bus, AUDIT_STREAM, its_subjects, kept)
                REPLACED.inc(held - kept)
            del self._added[owner]
