"""Stores audit events. Each has a subject of its own, which takes one message, so a repeat adds nothing."""

import asyncio
import contextlib
import hashlib
from collections.abc import Mapping
from datetime import UTC, datetime
from itertools import islice
from typing import NamedTuple, NoReturn

from prometheus_client import Gauge

from sandfleet.bus import Bus, BusError, SequenceConflict
from sandfleet.messages import subjects
from sandfleet.messages.actors import Actor
from sandfleet.messages.event_types import Act, Severity
from sandfleet.runtime.signals import Signal
from sandfleet.runtime.tasks import wait_for_event
from sandfleet.runtime.telemetry.event_stream import encode_event, owner_token

PUBLISHES = (f"{subjects.AUDIT}.>",)
OUTBOX_SIZE = 50_000
REMEMBERED = 10_000
BATCH = 256
GATHER_SECONDS = 0.02
RETRY_SECONDS = 0.5
WAIT_SECONDS = 2
# A further token, which puts a subject outside `share_of` its owner.
ADMINISTRATIVE = "admin"
_OF_KEYS = (Act.KEY_CREATED, Act.KEY_REVOKED)
_OF_POLICIES = (Act.POLICY_CREATED, Act.POLICY_CHANGED, Act.POLICY_DELETED)

UNSTORED = Gauge("sandfleet_audit_events_unstored", "Audit events that wait because NATS does not take them.")


def audit_subject(owner: str | None, namespace: str, sandbox: str, name: str) -> str:
    return (
        f"{subjects.AUDIT}.{owner_token(owner)}.{subjects.token(namespace)}.{subjects.token(sandbox)}.{name}"
    )


def share_of(owner: str) -> str:
    """The filter of the events that count towards an owner's share."""
    return f"{subjects.AUDIT}.{owner}.*.*.*"


class Entry(NamedTuple):
    """An audit event. Whoever knows of the act must arrive at the same subject."""

    name: str
    """One subject token, which tells it from the others of its owner, namespace and sandbox."""
    act: str
    actor: Actor
    at: float
    message: str
    about: Mapping[str, str | list[str] | None]

    @property
    def owner(self) -> str:
        return owner_token(self._text("owner"))

    @property
    def subject(self) -> str:
        own = audit_subject(self._text("owner"), self._text("namespace"), self._text("sandbox"), self.name)
        return f"{own}.{ADMINISTRATIVE}" if self.is_administrative else own

    @property
    def is_administrative(self) -> bool:
        """No owner can cause it, so none may push it out."""
        return self.act in _OF_KEYS or (self.act in _OF_POLICIES and not self._text("namespace"))

    def _text(self, field: str) -> str:
        return str(self.about.get(field) or "")


class AuditLog:
    """Its outbox is only the quick way. What a process loses with it is made again from its source."""

    def __init__(self, bus: Bus, service: str) -> None:
        self._bus = bus
        self._service = service
        self._outbox: dict[str, Entry] = {}
        self._stored: dict[str, None] = {}
        self._pending = asyncio.Event()
        self._round = asyncio.Event()
        """Set when the present batch has been tried."""
        self._is_failing = False
        self.grew: Signal[[str]] = Signal()
        """With the owner of an event that is new to its share."""
        self.overflowed: Signal[[]] = Signal()
        UNSTORED.set_function(lambda: len(self._outbox) if self._is_failing else 0)

    def add(self, entry: Entry) -> None:
        """Stores it soon. Of several with one subject, the first counts."""
        if (subject := entry.subject) in self._stored:
            return
        if len(self._outbox) >= OUTBOX_SIZE:
            self.overflowed.emit()
            return
        self._outbox.setdefault(subject, entry)
        self._pending.set()

    def has_stored(self, subject: str) -> bool:
        """As far as this process knows."""
        return subject in self._stored

    def is_waiting(self, subject: str) -> bool:
        return subject in self._outbox

    def forget(self) -> None:
        """For when NATS may have lost the stream."""
        self._stored.clear()

    async def catch_up(self) -> None:
        """Waits for what was added so far, but not while NATS refuses it."""
        for _ in range(-(-len(self._outbox) // BATCH) + 1):
            if not self._outbox or self._is_failing or not await wait_for_event(self._round, WAIT_SECONDS):
                return

    async def store(self, entry: Entry) -> None:
        """Returns once it is stored, or raises `BusError`."""
        await self._store(entry.subject, entry)

    async def run(self) -> NoReturn:
        try:
            while True:
                await self._pending.wait()
                await asyncio.sleep(RETRY_SECONDS if self._is_failing else GATHER_SECONDS)
                await self._flush()
        finally:
            await self._flush()

    async def _flush(self) -> None:
        while self._outbox:
            batch = list(islice(self._outbox.items(), BATCH))
            self._is_failing = not all(await asyncio.gather(*(self._send(*each) for each in batch)))
            tried, self._round = self._round, asyncio.Event()
            tried.set()
            if self._is_failing:
                return
            if len(batch) < BATCH:
                break
        if not self._outbox:
            self._pending.clear()

    async def _send(self, subject: str, entry: Entry) -> bool:
        with contextlib.suppress(BusError):
            await self._store(subject, entry)
            del self._outbox[subject]
            return True
        return False

    async def _store(self, subject: str, entry: Entry) -> None:
        event_id, at = (
            hashlib.sha256(subject.encode()).hexdigest()[:32],
            datetime.fromtimestamp(entry.at, UTC),
        )
        about = {**entry.about, "actor": entry.actor.plain()}
        body = encode_event(
            event_id, self._service, f"audit.{entry.act}", Severity.INFO, at, entry.message, about
        )
        with contextlib.suppress(SequenceConflict):
            await self._bus.publish_acked(subject, body, after=0)
            if not entry.is_administrative:
                self.grew.emit(entry.owner)
        self._stored[subject] = None
        if len(self._stored) > REMEMBERED:
            self._stored = dict.fromkeys(islice(self._stored, REMEMBERED // 2, None))
