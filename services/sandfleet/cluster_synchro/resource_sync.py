"""Carries one resource of one cluster from its stream into the inventory."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import orjson
import structlog

from sandfleet.bus import Bus, BusError, Delivery, StreamReader
from sandfleet.bus.survey import Survey
from sandfleet.bus.ticks import until_tick
from sandfleet.cluster_synchro import metrics
from sandfleet.cluster_synchro.backlog import Backlog
from sandfleet.inventory.model import InventoryError, ResourceType
from sandfleet.messages.internal import Beat, WatchReport
from sandfleet.runtime.backoff import backoff_seconds
from sandfleet.runtime.caching.following import Following
from sandfleet.runtime.caching.watch_client import HEARTBEAT_SECONDS, MAX_QUIET_SECONDS, Watch
from sandfleet.runtime.tasks import race

if TYPE_CHECKING:
    from sandfleet.inventory.store import SourceWriter

NEEDED_BY = "inventory"
PARTIAL_ANNOTATION = "sandfleet.io/partial"
FIRST_PAUSE_SECONDS = 0.02
MAX_PAUSE_SECONDS = 5
# The watcher takes a moment to connect, or to restart, and that is no failure.
WATCHER_GRACE_SECONDS = 5

log = structlog.get_logger()


class Fault(NamedTuple):
    """Why a cluster or a resource is not being synced."""

    reason: str
    message: str


@dataclass(frozen=True)
class Shared:
    """What spares each idle sync its own requests to the watcher and to the database."""

    following: Following
    fences: Survey[set[tuple[object, ...]]]


class ResourceSync:
    """It never resumes. Each start replays the stream, stores what differs and removes what was not there,
    so it converges whatever the stream or the database has lost, and however long it was away."""

    def __init__(
        self,
        bus: Bus,
        shared: Shared,
        cluster: str,
        type_: ResourceType,
        open_source: Callable[[ResourceType], Awaitable["SourceWriter"]],
        on_change: Callable[["ResourceSync"], None],
    ) -> None:
        self.type = type_
        self.is_synced = False
        """The replay is complete, and from here on it follows."""
        self.fault: Fault | None = None
        self._bus = bus
        self._shared = shared
        self._cluster = cluster
        self._watch = Watch(bus, cluster, type_.resource, by=NEEDED_BY)
        self._open_source = open_source
        self._on_change = on_change
        self._current_at = self._heard_at = time.monotonic()
        self._failures = 0
        self._writing = asyncio.Lock()
        self._backlog = Backlog()
        self._seen: set[int] | None = None
        """During a replay, a hash of each object's place."""
        metrics.FAILURES.labels(cluster)  # A rate misses the step with which a series begins.

    @property
    def lag_seconds(self) -> float:
        """Since it last knew that it had stored everything, less the time between two such checks."""
        return max(time.monotonic() - self._current_at - HEARTBEAT_SECONDS, 0)

    async def run(self) -> NoReturn:
        while True:
            try:
                await self._replay_and_follow()
            except BusError as error:
                self._note_silence(error)
            except InventoryError as error:
                metrics.FAILURES.labels(self._cluster).inc()
                self._set(False, Fault("StorageFailed", str(error)))
            except Exception as error:  # One resource must not stop the others.
                log.exception(
                    "sync failed unexpectedly", cluster=self._cluster, resource=str(self.type.resource)
                )
                self._set(False, Fault("InternalError", type(error).__name__))
            self._set(False, self.fault)
            pause = backoff_seconds(self._failures, first=FIRST_PAUSE_SECONDS, longest=MAX_PAUSE_SECONDS)
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            self._failures += 1

    async def _replay_and_follow(self) -> None:
        """Returns when the watcher starts a new epoch, in which it may have missed deletions."""
        report = await self._renew()
        if not report.epoch:
            self._note_report(report)
            return
        writer = await self._open_source(self.type)
        self._backlog, self._seen, watch = Backlog(), set(), self._watch
        async with StreamReader(
            self._bus,
            watch.stream,
            watch.subject_filter,
            self._receive,
            room=self._backlog.room,
            slots=self._shared.following.slots(self._cluster),
            rests=True,
        ) as feed:
            await race(self._store(writer), self._supervise(feed, writer, report))

    def _receive(self, delivery: Delivery) -> None:
        try:
            message = orjson.loads(delivery.body)
            obj, meta = message["object"], message["object"]["metadata"]
            place, is_put = (str(meta.get("namespace", "")), str(meta["name"])), message["type"] != "delete"
            if is_put and message.get("partial"):
                meta["annotations"] = (meta.get("annotations") or {}) | {PARTIAL_ANNOTATION: "true"}
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            log.warning("skipped an unreadable object", subject=delivery.subject, error=type(error).__name__)
            return
        if self._seen is not None and is_put:
            self._seen.add(hash(place))
        self._backlog.add(place, obj if is_put else None, delivery.sequence, len(delivery.body))

    async def _store(self, writer: "SourceWriter") -> NoReturn:
        resource = str(self.type.resource)
        puts, deletes = (metrics.WRITES.labels(self._cluster, resource, type_) for type_ in ("put", "delete"))
        while True:
            batch = await self._backlog.take()
            async with self._writing:
                with metrics.COMMIT.time():
                    await writer.write(batch.puts, batch.deletes, batch.position)
            self._backlog.note_stored(batch)
            puts.inc(len(batch.puts))
            deletes.inc(len(batch.deletes))

    async def _supervise(self, feed: StreamReader, writer: "SourceWriter", report: WatchReport) -> None:
        epoch, asked_at, started = report.epoch, time.monotonic(), time.monotonic()
        while report.epoch == epoch:
            if report.listed and await self._catch_up(feed, writer, report):
                if report.heard_seconds_ago > MAX_QUIET_SECONDS:
                    # The watch has stalled, and may have missed anything since its last word.
                    self._current_at = asked_at - report.heard_seconds_ago
                elif not report.error:
                    self._current_at, self._failures = asked_at, 0
            self._note_report(report)
            if self.is_synced and not self.fault:
                await self._rest(feed, writer, epoch)
            else:
                # While the first list runs, look often enough that the wait adds little to it.
                soon = max((time.monotonic() - started) / 20, FIRST_PAUSE_SECONDS)
                beat = until_tick(HEARTBEAT_SECONDS)
                await feed.follow_for(beat if self.is_synced else min(soon, beat))
            asked_at, report = await self._renew_until_answered(feed)

    async def _rest(self, feed: StreamReader, writer: "SourceWriter", epoch: str) -> None:
        """Until a heartbeat or the database shows anything but that all is stored."""

        def on_beat(asked_at: float, beat: Beat) -> bool:
            self._heard_at = asked_at
            is_stored = beat.epoch == epoch and feed.position >= beat.sequence and self._backlog.is_flushed
            if is_current := is_stored and beat.heard_seconds_ago <= MAX_QUIET_SECONDS:
                self._current_at = asked_at
            return is_current

        moved = asyncio.create_task(self._shared.fences.until(lambda fences: not writer.is_among(fences)))
        ended = self._shared.following.heartbeats.listen(self._watch.key, on_beat)
        moved.add_done_callback(lambda _: ended.cancel())
        try:
            await feed.follow_until(ended)
        finally:
            moved.cancel()

    async def _catch_up(self, feed: StreamReader, writer: "SourceWriter", report: WatchReport) -> bool:
        if report.stream_created != feed.stream_created:
            raise BusError(f"the watcher has yet to refill {self._watch.stream}")
        if self._seen is not None:
            await feed.catch_up()
        if not await feed.reach(report.sequence, HEARTBEAT_SECONDS):
            return False
        await self._backlog.flushed()
        async with self._writing:
            if (seen := self._seen) is None:
                await writer.verify()  # Or a wiped database would go unnoticed until the next change.
            else:
                removed = await writer.sweep(lambda namespace, name: hash((namespace, name)) in seen)
                metrics.WRITES.labels(self._cluster, str(self.type.resource), "delete").inc(removed)
                self._seen = None
        return True

    async def _renew(self) -> WatchReport:
        report = await self._watch.renew()
        self._heard_at = time.monotonic()
        return report

    async def _renew_until_answered(self, feed: StreamReader) -> tuple[float, WatchReport]:
        while True:
            try:
                return time.monotonic(), await self._renew()
            except BusError as error:
                self._note_silence(error)
                await feed.follow_for(HEARTBEAT_SECONDS / 4)

    def _note_report(self, report: WatchReport) -> None:
        is_synced = report.listed and self._seen is None
        if report.error:
            self._set(is_synced, Fault("ResourceWatchFailed", report.error))
        elif is_synced:
            self._set(True, None)

    def _note_silence(self, error: BusError) -> None:
        if time.monotonic() - self._heard_at > WATCHER_GRACE_SECONDS:
            self._set(self.is_synced, Fault("WatcherUnavailable", str(error)))

    def _set(self, is_synced: bool, fault: Fault | None) -> None:
        if fault and self.fault and fault.reason == self.fault.reason:
            fault = self.fault  # The first message stands, or each new wording would cost a write.
        if (is_synced, fault) != (self.is_synced, self.fault):
            self.is_synced, self.fault = is_synced, fault
            self._on_change(self)
