"""What claimers have decided about each claim. Every change is a compare-and-set, which is what gives G2."""

import asyncio
import dataclasses
import math
import secrets
from collections.abc import Awaitable, Callable, Collection
from typing import Generic, NamedTuple, NoReturn, TypeVar

from pydantic import Field

from sandfleet.bus import Bus, BusError, NoResponders, Refused, SequenceConflict, StreamSpec
from sandfleet.bus.errors import STREAM_FULL
from sandfleet.bus.streams import create_if_missing, ensure_stream, keep_limits, last_message, stream_info
from sandfleet.claimer.settings import ClaimerSettings
from sandfleet.claimer.state.shares import RecordShares
from sandfleet.kube import HUB, Key, KubeError
from sandfleet.messages import subjects
from sandfleet.messages.base import Model
from sandfleet.messages.errors import Code, ErrorInfo, SandfleetError
from sandfleet.messages.replies import ClaimMetrics, SandboxInfo
from sandfleet.runtime.tasks import wait_for_event

KEPT_SECONDS = 24 * 3600
CHECK_SECONDS = 2
OPEN_SECONDS = 5
MAX_ABANDONED = 32
# A request that was stored this long after a release of its id or batch may have been sent before it.
RELEASE_OVERLAP_SECONDS = 0.25

CANCELLED = SandfleetError(Code.CANCELLED, "the claim was released before it got a sandbox").info

M = TypeVar("M", bound=Model)


class NoRoomForRecord(Exception):
    """No record is dropped to make room (G2), so the claim that needs a new one is refused."""


class ClaimKey(NamedTuple):
    owner: str
    id: str


class Placement(Model):
    """The member that has a sandbox, which its id does not tell."""

    cluster: str


class Intent(Model):
    """One guarded write. Whoever finds it repeats that write instead of choosing another sandbox."""

    cluster: str
    namespace: str
    name: str
    uid: str
    version: int
    lock: str
    lock_type: str
    ready_by: float | None = None
    """Set if the sandbox cannot be handed out until it has started, or has changed its image."""

    @property
    def key(self) -> Key:
        return Key(self.cluster, self.namespace, self.name)


class Record(Model):
    """Pending until it has a `sandbox` or an `error`. It never holds a token."""

    digest: str | None = None
    """None if only a release has been seen for this id."""
    namespace: str | None = None
    pool: str | None = None
    deadline: float = 0
    step: str | None = None
    """What a pending claim is doing."""
    failures: list[str] = Field(default_factory=list)
    """Why each sandbox that it has spent did not get ready."""
    admitted: bool = False
    """Some claimer has had room for it to wait."""
    cold_name: str | None = None
    """The name chosen for a sandbox that is created for this claim."""
    cold_place: tuple[str, str] | None = None
    """Its cluster and namespace, if it is not beside the hub's pool."""
    intent: Intent | None = None
    sandbox: SandboxInfo | None = None
    error: ErrorInfo | None = None
    metrics: ClaimMetrics | None = None
    release_requested: bool = False
    """A release came while nothing was pending. It cancels a request that was still in the queue."""
    abandoned: list[str] = Field(default_factory=list)
    """Locks that this claim may have written but will never hand out. No other lock is ever removed."""

    @property
    def pending(self) -> bool:
        return self.digest is not None and self.sandbox is None and self.error is None

    @property
    def cold_key(self) -> Key | None:
        place = self.cold_place or (HUB, self.namespace or "")
        return Key(*place, self.cold_name) if self.cold_name else None

    @property
    def cancelled(self) -> bool:
        return self.error is not None and self.error.code == Code.CANCELLED

    def outcome(self, *, error: ErrorInfo | None = None, sandbox: SandboxInfo | None = None) -> "Record":
        """Without a sandbox, it abandons the lock."""
        return Record(
            digest=self.digest,
            namespace=self.namespace,
            pool=self.pool,
            failures=self.failures,
            cold_name=None if sandbox else self.cold_name,
            cold_place=None if sandbox else self.cold_place,
            intent=self.intent if sandbox else None,
            sandbox=sandbox,
            error=error,
            abandoned=self.locks,
        )

    @property
    def locks(self) -> list[str]:
        """Every lock that this record knows of."""
        return [*self.abandoned, self.intent.lock] if self.intent else self.abandoned


@dataclasses.dataclass(frozen=True, slots=True)
class Entry(Generic[M]):
    subject: str
    generation: int = 0
    record: M | None = None
    sequence: int = 0
    stored_at: float = math.inf
    """By NATS's clock, if it was read from there."""


class RecordStore:
    """The stream's subjects carry a random epoch. After a loss, a write meant for the old stream finds
    nobody, although sequences have restarted and its expectation might happen to match."""

    def __init__(self, bus: Bus, settings: ClaimerSettings, has_caches: Callable[[], bool]) -> None:
        self._bus = bus
        self._settings = settings
        self._shares = RecordShares(bus, subjects.RECORDS_STREAM, settings.owner_share)
        self._has_caches = has_caches
        self._prefix = ""
        self._generation = 0
        self._open = asyncio.Event()
        self._doubt = asyncio.Event()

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
        return await self.read(Record, "claim", *key)

    async def save(
        self, entry: Entry[Record], record: Record, *, never_landed: Collection[str] = ()
    ) -> Entry[Record]:
        """Any intent that `record` leaves is abandoned. Raises `NoRoomForRecord` only as a try begins."""
        known = dict.fromkeys([*(entry.record.locks if entry.record else ()), *record.abandoned])
        kept = record.intent.lock if record.intent else None
        abandoned = [lock for lock in known if lock != kept and lock not in never_landed]
        record.abandoned = abandoned[-MAX_ABANDONED:]
        if record.sandbox and record.sandbox.cluster != HUB:
            # It costs no round trip: the answer to the next write, to the same stream, stands for both.
            subject = f"{self._prefix}.placed.{record.sandbox.owner}.{record.sandbox.id}"
            await self._bus.publish(subject, Placement(cluster=record.sandbox.cluster).encode())
        if record.sandbox or (entry.record and entry.record.pending):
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
        return Entry(entry.subject, entry.generation, record, sequence)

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
