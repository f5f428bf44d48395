"""Removes abandoned locks, times the pauses that no claimer made, and notes why claimed sandboxes ended."""

from collections.abc import Callable

from sandfleet.claimer.model.lifetime_patches import follow_up_patch, needs_follow_up
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.parts import Parts
from sandfleet.claimer.state.clusters import CLUSTER_REMOVED
from sandfleet.claimer.state.record_store import ClaimKey
from sandfleet.kube import HUB, Key, clock
from sandfleet.runtime.sandboxes.endings import note_ending, presume_ending

WORKERS = 4
# By then nearly every record is settled, so one read is enough.
SETTLE_SECONDS = 2
RECHECK_SECONDS = 5
STRAY_RECHECK_SECONDS = 0.5


class LockCollector:
    """It judges every lock that it sees, so a write that lands after its writer has died is found too."""

    def __init__(self, parts: Parts, is_running_here: Callable[[ClaimKey], bool]) -> None:
        self._parts = parts
        self._cache = parts.holdings.cache
        self._is_running_here = is_running_here
        self._gone: dict[Key, tuple[CachedSandbox, float, bool]] = {}
        """With the time, and whether it went with its cluster."""
        self.loop = parts.runtime.reconciler(
            self._reconcile, keys=self._keys, workers=WORKERS, while_stale=self._hide_if_stray, now=clock.now
        )
        self._cache.on_change(self._on_change)

    def review(self, claim: ClaimKey, handed_out: str | None) -> None:
        """Takes over from a claim that has finished here."""
        for sandbox in self._parts.holdings.by_claim[claim]:
            if sandbox.id != handed_out:
                self.loop.enqueue(sandbox.key)

    def _keys(self) -> list[Key]:
        return [*self._gone, *(sandbox.key for sandbox in self._cache.values() if sandbox.owner)]

    def _on_change(self, old: CachedSandbox | None, new: CachedSandbox | None) -> None:
        was_held = old is not None and old.holder is not None
        is_same = old is not None and new is not None and old.uid == new.uid
        if old and was_held and not is_same:
            key = Key(HUB, "", old.id)  # Its own cluster may have left.
            self._gone[key] = (old, clock.now(), old.key.cluster not in self._parts.runtime.clusters)
            self.loop.enqueue(key)
        if new and new.holder and not (was_held and is_same) and not self._is_running_here(new.holder.claim):
            self.loop.enqueue(new.key)
        if new and needs_follow_up(new):
            self.loop.enqueue(new.key)

    async def _reconcile(self, key: Key) -> float | None:
        if key in self._gone:
            await self._note_deletion(*self._gone[key])
            del self._gone[key]
            return None
        sandbox, now = self._cache.get(key), clock.now()
        if sandbox and sandbox.owner and needs_follow_up(sandbox):
            policy = self._parts.owners.policy(sandbox.owner)
            await self._cache.write(sandbox, follow_up_patch(sandbox, policy, now))
        if sandbox is None or sandbox.holder is None or sandbox.deleting:
            return None
        if 0 <= now - (sandbox.claimed_at or 0) < SETTLE_SECONDS:
            return now + SETTLE_SECONDS
        record = (await self._parts.records.load(sandbox.holder.claim)).record
        if record is None or sandbox.holder.lock.text not in record.abandoned:
            # Even a lock that its record does not know: NATS may have lost word that it was handed out.
            return now + RECHECK_SECONDS if record and record.pending else None
        if await self._parts.holdings.end(sandbox, "abandoned", "it was locked, but never handed out"):
            message = f"deleted {key.name}, which was locked but never handed out"
            self._parts.runtime.events.emit("lock_removed", message, **sandbox.about())
        return None

    async def _hide_if_stray(self, key: Key) -> float | None:
        """It cannot be deleted yet, but its owner must not take it for a second sandbox."""
        sandbox = self._cache.get(key)
        if not (sandbox and sandbox.holder and self._parts.hosts.is_unreachable(key.cluster)):
            return None
        record = (await self._parts.records.load(sandbox.holder.claim)).record
        if record and sandbox.holder.lock.text in record.abandoned:
            self._parts.holdings.strays.add(sandbox.id)
        elif record and record.pending:
            return clock.now() + STRAY_RECHECK_SECONDS
        return None

    async def _note_deletion(self, gone: CachedSandbox, noticed_at: float, with_cluster: bool) -> None:
        if with_cluster:
            reason, note = CLUSTER_REMOVED, presume_ending
            why = f"the hub no longer serves its cluster {gone.key.cluster}, where it may still run"
        else:
            reason, note, why = "deleted", note_ending, "its Sandbox object was deleted"
        unstored = self._parts.holdings.endings.unstored
        ended = unstored.get(gone.id) or gone.ending(noticed_at, reason, why)
        # For every other reason, whoever ended it has told of that.
        if await note(self._parts.runtime.bus, ended) and ended.reason == reason:
            message = f"{gone.key.name} ended: {ended.message}"
            self._parts.runtime.events.emit("sandbox_ended", message, reason=ended.reason, **gone.about())
        unstored.pop(gone.id, None)
