"""get, list, release and pools."""

import asyncio
import heapq
import time

from sandfleet.bus import Mismatch
from sandfleet.claimer.claim import CANCELLED, RELEASE_OVERLAP_SECONDS, Parts, recovered_record
from sandfleet.claimer.locks import Claimable
from sandfleet.claimer.metrics import CLAIMS
from sandfleet.claimer.records import ClaimKey, Entry, Record
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.labels import Selector
from sandfleet.messages.replies import GetReply, ListReply, PoolsReply, ReleaseReply, SandboxInfo
from sandfleet.messages.requests import GetRequest, ListRequest, PoolsRequest, ReleaseRequest
from sandfleet.runtime.tasks import for_each

# With the largest sandbox on top, a page still fits NATS's default limit of 1 MiB.
PAGE_BYTES = 512 << 10
POOLS_PER_PAGE = 500
RELEASES_PER_REQUEST = 1000
RELEASES_AT_ONCE = 8


class Verbs:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._holdings = parts.holdings
        self._records = parts.records

    async def get(self, owner: str, request: GetRequest) -> GetReply:
        if request.claim:
            return GetReply(sandbox=await self._get_by_claim(ClaimKey(owner, request.claim)))
        assert request.sandbox
        sandbox = await self._held(owner, request.sandbox)
        if sandbox and not sandbox.deleting:
            return GetReply(sandbox=self._holdings.describe(sandbox))
        ended = await self._records.ending(owner, request.sandbox) or (
            sandbox and self._holdings.describe(sandbox)
        )
        if not ended:
            raise _no_such("sandbox", owner, request.sandbox)
        return GetReply(sandbox=ended)

    async def list_sandboxes(self, owner: str, request: ListRequest) -> ListReply:
        """In order of id, so that pages neither skip nor repeat while sandboxes come and go."""
        later = (
            s for s in self._matching(owner, Selector.parse(request.selector)) if s.id > request.page_token
        )
        found = heapq.nsmallest(request.limit + 1, later, key=lambda sandbox: sandbox.id)
        page, size = [], 0
        for sandbox in found[: request.limit]:
            page.append(self._holdings.describe(sandbox))
            size += len(page[-1].encode())
            if size > PAGE_BYTES:
                break
        return ListReply(sandboxes=page, next_page_token=page[-1].id if len(found) > len(page) else None)

    async def pools(self, _: str, request: PoolsRequest) -> PoolsReply:
        pools = self._parts.pools
        wanted = (pool for pool in pools.cache.values() if request.namespace in (None, pool.key.namespace))
        later = (pool for pool in wanted if str(pool.key) > request.page_token)
        page = heapq.nsmallest(POOLS_PER_PAGE, later, key=lambda pool: str(pool.key))
        next_page_token = str(page[-1].key) if len(page) == POOLS_PER_PAGE else None
        return PoolsReply(pools=[pools.describe(pool) for pool in page], next_page_token=next_page_token)

    async def release(self, owner: str, request: ReleaseRequest) -> ReleaseReply:
        if request.selector:
            return await self._release_matching(owner, Selector.parse(request.selector))
        if request.claim:
            return await self._release_claim(ClaimKey(owner, request.claim))
        assert request.sandbox
        sandbox = await self._held(owner, request.sandbox)
        if sandbox is None and await self._records.ending(owner, request.sandbox) is None:
            raise _no_such("sandbox", owner, request.sandbox)
        return ReleaseReply(released=[sandbox.id] if sandbox and await self._release(sandbox) else [])

    async def _held(self, owner: str, sandbox_id: str) -> Claimable | None:
        sandbox = self._holdings.by_id.first(sandbox_id)
        if sandbox and not sandbox.locked:  # News of its claim may still be on the way.
            sandbox = await self._holdings.cache.confirm(sandbox.key)
        is_owners = sandbox and sandbox.id == sandbox_id and sandbox.holder and sandbox.owner == owner
        return sandbox if is_owners else None

    def _matching(self, owner: str, selector: Selector) -> list[Claimable]:
        return [sandbox for sandbox in self._holdings.by_owner[owner] if _matches(sandbox, selector)]

    async def _get_by_claim(self, key: ClaimKey) -> SandboxInfo:
        record = (await self._records.load(key)).record
        record = recovered_record(self._holdings, key, record) or record
        if record and record.sandbox:
            return await self._holdings.describe_served(key.owner, record)
        if record and record.pending:
            raise SandfleetError(
                Code.WRONG_STATE, f"claim {key.id} is still waiting for a sandbox", retryable=True
            )
        if record and record.error:
            raise SandfleetError(Code.NOT_FOUND, f"claim {key.id} got no sandbox: {record.error.message}")
        raise _no_such("claim", *key)

    async def _release_claim(self, key: ClaimKey) -> ReleaseReply:
        while True:
            entry = await self._records.load(key)
            record = recovered_record(self._holdings, key, entry.record) or entry.record
            if record and record.sandbox:
                sandbox = await self._holdings.served_by(record)
                if record is not entry.record:
                    try:  # So that the id stays spent, and a second release finds it.
                        await self._records.save(entry, record)
                    except Mismatch:
                        continue
                return ReleaseReply(released=[sandbox.id] if sandbox and await self._release(sandbox) else [])
            if record and record.cancelled:
                return ReleaseReply()
            try:
                if record and record.pending:
                    return await self._cancel(key, entry, record)
                return await self._cancel_if_queued(key, entry, record or Record())
            except Mismatch:
                continue

    async def _cancel(self, key: ClaimKey, entry: Entry, record: Record) -> ReleaseReply:
        await self._records.save(entry, Record(digest=record.digest, error=CANCELLED))
        await self._holdings.announce_cancellation(key)
        CLAIMS.labels(Code.CANCELLED).inc()
        about = {"owner": key.owner, "claim": key.id, "reason": CANCELLED.code}
        self._parts.runtime.events.emit("claim_failed", CANCELLED.message, **about)
        return ReleaseReply(cancelled=[key.id])

    async def _cancel_if_queued(self, key: ClaimKey, entry: Entry, record: Record) -> ReleaseReply:
        """A release can overtake its claim. It leaves word, and answers only once that word has stopped
        applying to new requests, so that a claim sent after the answer is served."""
        await self._records.save(entry, record.model_copy(update={"release_requested": True}))
        await self._holdings.announce_cancellation(key)
        await asyncio.sleep(RELEASE_OVERLAP_SECONDS)
        since = (await self._records.load(key)).record
        if since and since.cancelled:
            return ReleaseReply(cancelled=[key.id])
        if record.digest is None:
            message = f"{key.owner} has no claim {key.id}; if one is still in the queue, it will be cancelled"
            raise SandfleetError(Code.NOT_FOUND, message)
        return ReleaseReply()

    async def _release_matching(self, owner: str, selector: Selector) -> ReleaseReply:
        matching = self._matching(owner, selector)
        reply = ReleaseReply(more=len(matching) > RELEASES_PER_REQUEST)

        async def release(cached: Claimable) -> None:
            if not self._parts.runtime.may_act(cached.key.cluster):  # Its labels may be out of date.
                current = await self._holdings.cache.confirm(cached.key)
                if not (current and current.uid == cached.uid and _matches(current, selector)):
                    return
            if await self._release(cached):
                reply.released.append(cached.id)

        await for_each(matching[:RELEASES_PER_REQUEST], release, at_once=RELEASES_AT_ONCE)
        return reply

    async def _release(self, sandbox: Claimable) -> bool:
        if sandbox.deleting or not sandbox.holder:
            return False
        # First, or a claimer that sees the deletion would note it as one that nobody asked for.
        await self._records.note_ending(sandbox.holder.claim.owner, sandbox.ending(time.time(), "released"))
        deleted = await self._holdings.delete(sandbox, unchanged=False)
        if deleted:
            self._parts.runtime.events.emit("released", f"released {sandbox.key.name}", **sandbox.about())
        return deleted


def _matches(sandbox: Claimable, selector: Selector) -> bool:
    return sandbox.holder is not None and not sandbox.deleting and selector.matches(sandbox.holder.labels)


def _no_such(kind: str, owner: str, name: str) -> SandfleetError:
    return SandfleetError(Code.NOT_FOUND, f"{owner} has no {kind} {name}")
