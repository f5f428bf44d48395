"""What claimers have decided about each claim. Every change is a compare-and-set, which is what gives G2."""

import asyncio
import contextlib
import dataclasses
import math
import secrets
from collections.abc import Awaitable, Callable, Collection
from typing import NamedTuple, NoReturn

from pydantic import Field

from sandfleet.bus import Bus, BusError, Mismatch, NobodyThere, StreamSpec
from sandfleet.bus.streams import create_if_missing, ensure_stream, last_message, stream_info
from sandfleet.kube import Key, KubeError
from sandfleet.messages import subjects
from sandfleet.messages.base import Model
from sandfleet.messages.errors import Code, ErrorInfo
from sandfleet.messages.replies import ClaimMetrics, SandboxInfo
from sandfleet.runtime.tasks import wait_for_event

KEPT_SECONDS = 24 * 3600
CHECK_SECONDS = 2
OPEN_SECONDS = 5
MAX_ABANDONED = 32


class ClaimKey(NamedTuple):
    owner: str
    id: str


class Intent(Model):
    """One guarded write. Whoever finds it repeats that write instead of choosing another sandbox."""

    cluster: str
    namespace: str
    name: str
    uid: str
    version: int
    lock: str
    lock_type: str

    @property
    def key(self) -> Key:
        return Key(self.cluster, self.namespace, self.name)


class Record(Model):
    """Pending until it has a `sandbox` or an `error`. It never holds a token."""

    digest: str | None = None
    """None if only a release has been seen for this id."""
    deadline: float = 0
    admitted: bool = False
    """Some claimer has had room for it to wait."""
    cold_name: str | None = None
    """The name chosen for a sandbox that is created for this claim."""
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
    def cancelled(self) -> bool:
        return self.error is not None and self.error.code == Code.CANCELLED

    @property
    def locks(self) -> list[str]:
        """Every lock that this record knows of."""
        return [*self.abandoned, self.intent.lock] if self.intent else self.abandoned


@dataclasses.dataclass(frozen=True, slots=True)
class Entry:
    subject: str
    opening: int = 0
    record: Record | None = None
    sequence: int = 0
    stored_at: float = math.inf
    """By NATS's clock, if it was read from there."""


class Records:
    """The stream's subjects carry a random epoch. After a loss, a write meant for the old stream finds
    nobody, although sequences have restarted and its expectation might happen to match."""

    def __init__(self, bus: Bus, replicas: int, max_bytes: int) -> None:
        self._bus = bus
        self._replicas = replicas
        self._max_bytes = max_bytes
        self._prefix = ""
        self._opening = 0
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
            await ensure_stream(self._bus, self._spec(self._prefix))
            await learn_locks()
            while not interrupted.done():
                if not self._open.is_set():
                    self._opening += 1
                    self._open.set()
                    ready()
                await wait_for_event(self._doubt, CHECK_SECONDS)
                self._doubt.clear()
                if (await stream_info(self._bus, subjects.RECORDS_STREAM)).subjects != info.subjects:
                    break
            raise BusError("records may have been lost")
        except KubeError as error:
            raise BusError(f"cannot list the claimed sandboxes: {error}") from error
        finally:
            interrupted.remove_done_callback(self._close)
            self._open.clear()

    def _close(self, _: object) -> None:
        self._open.clear()
        self._doubt.set()

    async def blank(self, key: ClaimKey) -> Entry:
        """Assumes that there is no record, which saves a read. Saving it tests the assumption."""
        return Entry(await self._subject("claim", *key), self._opening)

    async def load(self, key: ClaimKey) -> Entry:
        blank = await self.blank(key)
        found = await last_message(self._bus, subjects.RECORDS_STREAM, blank.subject)
        if found is None:
            return blank
        record = Record.model_validate_json(found.body)
        return Entry(blank.subject, blank.opening, record, found.sequence, found.time)

    async def save(self, entry: Entry, record: Record, *, never_landed: Collection[str] = ()) -> Entry:
        """Any intent that `record` leaves is abandoned. Raises `Mismatch` if `entry` is out of date."""
        if entry.opening != self._opening or not self._open.is_set():
            raise Mismatch("NATS has been away since the record was read")
        known = dict.fromkeys([*(entry.record.locks if entry.record else ()), *record.abandoned])
        kept = record.intent.lock if record.intent else None
        record.abandoned = [lock for lock in known if lock != kept and lock not in never_landed][
            -MAX_ABANDONED:
        ]
        try:
            sequence = await self._bus.store(entry.subject, record.encode(), after=entry.sequence)
        except NobodyThere:
            self._doubt.set()
            raise
        return Entry(entry.subject, entry.opening, record, sequence)

    async def note_ending(self, owner: str, ended: SandboxInfo) -> None:
        """The first word on why a sandbox ended stands."""
        with contextlib.suppress(Mismatch):
            await self._bus.store(await self._subject("ended", owner, ended.id), ended.encode(), after=0)

    async def ending(self, owner: str, sandbox: str) -> SandboxInfo | None:
        found = await last_message(
            self._bus, subjects.RECORDS_STREAM, await self._subject("ended", owner, sandbox)
        )
        return SandboxInfo.model_validate_json(found.body) if found else None

    async def _subject(self, *tokens: str) -> str:
        if not self._open.is_set() and not await wait_for_event(self._open, OPEN_SECONDS):
            raise BusError(f"{subjects.RECORDS_STREAM} is not ready")
        return ".".join((self._prefix, *tokens))

    def _spec(self, prefix: str) -> StreamSpec:
        return StreamSpec(
            name=subjects.RECORDS_STREAM,
            subjects=(f"{prefix}.>",),
            replicas=self._replicas,
            latest_only=True,
            max_age_seconds=KEPT_SECONDS,
            max_bytes=self._max_bytes,
        )
