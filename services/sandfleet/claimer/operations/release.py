"""Releasing sandboxes and cancelling claims, for their owner or for an administrator."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from sandfleet.bus import SequenceConflict
from sandfleet.claimer.metrics import CLAIMS
from sandfleet.claimer.model.record import (
    CANCELLED,
    NO_RECORD,
    RELEASE_OVERLAP_SECONDS,
    ClaimKey,
    Entry,
    Record,
)
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.operations.queries import matches
from sandfleet.claimer.state.peers import BatchReleased, ClaimCancelled, Peers
from sandfleet.claimer.state.recent_releases import RecentReleases
from sandfleet.claimer.state.record_store import RecordStore
from sandfleet.claimer.state.relist import Relister
from sandfleet.claimer.state.sandbox_finder import SandboxFinder
from sandfleet.claimer.state.sandbox_index import SandboxIndex
from sandfleet.claimer.state.sandbox_writer import SandboxWriter
from sandfleet.claimer.state.unstored import UnstoredReleases, is_stored
from sandfleet.kube import KubeError
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.labels import Selector
from sandfleet.messages.replies import ReleaseReply
from sandfleet.messages.requests import AdminReleaseRequest, ReleaseRequest
from sandfleet.runtime.audit.callers import current_actor
from sandfleet.runtime.clusters.connections import Clusters
from sandfleet.runtime.tasks import for_each
from sandfleet.runtime.telemetry.event_stream import Events

RELEASES_PER_REQUEST = 1000
RELEASES_AT_ONCE = 8
CATCH_UP_SECONDS = 2


@dataclass(frozen=True)
class Releases:
    """The verb release: it ends sandboxes, and cancels the claims that have none yet."""

    clusters: Clusters
    can_write: Callable[[str], bool]
    events: Events
    index: SandboxIndex
    finder: SandboxFinder
    writer: SandboxWriter
    relister: Relister
    records: RecordStore
    unstored: UnstoredReleases
    recent: RecentReleases
    peers: Peers
    before_release: Callable[[CachedSandbox], Awaitable[None]]
    """For a batch's sandbox, whose report needs a last look at it."""
    on_forced: Callable[[str, str], None]
    """With the owner and the batch that an administrator releases."""
    by_whom: str = ""
    """For messages, such as " by an administrator"."""

    async def release(self, owner: str, request: ReleaseRequest) -> ReleaseReply:
        if request.batch:
            return await self._release_batch(owner, request.batch)
        if request.selector:
            return await self._release_matching(owner, Selector.parse(request.selector), None)
        if request.claim:
            return await self._release_claim(ClaimKey(owner, request.claim))
        assert request.sandbox
        return await self._release_one(owner, request.sandbox)

    async def force(self, _: str, request: AdminReleaseRequest) -> ReleaseReply:
        if request.sandbox is None:
            assert request.owner
            return await self.release(request.owner, request)
        return await self._release_one(request.owner, request.sandbox, also_unverified=True)

    async def cancel_if_pending(self, key: ClaimKey, holding: CachedSandbox | None = None) -> bool:
        while True:
            entry, _ = await self.finder.load_claim(key)
            record = entry.record
            if record is None or not record.pending:
                return False
            if holding and not (record.intent and holding.locked_by(record.intent)):
                return False
            with contextlib.suppress(SequenceConflict):
                await self._cancel(key, entry, record)
                return True

    async def _release_one(
        self, owner: str | None, sandbox_id: str, *, also_unverified: bool = False
    ) -> ReleaseReply:
        found = await self.finder.find(owner, sandbox_id, also_unverified=also_unverified)
        if found is None:
            raise self.finder.no_such_sandbox(owner, sandbox_id)
        reply = ReleaseReply()
        if isinstance(found, CachedSandbox):
            await self._release(found, reply)
        return reply

    async def _release_claim(self, key: ClaimKey) -> ReleaseReply:
        while True:
            entry, is_recovered = await self.finder.load_claim(key)
            record = entry.record
            with contextlib.suppress(SequenceConflict):
                if record and record.sandbox:
                    sandbox, reply = await self.finder.served_by(record), ReleaseReply()
                    if is_recovered:
                        # So that the id stays spent, and a second release finds it.
                        await is_stored(self.records.save(entry, record))
                    if sandbox:
                        await self._release(sandbox, reply)
                    return reply
                if record and record.cancelled:
                    return ReleaseReply()
                if record and record.pending:
                    if not await self._cancel(key, entry, record):
                        await self._end_locked(key, record)
                    return ReleaseReply(cancelled=[key.id])
                return await self._cancel_if_queued(key, entry, record or NO_RECORD)

    async def _cancel(self, key: ClaimKey, entry: Entry[Record], record: Record) -> bool:
        """Whether that is stored. If not, the claim cancels itself, and stores that once it can."""
        message = CANCELLED.message.replace("released", f"released{self.by_whom}")
        cancelled = record.failed(CANCELLED.model_copy(update={"message": message}))
        if stored := await is_stored(self.records.save(entry, cancelled)):
            CLAIMS.labels(Code.CANCELLED).inc()
            about = {"owner": key.owner, "claim": key.id, "namespace": record.namespace, "pool": record.pool}
            self.events.emit("claim_failed", CANCELLED.message, reason=CANCELLED.code, **about)
        else:
            await self.unstored.add(key.owner, "claim", key.id)
            await asyncio.sleep(RELEASE_OVERLAP_SECONDS)
            since = await self.records.load(key)
            if since.sequence != entry.sequence and not (since.record and since.record.cancelled):
                raise SequenceConflict("the claim has gone on meanwhile")
        await self.peers.tell_all(ClaimCancelled(owner=key.owner, claim=key.id))
        for sandbox in self.index.by_claim[key]:  # Its claimer would too, if it is alive.
            if sandbox.in_setup and record.intent and sandbox.locked_by(record.intent):
                await self.writer.end(sandbox, "abandoned", CANCELLED.message)
        return stored

    async def _end_locked(self, key: ClaimKey, record: Record) -> None:
        """`LockCollector` removes only a lock that a stored record abandons."""
        for sandbox in self.index.by_claim[key]:
            if record.intent and sandbox.locked_by(record.intent):
                await self.writer.end(sandbox, "abandoned", CANCELLED.message)

    async def _cancel_if_queued(self, key: ClaimKey, entry: Entry[Record], record: Record) -> ReleaseReply:
        """A release can overtake its claim. It leaves word, and answers only once that word has stopped
        applying to new requests, so that a claim sent after the answer is served."""
        if not await is_stored(self.records.save(entry, record.released_early())):
            await self.unstored.add(key.owner, "claim", key.id)
        await self.peers.tell_all(ClaimCancelled(owner=key.owner, claim=key.id))
        await asyncio.sleep(RELEASE_OVERLAP_SECONDS)
        since = (await self.records.load(key)).record
        if since and since.cancelled:
            return ReleaseReply(cancelled=[key.id])
        if record.digest is None:
            message = f"{key.owner} has no claim {key.id}; if one is still in the queue, it will be cancelled"
            raise SandfleetError(Code.NOT_FOUND, message)
        return ReleaseReply()

    async def _release_batch(self, owner: str, batch: str) -> ReleaseReply:
        """A claim looks for the mark after its lock too, so either it cancels itself or we see that lock."""
        if self.by_whom:
            self.on_forced(owner, batch)
        if not await is_stored(self.records.mark_batch_released(owner, batch)):
            await self.unstored.add(owner, "batch", batch)
        await self.peers.tell_all(BatchReleased(owner=owner, batch=batch))
        # Also time for word of a lock that was written just before the mark.
        await asyncio.sleep(RELEASE_OVERLAP_SECONDS)
        reply = await self._release_matching(owner, Selector(()), batch)
        message = f"batch {batch} was released{self.by_whom}, with {len(reply.released)} sandboxes"
        self.events.emit("batch_released", message, owner=owner)
        return reply

    async def _release_matching(self, owner: str, selector: Selector, batch: str | None) -> ReleaseReply:
        # What is known already must be released even so.
        with contextlib.suppress(KubeError):
            await self.relister.relist_owner(owner, CATCH_UP_SECONDS)
        matching, cut_off = list[CachedSandbox](), list[CachedSandbox]()
        for sandbox in self.index.all_held(owner):
            if matches(sandbox, selector, batch):
                (matching if self.clusters.is_reachable(sandbox.key.cluster) else cut_off).append(sandbox)
        reply = ReleaseReply(more=len(matching) > RELEASES_PER_REQUEST)

        async def release(cached: CachedSandbox) -> None:
            if not self.can_write(cached.key.cluster):  # Its labels may be out of date.
                current = await self.index.cache.get_live(cached.key)
                if not (current and current.uid == cached.uid and matches(current, selector, batch)):
                    return
            await self._release(cached, reply)

        await for_each(matching[:RELEASES_PER_REQUEST], release, at_once=RELEASES_AT_ONCE)
        if cut_off and not reply.more:
            where = ", ".join(sorted({sandbox.key.cluster for sandbox in cut_off}))
            message = f"released {len(reply.released)}, but not the {len(cut_off)} in {where}"
            raise SandfleetError(Code.UNAVAILABLE, f"{message}, which does not answer; send this again later")
        return reply

    async def _release(self, sandbox: CachedSandbox, reply: ReleaseReply) -> None:
        # A claim that has no outcome yet would go on to take another.
        if sandbox.holder and await self.cancel_if_pending(sandbox.holder.claim, sandbox):
            reply.cancelled.append(sandbox.holder.claim.id)
            if sandbox.in_setup:
                return
        if sandbox.batch and not sandbox.deleting:
            await self.before_release(sandbox)
        why = f"released{self.by_whom}" if self.by_whom else None
        if await self.writer.end(sandbox, "released", why, current_actor.get()):
            reply.released.append(sandbox.id)
            if sandbox.holder:
                await self.recent.add(sandbox.holder.claim)
            message = f"released {sandbox.key.name}" + (self.by_whom and f", forced{self.by_whom}")
            self.events.emit("released", message, reason="released", **sandbox.about())
