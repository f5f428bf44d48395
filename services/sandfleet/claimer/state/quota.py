"""Holds an owner to its maxSandboxes, also when several claimers lock for it at the same moment."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from weakref import WeakValueDictionary

from pydantic import Field

from sandfleet.bus import SequenceConflict
from sandfleet.claimer.model.record import ClaimKey, Entry, StoredModel
from sandfleet.claimer.state.record_store import RecordStore
from sandfleet.claimer.state.sandbox_index import SandboxIndex
from sandfleet.kube import HUB, Key, KubeError
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.replies import State
from sandfleet.resources import names

# Longer than a write may take, and than a fresh cache may lag.
ADMISSION_SECONDS = 60
# Kept although this claimer has seen their outcome, for a peer that has not.
RECENT_ADMISSIONS = 64


class QuotaEntry(StoredModel):
    """One write that locks or creates a sandbox."""

    claim: str
    sandbox: tuple[str, str, str]
    uid: str
    version: int
    until: float


class QuotaLedger(StoredModel):
    """The owner's locks that may be on their way, which no cache can show."""

    admissions: list[QuotaEntry] = Field(default_factory=list)
    ceiling: int | None = None
    """The owner has at most this many sandboxes, with those on their way. Only shards keep it."""


def over_quota(owner: str, limit: int, count: int) -> SandfleetError:
    return SandfleetError(
        Code.QUOTA_EXCEEDED, f"{owner} may hold {limit} sandboxes at once, and holds {count}"
    )


_Change = Callable[[Entry[QuotaLedger], list[QuotaEntry]], Awaitable[tuple[list[QuotaEntry], int | None]]]
"""From the stored ledger and its other admissions, to the new admissions and ceiling."""


class Quota:
    """Counts an owner's cached sandboxes together with the writes in its ledger."""

    def __init__(self, records: RecordStore, index: SandboxIndex, now: Callable[[], float]) -> None:
        self._records = records
        self._index = index
        self._now = now
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def check(self, key: ClaimKey, limit: int | None) -> None:
        """By the cache alone, so that a claim that is plainly over the limit does not wait for stock."""
        if limit is not None and self._index.cache.fresh(HUB):
            self._check(key, limit, [])

    async def admit(
        self, key: ClaimKey, limit: int | None, sandbox: Key, uid: str = "", version: int = 0
    ) -> None:
        """Call it right before the write that locks that version or, with none, creates the sandbox."""
        if limit is None:
            return
        await self._catch_up(key.owner)

        async def admitting(
            entry: Entry[QuotaLedger], others: list[QuotaEntry]
        ) -> tuple[list[QuotaEntry], int | None]:
            ceiling, until = (
                await self._check_room(key, limit, entry, others),
                self._now() + ADMISSION_SECONDS,
            )
            own = QuotaEntry(claim=key.id, sandbox=sandbox, uid=uid, version=version, until=until)
            return [*others, own], ceiling

        await self._rewrite(key, sandbox, admitting)

    async def withdraw(self, key: ClaimKey, limit: int | None, sandbox: Key) -> None:
        """For a lock that was refused or never tried, which leaves no other trace."""

        async def withdrawing(_: object, others: list[QuotaEntry]) -> tuple[list[QuotaEntry], None]:
            return others, None

        if limit is not None:
            await self._rewrite(key, sandbox, withdrawing)

    async def _catch_up(self, owner: str) -> None:
        if not (cache := self._index.cache).fresh(HUB):
            await cache.relist(HUB, "", f"{names.OWNER_LABEL}={owner}", self._index.by_owner[owner])

    async def _check_room(
        self, key: ClaimKey, limit: int, entry: Entry[QuotaLedger], others: list[QuotaEntry]
    ) -> int | None:
        """Raises `quota_exceeded`, or returns the ledger's next ceiling."""
        self._check(key, limit, [other.claim for other in others if not self._is_decided(other)])
        return None

    async def _rewrite(self, key: ClaimKey, sandbox: Key, change: _Change) -> None:
        async with self._turns.setdefault(key.owner, asyncio.Lock()):
            while True:
                entry, now = await self._records.read(QuotaLedger, "quota", key.owner), self._now()
                admissions = entry.record.admissions if entry.record else []
                admissions = [
                    a for a in admissions if a.until > now or await self._may_yet_land(key.owner, a)
                ]
                first_recent = len(admissions) - RECENT_ADMISSIONS
                others = [
                    other
                    for position, other in enumerate(admissions)
                    if (other.claim, other.sandbox) != (key.id, sandbox)
                    and (position >= first_recent or not self._is_decided(other))
                ]
                admissions, ceiling = await change(entry, others)
                changes = {"admissions": admissions, "ceiling": ceiling}
                ledger = (entry.record or QuotaLedger()).model_copy(update=changes)
                with contextlib.suppress(SequenceConflict):
                    await self._records.write(entry, ledger)
                    return

    async def _may_yet_land(self, owner: str, admission: QuotaEntry) -> bool:
        """Past its time, as when its claimer is frozen. It counts for as long as its claim's record would
        hand that lock out, and the sandbox is still at the version that the write expects."""
        if not admission.uid or self._is_decided(admission):
            return False
        record = (await self._records.load(ClaimKey(owner, admission.claim))).record
        intent = record.intent if record else None
        if not (record and intent and (intent.uid, intent.version) == (admission.uid, admission.version)):
            return False
        try:
            sandbox = await self._index.cache.get_live(intent.key)
        except KubeError:
            return record.pending
        return sandbox is not None and (sandbox.uid, sandbox.version) == (intent.uid, intent.version)

    def _is_decided(self, admission: QuotaEntry) -> bool:
        """Whether the cache shows what became of that write."""
        cache, key = self._index.cache, Key(*admission.sandbox)
        sandbox = cache.get(key)
        if sandbox is None:
            return cache.is_gone(key, admission.uid)
        return sandbox.version > admission.version if admission.uid else sandbox.locked

    def _check(self, key: ClaimKey, limit: int, under_way: list[str]) -> None:
        by_owner, now = self._index.by_owner, self._now()
        if by_owner.count(key.owner) + len(under_way) < limit:
            return
        held = {sandbox.claim for sandbox in by_owner[key.owner] if sandbox.state(now) is not State.ENDED}
        if (count := len(held.union(under_way) - {key.id})) >= limit:
            raise over_quota(key.owner, limit, count)
