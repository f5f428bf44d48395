"""The stream that holds claims' records. Every change is a compare-and-set, on which G2 rests."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from typing import NoReturn

from sandfleet.bus import Bus, BusError, NoResponders, Refused, SequenceConflict, StreamSpec
from sandfleet.bus.errors import STREAM_FULL
from sandfleet.bus.streams import create_if_missing, ensure_stream, keep_limits, last_message, stream_info
from sandfleet.claimer.model.locks import LockHistory
from sandfleet.claimer.model.record import KEPT_SECONDS, RELEASE_OVERLAP_SECONDS, ClaimKey, Entry, M, Record
from sandfleet.claimer.settings import ClaimerSettings
from sandfleet.claimer.state.shares import RecordShares
from sandfleet.kube import HUB, KubeError
from sandfleet.messages import subjects
from sandfleet.messages.base import Model
from sandfleet.runtime.signals import Signal
from sandfleet.runtime.tasks import wait_for_event

CHECK_SECONDS = 2
OPEN_SECONDS = 5


class NoRoomForRecord(Exception):
    """No record is dropped to make room (G2), so the claim that needs a new one is refused."""


class Placement(Model):
    """The member that has a sandbox, which its id does not tell."""

    cluster: str


class RecordStore:
    """Reads and writes records.

    The stream's subjects carry a random epoch. After a loss, a write meant for the old stream finds
    nobody, although sequences have restarted and its expectation might happen to match.
    """

    def __init__(self, bus: Bus, settings: ClaimerSettings, has_caches: Callable[[], bool]) -> None:
        self._bus = bus
        self._settings = settings
        self._shares = RecordShares(bus, subjects.RECORDS_STREAM, settings.owner_share)
        self._has_caches = has_caches
        self._prefix = ""
        self._generation = 0
        self._open = asyncio.Event()
        self._doubt = asyncio.Event()
        self.opened: Signal[[]] = Signal()

    async def keep(self, learn_locks: Callable[[], Awaitable[None]], ready: Callable[[], object]) -> NoReturn:
        """`learn_locks` runs after each absence of NATS, which may have lost all records or the latest."""
        interrupted = self._bus.interrupted
        interrupted.add_done_callback(self._close)
        try:
            fresh = self._spec(f"{subjects.RECORDS}.{secrets.token_hex(4)}")
            info = await create_if_missing(self._bus, fresh)
            self._prefix = info.subjects[0].removesuffix(".>")
            spec = self._spec(self._prefix)
            self._shares.observe(await ensure_stream(self._bus, spec))
            await learn_locks()
            while not interrupted.done():
                if not self._open.is_set():
                    self._generation += 1
                    self._open.set()
                    ready()
                    self.opened.emit()
                await wait_for_event(self._doubt, CHECK_SECONDS)
                self._doubt.clear()
                latest = await stream_info(self._bus, subjects.RECORDS_STREAM)
                if latest.subjects != info.subjects:
                    break
                self._shares.observe(await keep_limits(self._bus, spec, latest))
            raise BusError("records may have been lost")
        except KubeError as error:
            raise BusError(f"cannot list the claimed sandboxes: {error}") from error
        finally:
            interrupted.remove_done_callback(self._close)
            self._open.clear()

    def _close(self, _: object) -> None:
        self._open.clear()
        self._doubt.set()

    async def blank(self, key: ClaimKey) -> Entry[Record]:
        """Assumes that there is no record, which saves a read. Saving it tests the assumption."""
        return Entry(await self._subject("claim", *key), self._generation)

    async def load(self, key: ClaimKey) -> Entry[Record]:
        entry = await self.read(Record, "claim", *key)
        return entry._replace(was_pending=bool(entry.record and entry.record.pending))

    async def save(
        self, entry: Entry[Record], record: Record, locks: LockHistory | None = None
    ) -> Entry[Record]:
        """Any intent that `record` leaves is abandoned. Raises `NoRoomForRecord` only as a try begins."""
        record = (locks or LockHistory()).account(entry.record, record)
        if record.sandbox and record.sandbox.cluster != HUB:
            # It costs no round trip: the answer to the next write, to the same stream, stands for both.
            subject = f"{self._prefix}.placed.{record.sandbox.owner}.{record.sandbox.id}"
            await self._bus.publish(subject, Placement(cluster=record.sandbox.cluster).encode())
        if record.sandbox or entry.was_pending:
            return await self.write(entry, record)
        try:
            await self._check_share(owner=entry.subject.split(".")[-2])
            return await self.write(entry, record)
        except (NoRoomForRecord, Refused) as error:
            if isinstance(error, Refused) and error.code != STREAM_FULL:
                raise
            # A blank entry may hide a record that has the answer.
            found = await last_message(self._bus, subjects.RECORDS_STREAM, entry.subject)
            if found and found.sequence != entry.sequence:
                raise SequenceConflict("the claim has a newer record") from None
            raise NoRoomForRecord(str(error)) from None

    async def mark_batch_released(self, owner: str, batch: str) -> None:
        subject = await self._subject("batch", owner, batch)
        await self._check_share(owner)
        await self._bus.publish_acked(subject, b"{}")

    async def _check_share(self, owner: str) -> None:
        if not await self._shares.admits(owner, f"{self._prefix}.*.{owner}.*"):
            raise NoRoomForRecord(
                f"{owner} has used its share of the claim records, which are kept for 24 h; "
                "the claimer's --stream-megabytes and --owner-share set it"
            )

    async def batch_released_since(self, owner: str, batch: str, submitted_at: float) -> bool:
        marker = await self.read(Model, "batch", owner, batch)
        return marker.record is not None and submitted_at <= marker.stored_at + RELEASE_OVERLAP_SECONDS

    async def cluster_of(self, owner: str | None, sandbox_id: str) -> str | None:
        """None stands for any owner."""
        placement = (await self.read(Placement, "placed", owner or "*", sandbox_id)).record
        return placement.cluster if placement else None

    async def read(self, model: type[M], *tokens: str) -> Entry[M]:
        subject, generation = await self._subject(*tokens), self._generation
        found = await last_message(self._bus, subjects.RECORDS_STREAM, subject)
        if found is None:
            return Entry(subject, generation)
        return Entry(subject, generation, model.model_validate_json(found.body), found.sequence, found.time)

    async def write(self, entry: Entry[M], record: M) -> Entry[M]:
        """Raises `SequenceConflict` if `entry` is out of date."""
        if not self._generation:
            raise BusError(f"{subjects.RECORDS_STREAM} is not ready")
        if entry.generation != self._generation or not self._open.is_set():
            raise SequenceConflict("NATS has been away since the record was read")
        try:
            sequence = await self._bus.publish_acked(entry.subject, record.encode(), after=entry.sequence)
        except NoResponders:
            self._doubt.set()
            raise
        is_pending = isinstance(record, Record) and record.pending
        return Entry(entry.subject, entry.generation, record, sequence, was_pending=is_pending)

    async def _subject(self, *tokens: str) -> str:
        # Without caches it never opens, and only releases run, for which reading is enough.
        is_usable = self._open.is_set() or (self._prefix and not self._has_caches())
        if not is_usable and not await wait_for_event(self._open, OPEN_SECONDS):
            raise BusError(f"{subjects.RECORDS_STREAM} is not ready")
        return ".".join((self._prefix, *tokens))

    def _spec(self, prefix: str) -> StreamSpec:
        return StreamSpec(
            name=subjects.RECORDS_STREAM,
            subjects=(f"{prefix}.>",),
            replicas=self._settings.stream_replicas,
            latest_only=True,
            max_age_seconds=KEPT_SECONDS,
            max_bytes=self._settings.records_bytes,
            first_bytes=self._settings.stream_bytes,
            refuses_when_full=True,
        )
