"""Stores facts in the background, so that no claim waits for them."""

import asyncio
import contextlib
from collections import Counter as Tally
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple, NoReturn

from prometheus_client import Counter

from sandfleet.bus import Bus, BusError, SequenceConflict
from sandfleet.bus.streams import last_message
from sandfleet.claimer.reports.facts import WHOLE, BatchKey, Head, Kind
from sandfleet.claimer.reports.losses import StreamLosses
from sandfleet.claimer.state.shares import Trimmer
from sandfleet.messages.base import Model
from sandfleet.messages.subjects import REPORTS_STREAM
from sandfleet.runtime.tasks import for_each, race, wait_for_event

MAX_UNSTORED = 100_000
MAX_UNSTORED_PER_OWNER = 50_000
MAX_NAMESPACES = 16
AT_ONCE = 128
HEADS_AT_ONCE = 16
HEAD_SECONDS = 1
RETRY_SECONDS = 0.5

DROPPED = Counter("sandfleet_report_facts_dropped", "Facts for reports that were lost while NATS took none.")


class _Unstored(NamedTuple):
    owner: str
    body: bytes
    is_first_kept: bool


@dataclass
class _Change:
    """What a batch's head has yet to learn."""

    since: float
    namespaces: set[str] = field(default_factory=set)
    has_dropped: bool = False


class Journal:
    """Every claimer may note the same fact, so each is either the same from all, or the first stands."""

    def __init__(self, bus: Bus, trimmer: Trimmer, losses: StreamLosses, now: Callable[[], float]) -> None:
        self._bus = bus
        self._trimmer = trimmer
        self._losses = losses
        self._now = now
        self._unstored: dict[str, _Unstored] = {}
        self._counts: Tally[str] = Tally()
        self._changes: dict[BatchKey, _Change] = {}
        self._has_facts, self._has_changes = asyncio.Event(), asyncio.Event()
        self.is_failing = False
        self._rounds: list[asyncio.Event] = []
        """Each is set once all that was noted before it has been stored."""

    def note(
        self,
        batch: BatchKey,
        claim: str,
        part: str,
        fact: Model,
        namespace: str | None,
        *,
        replace: bool = False,
    ) -> None:
        """The first fact under this `part` stands, unless this one is to `replace` it."""
        is_full = len(self._unstored) >= MAX_UNSTORED or self._counts[batch.owner] >= MAX_UNSTORED_PER_OWNER
        if batch not in self._changes and len(self._changes) < MAX_UNSTORED:
            self._changes[batch] = _Change(self._now())
            self._add(batch, WHOLE, Kind.BEGIN, b"{}", replace=False)
            self._has_changes.set()
        change = self._changes.get(batch)
        if change and namespace:
            change.namespaces.add(namespace)
        if not is_full:
            self._add(batch, claim, part, fact.encode(), replace=replace)
            return
        DROPPED.inc()
        if change:
            change.has_dropped = True

    async def flush(self, seconds: float) -> bool:
        """Whether all that was noted so far has been stored in time."""
        if not self._unstored:
            return True
        self._rounds.append(stored := asyncio.Event())
        try:
            return await wait_for_event(stored, seconds)
        finally:
            with contextlib.suppress(ValueError):
                self._rounds.remove(stored)

    async def store_heads(self, owner: str | None = None) -> None:
        batches = [batch for batch in self._changes if owner in (None, batch.owner)]
        await for_each(batches, self._store_head, at_once=HEADS_AT_ONCE)

    async def run(self) -> None:
        try:
            await race(self._keep_storing(), self._keep_heads())
        finally:
            with contextlib.suppress(BusError, TimeoutError):
                async with asyncio.timeout(HEAD_SECONDS):
                    await self._store_facts()
                    await self.store_heads()

    def _add(self, batch: BatchKey, claim: str, part: str, body: bytes, *, replace: bool) -> None:
        subject = batch.subject(claim, part)
        if (is_new := subject not in self._unstored) or replace:
            self._unstored[subject] = _Unstored(batch.owner, body, not replace)
            self._counts[batch.owner] += is_new
            self._has_facts.set()

    async def _keep_storing(self) -> NoReturn:
        while True:
            await self._has_facts.wait()
            rounds = list(self._rounds)
            try:
                await self._store_facts()
            except BusError:
                self.is_failing = True
                await asyncio.sleep(RETRY_SECONDS)
                continue
            self.is_failing = False
            if not self._unstored:
                self._has_facts.clear()
                rounds = self._rounds
            for stored in rounds:
                stored.set()

    async def _store_facts(self) -> None:
        """Those that are there now, in order."""
        subjects = iter(list(self._unstored))
        while some := list(islice(subjects, AT_ONCE)):
            await for_each(some, self._store, at_once=AT_ONCE)

    async def _store(self, subject: str) -> None:
        fact = self._unstored[subject]
        with contextlib.suppress(SequenceConflict):
            await self._bus.publish_acked(subject, fact.body, after=0 if fact.is_first_kept else None)
            self._trimmer.note(fact.owner)
        if self._unstored[subject] is fact:
            del self._unstored[subject]
            self._counts[fact.owner] -= 1
            if not self._counts[fact.owner]:
                del self._counts[fact.owner]

    async def _keep_heads(self) -> NoReturn:
        while True:
            await self._has_changes.wait()
            await asyncio.sleep(HEAD_SECONDS)
            with contextlib.suppress(BusError):
                if await self.flush(HEAD_SECONDS):
                    await self.store_heads()
                    await self._losses.checkpoint()
            if not self._changes:
                self._has_changes.clear()

    async def _store_head(self, batch: BatchKey) -> None:
        begin = batch.subject(WHOLE, Kind.BEGIN)
        if begin in self._unstored or (change := self._changes.pop(batch, None)) is None:
            return None
        try:
            while True:
                with contextlib.suppress(SequenceConflict):
                    return await self._merge(batch, change)
        except BaseException:
            if later := self._changes.get(batch):
                change.namespaces |= later.namespaces
                change.has_dropped |= later.has_dropped
            self._changes[batch] = change
            self._has_changes.set()
            raise

    async def _merge(self, batch: BatchKey, change: _Change) -> None:
        subject = batch.subject(WHOLE, Kind.HEAD)
        if stored := await last_message(self._bus, REPORTS_STREAM, subject):
            head = Head.model_validate_json(stored.body)
        else:
            begin = await last_message(self._bus, REPORTS_STREAM, batch.subject(WHOLE, Kind.BEGIN))
            head = Head(
                begin=begin.sequence if begin else 0, started_at=change.since, updated_at=0, namespaces=[]
            )
        head.started_at, head.updated_at = min(head.started_at, change.since), self._now()
        head.namespaces = list(dict.fromkeys([*head.namespaces, *sorted(change.namespaces)]))[:MAX_NAMESPACES]
        head.has_dropped |= change.has_dropped
        await self._bus.publish_acked(subject, head.encode(), after=stored.sequence if stored else 0)
