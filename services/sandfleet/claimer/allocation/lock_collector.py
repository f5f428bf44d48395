"""Deletes the sandboxes whose lock a claim has abandoned (G2)."""

from collections.abc import Callable

from sandfleet.claimer.model.locks import LockHistory
from sandfleet.claimer.model.record import ClaimKey
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.settings import ClaimerSettings
from sandfleet.claimer.state.record_store import RecordStore
from sandfleet.claimer.state.sandbox_index import SandboxIndex
from sandfleet.claimer.state.sandbox_writer import SandboxWriter
from sandfleet.kube import Key
from sandfleet.runtime.runtime import Runtime

WORKERS = 4
# By then nearly every record is settled, so one read is enough.
SETTLE_SECONDS = 2
RECHECK_SECONDS = 5
UNREACHABLE_RECHECK_SECONDS = 0.5


class LockCollector:
    """Judges every lock that it sees, so a write that lands after its writer has died is found too."""

    def __init__(
        self,
        runtime: Runtime[ClaimerSettings],
        index: SandboxIndex,
        records: RecordStore,
        writer: SandboxWriter,
        is_running_here: Callable[[ClaimKey], bool],
        now: Callable[[], float],
    ) -> None:
        self._runtime = runtime
        self._index = index
        self._records = records
        self._writer = writer
        self._is_running_here = is_running_here
        self._now = now
        self.loop = runtime.reconciler(
            self.reconcile,
            keys=lambda: [sandbox.key for sandbox in index.cache.values() if sandbox.holder],
            workers=WORKERS,
            while_stale=self._hide_if_unreachable,
            now=now,
        )

    def on_claim_finished(self, claim: ClaimKey, handed_out: str | None) -> None:
        for sandbox in self._index.by_claim[claim]:
            if sandbox.id != handed_out:
                self.loop.enqueue(sandbox.key)

    def on_sandbox_change(self, old: CachedSandbox | None, new: CachedSandbox | None) -> None:
        was_held = old and new and old.holder and old.uid == new.uid
        if new and new.holder and not was_held and not self._is_running_here(new.holder.claim):
            self.loop.enqueue(new.key)

    async def reconcile(self, key: Key) -> float | None:
        sandbox, now = self._index.cache.get(key), self._now()
        if sandbox is None or sandbox.holder is None or sandbox.deleting:
            return None
        if 0 <= now - (sandbox.claimed_at or 0) < SETTLE_SECONDS:
            return now + SETTLE_SECONDS
        record = (await self._records.load(sandbox.holder.claim)).record
        if not LockHistory.is_abandoned(sandbox, record):
            return now + RECHECK_SECONDS if record and record.pending else None
        if await self._writer.end(sandbox, "abandoned", "it was locked, but never handed out"):
            message = f"deleted {key.name}, which was locked but never handed out"
            self._runtime.events.emit("lock_removed", message, **sandbox.about())
        return None

    async def _hide_if_unreachable(self, key: Key) -> float | None:
        """An abandoned sandbox cannot be deleted yet, but its owner must not take it for a second one."""
        sandbox = self._index.cache.get(key)
        if not (sandbox and sandbox.holder) or self._runtime.clusters.is_reachable(key.cluster):
            return None
        record = (await self._records.load(sandbox.holder.claim)).record
        if LockHistory.is_abandoned(sandbox, record):
            self._index.hide(sandbox)
        elif record and record.pending:
            return self._now() + UNREACHABLE_RECHECK_SECONDS
        return None
