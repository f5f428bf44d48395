"""Deletes the sandboxes whose lock a claim has abandoned (G2)."""

from collections.abc import Callable
from dataclasses import dataclass

from sandfleet.claimer.model.locks import LockHistory
from sandfleet.claimer.model.record import ClaimKey
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.state.record_store import RecordStore
from sandfleet.claimer.state.sandbox_index import SandboxIndex
from sandfleet.claimer.state.sandbox_writer import SandboxWriter
from sandfleet.kube import Key
from sandfleet.runtime.clusters.connections import Clusters
from sandfleet.runtime.signals import Signal
from sandfleet.runtime.telemetry.event_stream import Events

# By then nearly every record is settled, so one read is enough.
SETTLE_SECONDS = 2
RECHECK_SECONDS = 5
UNREACHABLE_RECHECK_SECONDS = 0.5


@dataclass(eq=False)
class LockCollector:
    """Judges every lock that it sees, so a write that lands after its writer has died is found too."""

    clusters: Clusters
    events: Events
    index: SandboxIndex
    records: RecordStore
    writer: SandboxWriter
    is_running_here: Callable[[ClaimKey], bool]
    now: Callable[[], float]

    def __post_init__(self) -> None:
        self.due: Signal[[Key]] = Signal()

    def keys(self) -> list[Key]:
        return [sandbox.key for sandbox in self.index.cache.values() if sandbox.holder]

    def on_claim_finished(self, claim: ClaimKey, handed_out: str | None) -> None:
        for sandbox in self.index.by_claim[claim]:
            if sandbox.id != handed_out:
                self.due.emit(sandbox.key)

    def on_sandbox_change(self, old: CachedSandbox | None, new: CachedSandbox | None) -> None:
        was_held = old and new and old.holder and old.uid == new.uid
        if new and new.holder and not was_held and not self.is_running_here(new.holder.claim):
            self.due.emit(new.key)

    async def reconcile(self, key: Key) -> float | None:
        sandbox, now = self.index.cache.get(key), self.now()
        if sandbox is None or sandbox.holder is None or sandbox.deleting:
            return None
        if 0 <= now - (sandbox.claimed_at or 0) < SETTLE_SECONDS:
            return now + SETTLE_SECONDS
        record = (await self.records.load(sandbox.holder.claim)).record
        if not LockHistory.is_abandoned(sandbox, record):
            return now + RECHECK_SECONDS if record and record.pending else None
        if await self.writer.end(sandbox, "abandoned", "it was locked, but never handed out"):
            message = f"deleted {key.name}, which was locked but never handed out"
            self.events.emit("lock_removed", message, **sandbox.about())
        return None

    async def hide_if_unreachable(self, key: Key) -> float | None:
        """An abandoned sandbox cannot be deleted yet, but its owner must not take it for a second one."""
        sandbox = self.index.cache.get(key)
        if not (sandbox and sandbox.holder) or self.clusters.is_reachable(key.cluster):
            return None
        record = (await self.records.load(sandbox.holder.claim)).record
        if LockHistory.is_abandoned(sandbox, record):
            self.index.hide(sandbox)
        elif record and record.pending:
            return self.now() + UNREACHABLE_RECHECK_SECONDS
        return None
