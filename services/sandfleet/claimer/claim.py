"""Takes one request from wherever its record stands to an outcome."""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass

from sandfleet.bus import BusError, Mismatch
from sandfleet.claimer import metrics
from sandfleet.claimer.cold import ColdStarts
from sandfleet.claimer.holdings import Holdings
from sandfleet.claimer.locks import Claimable, lock_patch
from sandfleet.claimer.pools import Pools
from sandfleet.claimer.records import ClaimKey, Entry, Intent, Record, Records
from sandfleet.claimer.settings import ClaimerSettings
from sandfleet.claimer.stock import Ticket, WaitingRoom
from sandfleet.kube import HUB, Conflict, Forbidden, Key, KubeError, NotFound, Rejected
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.replies import ClaimMetrics, ClaimResult, State
from sandfleet.messages.requests import ClaimRequest
from sandfleet.resources import names
from sandfleet.resources.pool import Pool
from sandfleet.resources.sandbox import Sandbox
from sandfleet.resources.templates import member_name
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.tasks import wait_for_event

# Stock that is there may still be taken this long after the deadline, so the shortest timeout gets its try.
LAST_CHANCE_SECONDS = 5
# A request that was stored this long after a release of its id may have been sent before it.
RELEASE_OVERLAP_SECONDS = 0.25
RETRY_SECONDS = 0.25
STALE_RECHECK_SECONDS = 1

CANCELLED = SandfleetError(Code.CANCELLED, "the claim was released before it got a sandbox").info


@dataclass(frozen=True)
class Parts:
    runtime: Runtime[ClaimerSettings]
    records: Records
    holdings: Holdings
    pools: Pools
    cold: ColdStarts
    room: WaitingRoom


class NoRoomForCopy(Exception):
    """This claimer is full, but the claim was admitted elsewhere and must not fail for that."""


def recovered_record(holdings: Holdings, key: ClaimKey, record: Record | None) -> Record | None:
    """What Kubernetes says of a claim, if it shows a lock that the record has lost. It may have been handed
    out, so it becomes the outcome."""
    held = {sandbox.holder.lock: sandbox for sandbox in holdings.by_claim[key] if sandbox.holder}
    unknown = [lock for lock in held if record is None or lock.text not in record.locks]
    if not unknown or (record and (record.sandbox or record.cancelled)):
        return None
    if record and record.intent and any(lock.text == record.intent.lock for lock in held):
        return None
    lock = max(unknown, key=lambda lock: held[lock].version)
    return Record(
        digest=lock.digest,
        intent=_intent(held[lock], lock.text, "update"),
        sandbox=held[lock].summary(time.time()),
        metrics=ClaimMetrics(),
    )


def _intent(sandbox: Sandbox, lock: str, lock_type: str) -> Intent:
    return Intent(
        **sandbox.key._asdict(), uid=sandbox.uid, version=sandbox.version, lock=lock, lock_type=lock_type
    )


class Claim:
    """Any number of these may run for one id, here and on other claimers. The record decides between them."""

    def __init__(
        self, parts: Parts, owner: str, request: ClaimRequest, digest: str, size: int, submitted_at: float
    ) -> None:
        self._parts = parts
        self._key = ClaimKey(owner, request.id)
        self._pool_key = Key(HUB, request.namespace, request.pool)
        self._request = request
        self._digest = digest
        self._size = size
        self._submitted_at = submitted_at
        self._entry = Entry("")
        self._metrics = ClaimMetrics()
        self._tried: set[str] = set()
        self._lost: set[str] = set()
        """Locks that are known never to have landed."""
        self._last_error = ""
        self._seated = False
        self._created: Key | None = None
        self._cleanup = contextlib.ExitStack()
        self.wake = asyncio.Event()
        """Set it to make the claim read its record again."""

    async def run(self) -> ClaimResult:
        records = self._parts.records
        read = records.blank
        with self._cleanup:
            while True:
                try:
                    self.wake.clear()
                    self._entry, read = await read(self._key), records.load
                    result = await self._standing_result() or await self._advance()
                except Mismatch:
                    continue
                except BusError:
                    await asyncio.sleep(RETRY_SECONDS)
                    continue
                if result:
                    break
        if self._created:
            await self._parts.cold.discard(self._created)
        return result

    async def _standing_result(self) -> ClaimResult | None:
        """The answer, if the record already gives one."""
        known = self._entry.record
        if recovered := recovered_record(self._parts.holdings, self._key, known):
            await self._save(recovered)
        elif known and self._tried - {*known.locks, *self._lost}:
            await self._save(known)  # NATS lost the record under us, and another claimer has made a new one.
        record, stored_at = self._entry.record, self._entry.stored_at
        if record is None:
            return None
        if record.cancelled:
            return self._result(record)
        if record.release_requested and self._submitted_at <= stored_at + RELEASE_OVERLAP_SECONDS:
            return await self._settle(Record(digest=self._digest, error=CANCELLED))
        if record.error:
            # A request that was sent after the failure is tried afresh; a redelivered one is not.
            is_same_try = record.digest == self._digest and self._submitted_at <= stored_at
            return self._result(record) if is_same_try else None
        if record.digest not in (None, self._digest):
            conflict = SandfleetError(
                Code.CONFLICT, f"claim {self._key.id} was made before with another body"
            )
            return self._result(Record(error=conflict.info))
        if record.sandbox:
            as_it_is_now = await self._parts.holdings.describe_served(self._key.owner, record)
            return self._result(record.model_copy(update={"sandbox": as_it_is_now}))
        return None

    async def _advance(self) -> ClaimResult | None:
        """One attempt. None means: read the record and go on."""
        record = self._entry.record
        if record is None or not record.pending:
            record = Record(digest=self._digest, deadline=self._submitted_at + self._request.timeout_seconds)
        try:
            sandbox = await self._attempt(record)
        except SandfleetError as error:
            if error.code == Code.OVERLOADED and record.admitted:
                raise NoRoomForCopy from error
            return await self._settle(Record(digest=self._digest, error=error.info))
        except KubeError as error:
            self._last_error = f": {error}"
            self._metrics.retries += 1
            if time.time() >= record.deadline:
                return await self._settle(Record(digest=self._digest, error=self._timeout().info))
            await asyncio.sleep(RETRY_SECONDS)
            return None
        if sandbox is None:
            return None
        assert self._entry.record
        served = Record(
            digest=self._digest, intent=self._entry.record.intent, sandbox=sandbox.summary(time.time())
        )
        result = await self._settle(served)
        result.sandbox = self._parts.holdings.describe(sandbox)
        return result

    async def _attempt(self, record: Record) -> Claimable | None:
        if record.intent and record.intent.lock not in self._lost:
            with self._timed_lock():
                return await self._lock(record.intent, record.deadline)
        if time.time() > record.deadline + LAST_CHANCE_SECONDS:
            raise self._timeout()
        pool = await self._parts.pools.find(self._pool_key)
        if record.cold_name:
            return await self._take_cold(record, pool, record.cold_name)
        return await self._take_warm(record, pool)

    async def _take_warm(self, record: Record, pool: Pool) -> Claimable | None:
        runtime, pools, request = self._parts.runtime, self._parts.pools, self._request
        is_late = time.time() >= record.deadline
        # A stale cache may hide stock, so nothing is created on its word.
        may_create = request.create_on_no_stock and runtime.may_act(HUB) and not is_late
        patient = request.wait and not request.create_on_no_stock and not is_late
        ticket = Ticket(self._key.owner, pool.id, self._submitted_at, patient, self.wake.set)
        with pools.stock.queueing(ticket):
            if not ticket.called:
                await self._start_waiting(record, announce=not pools.stock.available(pool.id))
                await self._wait_until(record.deadline + (LAST_CHANCE_SECONDS if is_late else 0))
            if ticket.candidate and pools.is_current(pool):
                return await self._pick(record, ticket.candidate, "update")
        if not ticket.called or not pools.is_current(pool):
            return None
        if may_create:
            self._take_seat(record)
            await self._save(record.model_copy(update={"cold_name": member_name(request.pool)}))
        elif is_late or not request.wait:
            problem = pools.problem(pool.key)
            raise SandfleetError(
                Code.NO_STOCK, f"pool {request.pool} is empty" + (f" ({problem})" if problem else "")
            )
        else:
            self.wake.clear()
            await self._start_waiting(record, announce=True)
            await self._wait_until(min(record.deadline, time.time() + STALE_RECHECK_SECONDS))
        return None

    async def _take_cold(self, record: Record, pool: Pool, name: str) -> Claimable | None:
        cache, key = self._parts.holdings.cache, pool.key._replace(name=name)
        self._take_seat(record)
        with self._parts.cold.watching(key, self.wake.set):
            if cache.get(key) is None and self._created != key:
                await self._parts.cold.create(pool, name, record.deadline)
            self._created, sandbox = key, cache.get(key)
            if sandbox is None or sandbox.state(time.time()) is State.ENDED:
                why = (sandbox and sandbox.message) or "it was deleted"
                raise SandfleetError(Code.SETUP_FAILED, f"the new sandbox {name} did not start: {why}")
            if sandbox.available(time.time()):
                return await self._pick(record, sandbox, "create")
            started = time.time()
            woken = await wait_for_event(self.wake, record.deadline - started)
            self._metrics.wait_ready_seconds += time.time() - started
        if not woken:
            raise SandfleetError(
                Code.TIMEOUT, f"the new sandbox {name} was not ready in time. {sandbox.message}".strip()
            )
        return None

    async def _pick(self, record: Record, candidate: Sandbox, lock_type: str) -> Claimable | None:
        with self._timed_lock():
            lock = self._parts.holdings.keys.lock(candidate.id, *self._key, self._digest)
            intent = _intent(candidate, lock, lock_type)
            await self._save(record.model_copy(update={"intent": intent}))
            return await self._lock(intent, record.deadline)

    async def _lock(self, intent: Intent, deadline: float) -> Claimable | None:
        """None only once the sandbox has left the intent's version, after which that write can never land."""
        holdings, now = self._parts.holdings, time.time()
        sandbox = holdings.cache.get(intent.key)
        if sandbox and sandbox.locked_by(intent):
            return sandbox
        in_time = now <= deadline + LAST_CHANCE_SECONDS
        if in_time:
            self._tried.add(intent.lock)
            patch = lock_patch(self._key.owner, self._request, intent, now)
            try:
                kube = self._parts.runtime.kube(intent.cluster)
                written = await kube.patch(names.SANDBOXES, intent.namespace, intent.name, patch)
                await holdings.share_write(intent.cluster, written)
                return holdings.cache.remember(intent.cluster, written)
            except (Conflict, NotFound):
                pass
            except (Rejected, Forbidden) as error:
                code = Code.INVALID if isinstance(error, Rejected) else Code.FORBIDDEN
                raise SandfleetError(code, f"Kubernetes refused the claim: {error}") from error
        sandbox = await holdings.cache.confirm(intent.key)
        if sandbox and sandbox.locked_by(intent):
            return sandbox
        if not in_time:
            raise self._timeout()
        self._lost.add(intent.lock)
        self._metrics.retries += 1
        return None

    @contextlib.contextmanager
    def _timed_lock(self) -> Iterator[None]:
        started, retries, failed = time.monotonic(), self._metrics.retries, True
        try:
            yield
            failed = self._metrics.retries > retries
        finally:
            seconds = time.monotonic() - started
            self._metrics.pick_and_lock_seconds += seconds
            self._metrics.retry_cost_seconds += seconds if failed else 0

    async def _start_waiting(self, record: Record, *, announce: bool) -> None:
        """A claim that waits has a record, so that any claimer can cancel it or spot a conflict."""
        self._take_seat(record)
        if self._entry.record is not record:
            await self._save(record)
            if announce:
                self._emit("claim_waiting", f"waits for stock in pool {self._request.pool}")

    def _take_seat(self, record: Record) -> None:
        if not self._seated:
            self._cleanup.enter_context(self._parts.room.seat(self._key.owner, self._size))
            self._seated = True
        record.admitted = True

    async def _wait_until(self, moment: float) -> None:
        started = time.monotonic()
        await wait_for_event(self.wake, max(moment - time.time(), 0.001))
        self._metrics.wait_seconds += time.monotonic() - started

    async def _save(self, record: Record) -> None:
        record.abandoned = [*record.abandoned, *self._tried]
        self._entry = await self._parts.records.save(self._entry, record, never_landed=self._lost)

    async def _settle(self, record: Record) -> ClaimResult:
        """Store the outcome. Only the claimer that wins this write counts it and tells of it."""
        self._metrics.total_seconds = max(time.time() - self._submitted_at, 0)
        self._metrics.lock_type = record.intent.lock_type if record.intent else None
        record.metrics = self._metrics
        await self._save(record)
        metrics.observe(record.error.code if record.error else "claimed", self._metrics)
        if record.error:
            self._emit("claim_failed", record.error.message, reason=record.error.code)
        elif record.sandbox:
            took = f"{self._metrics.total_seconds * 1000:.0f} ms"
            self._emit("claimed", f"got {record.sandbox.name} in {took}", sandbox=record.sandbox.id)
        return self._result(record)

    def _result(self, record: Record) -> ClaimResult:
        status = "failed" if record.error else "claimed"
        return ClaimResult(
            id=self._key.id, status=status, sandbox=record.sandbox, error=record.error, metrics=record.metrics
        )

    def _timeout(self) -> SandfleetError:
        return SandfleetError(Code.TIMEOUT, f"no sandbox could be locked in time{self._last_error}")

    def _emit(self, kind: str, message: str, **about: str) -> None:
        cluster, namespace, pool = self._pool_key
        where = {"cluster": cluster, "namespace": namespace, "pool": pool}
        self._parts.runtime.events.emit(
            kind, message, owner=self._key.owner, claim=self._key.id, **where, **about
        )
