"""The verbs report and batches."""

import asyncio
import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice

from sandfleet.bus import Bus, Delivery, StreamReader
from sandfleet.bus.streams import stream_info
from sandfleet.claimer.reports.facts import WHOLE, Attempt, BatchKey, Head, Kind, Sighting
from sandfleet.claimer.reports.holdings import Held, Holdings
from sandfleet.claimer.reports.journal import Journal
from sandfleet.claimer.reports.losses import StreamLosses
from sandfleet.claimer.reports.rows import last_seen
from sandfleet.claimer.reports.table import IN_FLIGHT_SECONDS, Table, lost_in_words, retention_in_words
from sandfleet.claimer.state.clusters import CLUSTER_REMOVED, ClusterSelection
from sandfleet.claimer.state.unstored import Endings
from sandfleet.messages.base import moment
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.replies import State
from sandfleet.messages.reports import (
    MAX_BATCH_CLAIMS,
    MAX_PAGE,
    AdminBatchesRequest,
    AdminReportRequest,
    BatchesReply,
    BatchesRequest,
    BatchInfo,
    Gap,
    ReportReply,
    ReportRequest,
    summarize,
)
from sandfleet.messages.subjects import REPORTS, REPORTS_STREAM
from sandfleet.runtime.signals import KeyedLocks
from sandfleet.runtime.tasks import for_each

PAGE_BYTES = 512 << 10
BATCHES_PER_PAGE = 400
FLUSH_SECONDS = 1
# A table does not learn what the stream drops, so it is read afresh after this long.
TABLE_SECONDS = 60
MAX_TABLES = 256
READS_AT_ONCE = 4
ENDINGS_AT_ONCE = 32
ROWS_AT_A_TIME = 200


@dataclass
class _Read:
    """A table, and how far into which stream it goes."""

    table: Table = field(default_factory=Table)
    stream: str = ""
    position: int = 0
    gaps: list[Gap] = field(default_factory=list)
    lost_at: float | None = None
    began: float = field(default_factory=time.monotonic)


@dataclass(eq=False)
class ReportOperations:
    """Any claimer answers any page. It keeps a batch for a minute, and reads only what has come since."""

    bus: Bus
    journal: Journal
    losses: StreamLosses
    endings: Endings
    clusters: ClusterSelection
    holdings: Holdings
    retention_seconds: float
    now: Callable[[], float]

    def __post_init__(self) -> None:
        self._reads: dict[BatchKey, _Read] = {}
        self._turns: KeyedLocks[str] = KeyedLocks()
        self._reading = asyncio.Semaphore(READS_AT_ONCE)
        self._sweep: asyncio.TimerHandle | None = None

    async def report(self, owner: str, request: ReportRequest) -> ReportReply:
        batch = BatchKey(owner, request.batch)
        async with self._turns[owner], self._reading:
            read = self._reads.pop(batch, None)
            if read is None or not request.page_token:
                read = await self._catch_up(batch, read)
            self._keep(batch, read)
            return self._page(batch, read, request)

    async def report_for_admin(self, _: str, request: AdminReportRequest) -> ReportReply:
        return await self.report(request.owner, request)

    async def batches(self, owner: str, request: BatchesRequest) -> BatchesReply:
        return await self._batches(owner, request)

    async def batches_for_admin(self, _: str, request: AdminBatchesRequest) -> BatchesReply:
        return await self._batches(request.owner, request)

    def _page(self, batch: BatchKey, read: _Read, request: ReportRequest) -> ReportReply:
        table, now = read.table, self.now()
        reply = ReportReply(
            batch=batch.name,
            rows=[],
            incomplete=read.gaps,
            kept_until=table.kept_until(self.retention_seconds),
        )
        if not request.page_token:
            reply.summary = summarize(table.tallies(request.namespace))
            if not reply.summary.claims:
                why = (
                    lost_in_words(read.lost_at)
                    if read.lost_at
                    else retention_in_words(self.retention_seconds)
                )
                raise SandfleetError(
                    Code.NOT_FOUND, f"{batch.owner} has no report of a batch {batch.name}; {why}"
                )
            del reply.summary.run_again[MAX_PAGE:]
        if request.summary_only:
            return reply
        later = table.tallies(request.namespace, request.page_token)
        wanted = list(
            islice((t for t in later if t.run_again or not request.only_run_again), request.limit + 1)
        )
        size = 0
        for count, tally in enumerate(wanted[: request.limit], 1):
            if row := table.row(tally.claim, now):
                reply.rows.append(row)
                size += len(row.encode())
            reply.next_page_token = tally.claim if count < len(wanted) else None
            if size > PAGE_BYTES:
                break
        return reply

    async def _catch_up(self, batch: BatchKey, read: _Read | None) -> _Read:
        is_flushed = await self.journal.flush(FLUSH_SECONDS)
        if is_flushed:
            await self.journal.store_heads(batch.owner)
        stream = (await stream_info(self.bus, REPORTS_STREAM)).created
        lost_at = await self.losses.lost_at()
        if (
            read is None
            or (read.stream, read.lost_at) != (stream, lost_at)
            or time.monotonic() - read.began > TABLE_SECONDS
        ):
            read = _Read(stream=stream, lost_at=lost_at)
        table = read.table

        def receive(delivery: Delivery) -> None:
            *_, claim, part = delivery.subject.split(".")
            table.add(claim, part, delivery.body, delivery.sequence)

        subject = batch.subject("*", "*")
        async with StreamReader(self.bus, REPORTS_STREAM, subject, receive, after=read.position) as feed:
            await feed.catch_up()
        read.position = max(read.position, feed.position)
        held = await self.holdings.of(batch, table.namespaces)
        table.see(held.sandboxes)
        await self._tally(batch, table, held)
        read.gaps = table.gaps(self.retention_seconds, read.lost_at, self.now())
        if not is_flushed:
            read.gaps.append(Gap(reason="not_stored", message="NATS has yet to store the latest changes"))
        return read

    async def _tally(self, batch: BatchKey, table: Table, held: Held) -> None:
        async def find_ending(lacking: tuple[str, Attempt]) -> None:
            claim, attempt = lacking
            cluster = attempt.cluster or ""
            if ended := await self.endings.find(attempt.sandbox or ""):
                part, ending = f"{Kind.ENDING}-{ended.id}", Sighting.of(ended)
                table.add(claim, part, ending.encode())
                self.journal.note(batch, claim, part, ending, ended.namespace)
            elif self.clusters.has_left(cluster):
                table.see_also(last_seen(claim, attempt, State.ENDED, CLUSTER_REMOVED))
            elif self.now() - attempt.at < IN_FLIGHT_SECONDS:
                table.see_also(last_seen(claim, attempt, State.RUNNING))
            elif not self.holdings.shows_all(held, cluster, attempt.namespace or ""):
                table.see_also(last_seen(claim, attempt, State.UNREACHABLE))

        claims = table.open_claims()
        for start in range(0, len(claims), ROWS_AT_A_TIME):
            some = claims[start : start + ROWS_AT_A_TIME]
            lacking = [(claim, attempt) for claim in some if (attempt := table.lacks_ending(claim))]
            await for_each(lacking, find_ending, at_once=ENDINGS_AT_ONCE)
            for claim in some:
                table.tally(claim, self.now())
            await asyncio.sleep(0)  # Claims go on meanwhile.

    def _keep(self, batch: BatchKey, read: _Read) -> None:
        rows = len(read.table) + sum(len(each.table) for each in self._reads.values())
        while self._reads and (rows > MAX_BATCH_CLAIMS or len(self._reads) >= MAX_TABLES):
            rows -= len(self._reads.pop(next(iter(self._reads))).table)
        self._reads[batch] = read
        self._sweep = self._sweep or asyncio.get_running_loop().call_later(TABLE_SECONDS, self._drop_old)

    def _drop_old(self) -> None:
        oldest = time.monotonic() - TABLE_SECONDS
        self._reads = {batch: read for batch, read in self._reads.items() if read.began > oldest}
        later = asyncio.get_running_loop().call_later
        self._sweep = later(TABLE_SECONDS, self._drop_old) if self._reads else None

    async def _batches(self, owner: str | None, request: BatchesRequest) -> BatchesReply:
        if await self.journal.flush(FLUSH_SECONDS):
            await self.journal.store_heads(owner)
        stream = await stream_info(self.bus, REPORTS_STREAM)
        epoch, heads = hashlib.sha256(stream.created.encode()).hexdigest()[:8], list[Delivery]()
        # The sequences of a stream that was lost mean nothing in the new one.
        token_epoch, _, sequence = request.page_token.partition("-")
        after = int(sequence) if token_epoch == epoch else None
        since = None if request.since_seconds is None else self.now() - request.since_seconds

        async def room() -> None:
            if len(heads) > BATCHES_PER_PAGE:
                await asyncio.Future()

        subject = f"{REPORTS}.{owner or '*'}.*.{WHOLE}.{Kind.HEAD}"
        reader = StreamReader(
            self.bus, REPORTS_STREAM, subject, heads.append, since=since, after=after, room=room
        )
        async with reader as feed:
            while len(heads) <= BATCHES_PER_PAGE and not await feed.is_caught_up():
                pass
        page, reply = heads[:BATCHES_PER_PAGE], BatchesReply(batches=[])
        for delivery in page:
            head, (*_, its_owner, name, _, _) = (
                Head.model_validate_json(delivery.body),
                delivery.subject.split("."),
            )
            if head.namespaces and request.namespace in (None, *head.namespaces):
                reply.batches.append(
                    BatchInfo(
                        name=name,
                        owner=its_owner,
                        namespaces=[request.namespace] if request.namespace else head.namespaces,
                        started_at=moment(head.started_at),
                        updated_at=moment(head.updated_at),
                    )
                )
        reply.next_page_token = f"{epoch}-{page[-1].sequence}" if len(heads) > len(page) else None
        return reply
