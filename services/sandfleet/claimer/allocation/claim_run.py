"""One run of one claim: its record as last read, the locks that it has tried, and its metrics."""

import asyncio
import contextlib
import time

from sandfleet.claimer.model.request import SubmittedClaim
from sandfleet.claimer.parts import Parts
from sandfleet.claimer.state.record_store import Entry, Record
from sandfleet.kube import clock
from sandfleet.messages.replies import ClaimMetrics
from sandfleet.runtime.tasks import wait_for_event


class Progress:
    def __init__(self, parts: Parts, order: SubmittedClaim) -> None:
        self.parts = parts
        self.order = order
        self.entry: Entry[Record] = Entry("")
        self.metrics = ClaimMetrics()
        self.tried: set[str] = set()
        self.lost: set[str] = set()
        """Locks that are known not to be on any sandbox, now or later."""
        self.seated = False
        self.cleanup = contextlib.ExitStack()
        self.wake = asyncio.Event()
        """Set it to make the claim read its record again."""

    @property
    def record(self) -> Record:
        assert self.entry.record
        return self.entry.record

    async def save(self, record: Record, **changes: object) -> None:
        record = record.model_copy(update=changes | {"abandoned": [*record.abandoned, *self.tried]})
        self.entry = await self.parts.records.save(self.entry, record, never_landed=self.lost)

    def take_seat(self, record: Record) -> None:
        if not self.seated:
            self.cleanup.enter_context(self.parts.room.slot(self.order.owner, self.order.size))
            self.seated = True
        record.admitted = True

    async def wait_until(self, moment: float) -> float:
        """Or until it is woken. Returns the seconds that it waited."""
        started = time.monotonic()
        await wait_for_event(self.wake, max(moment - clock.now(), 0.001))
        return time.monotonic() - started

    def emit(self, kind: str, message: str, **about: str) -> None:
        (cluster, namespace, pool), (owner, claim) = self.order.pool_key, self.order.key
        intent = self.entry.record.intent if self.entry.record else None
        where = {"cluster": intent.cluster if intent else cluster, "namespace": namespace, "pool": pool}
        self.parts.runtime.events.emit(kind, message, owner=owner, claim=claim, **where, **about)
