"""Takes one request from wherever its record stands to an outcome."""

import asyncio
from collections.abc import Awaitable

from sandfleet.bus import BusError, SequenceConflict
from sandfleet.claimer import metrics
from sandfleet.claimer.allocation.checks import check_caller
from sandfleet.claimer.allocation.claim_run import Progress
from sandfleet.claimer.allocation.locker import LAST_CHANCE_SECONDS, OutOfTime, Taking
from sandfleet.claimer.allocation.setup import Setup, check_budget
from sandfleet.claimer.model.failures import setup_failed
from sandfleet.claimer.model.recovery import recovered_record, served
from sandfleet.claimer.model.request import ResolvedOptions, SubmittedClaim, resolve_options
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.parts import Parts
from sandfleet.claimer.state.record_store import CANCELLED, RELEASE_OVERLAP_SECONDS, Record
from sandfleet.kube import HUB, KubeError, clock
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.replies import ClaimResult, Step
from sandfleet.resources.sandboxes.pool import Pool

RETRY_SECONDS = 0.25


class NoRoomForCopy(Exception):
    """This claimer is full, but the claim was admitted elsewhere and must not fail for that."""


class Claim:
    """Any number of these may run for one id, here and on other claimers. The record decides between them."""

    def __init__(self, parts: Parts, order: SubmittedClaim) -> None:
        self.order = order
        self.progress = Progress(parts, order)
        self._parts = parts
        self._key = order.key
        self._taking = Taking(self.progress)
        self._setup = Setup(self.progress)
        self._last_error = ""

    async def run(self) -> ClaimResult:
        records, progress = self._parts.records, self.progress
        read = records.blank
        with progress.cleanup:
            while True:
                try:
                    progress.wake.clear()
                    progress.entry, read = await read(self._key), records.load
                    result = await self._standing_result() or await self._advance()
                except SequenceConflict:
                    continue
                except BusError:
                    await asyncio.sleep(RETRY_SECONDS)
                    continue
                if result:
                    break
        if result.error:
            await self._setup.remove_abandoned(result.error.message)
        if not progress.record.pending:  # If it is, this was a conflict, and they are another body's.
            await self._taking.discard_unlocked(progress.record)
        return result

    async def _standing_result(self) -> ClaimResult | None:
        """The answer, if the record already gives one."""
        progress, order = self.progress, self.order
        known = progress.entry.record
        if recovered := recovered_record(self._parts.holdings.by_claim[self._key], known):
            await progress.save(recovered)
        elif known and progress.tried - {*known.locks, *progress.lost}:
            await progress.save(
                known
            )  # NATS lost the record under us, and another claimer has made a new one.
        record, stored_at = progress.entry.record, progress.entry.stored_at
        if record is None:
            return None
        if record.cancelled:
            return self._result(record)
        if record.release_requested and order.submitted_at <= stored_at + RELEASE_OVERLAP_SECONDS:
            return await self._settle(Record(digest=order.digest, error=CANCELLED))
        if record.error and not record.sandbox:
            # A request that was sent after the failure is tried afresh; a redelivered one is not. Nor is one
            # that has used up its sandboxes.
            stands = order.submitted_at <= stored_at or bool(record.failures)
            return self._result(record) if order.has_digest(record.digest) and stands else None
        if record.digest is not None and not order.has_digest(record.digest):
            conflict = SandfleetError(
                Code.CONFLICT, f"claim {self._key.id} was made before with another body"
            )
            return self._result(Record(error=conflict.info))
        if record.sandbox:
            as_it_is_now = await self._parts.holdings.describe_served(record)
            return self._result(record.model_copy(update={"sandbox": as_it_is_now}))
        return None

    async def _advance(self) -> ClaimResult | None:
        """One attempt. None means: read the record and go on."""
        progress, order, request = self.progress, self.order, self.order.request
        record = progress.entry.record
        if record is None or not record.pending:
            deadline = self._parts.nats_clock.as_hub_time(order.submitted_at) + request.timeout_seconds
            record = Record(
                digest=order.digest, namespace=request.namespace, pool=request.pool, deadline=deadline
            )
        try:
            await self._check_not_released()
            sandbox = await self._attempt(record)
            if sandbox is None:
                return None
            await self._check_not_released()  # A release that came before the lock has not seen this sandbox.
            await check_caller(self._parts, order)
        except OutOfTime:
            return await self._fail(record, self._timeout())
        except SandfleetError as error:
            if error.code == Code.OVERLOADED and record.admitted:
                raise NoRoomForCopy from error
            return await self._fail(record, error)
        except KubeError as error:
            self._last_error = f": {error}"
            progress.metrics.retries += 1
            if not self._silent_member(progress.entry.record):
                if clock.now() >= record.deadline:
                    return await self._fail(record, self._timeout())
                await asyncio.sleep(RETRY_SECONDS)
            return None
        result = await self._settle(served(progress.record, sandbox))
        result.sandbox = self._parts.holdings.describe(sandbox)
        return result

    async def _attempt(self, record: Record) -> CachedSandbox | None:
        """The sandbox, once it may be handed out."""
        if member := self._silent_member(record):
            await self._leave(record, member)
            return None
        if record.intent:
            terms = self._terms(self._parts.pools.cache.get(self.order.pool_key))
            if record.intent.lock not in self.progress.lost:
                return await self._lock_and_set_up(self._taking.repeat(record, terms, record.intent), terms)
            if record.step == Step.WAITING_READY:
                await self._setup.give_up(f"{record.intent.name} did not get ready: it was deleted")
                return None
        if clock.now() > record.deadline + LAST_CHANCE_SECONDS:
            raise OutOfTime
        policy, request = self._parts.owners.policy(self._key.owner), self.order.request
        # First, so that an owner learns nothing of the pools in other namespaces.
        policy.check_namespace(self._key.owner, request.namespace)
        pool = await self._parts.pools.find(self.order.pool_key)
        self._parts.pools.check_members(pool)
        terms = self._terms(pool)
        check_budget(record, terms)
        if request.image:
            await self._parts.pools.check_image(pool, request.image)
        await self._parts.agents.check(pool, request)
        self._parts.quota.check(self._key, policy.max_sandboxes)
        return await self._lock_and_set_up(self._taking.take(record, terms, pool), terms)

    async def _leave(self, record: Record, member: str) -> None:
        """That abandons its lock there, so one that has landed is removed when the member is back."""
        self.progress.emit("claim_moved", f"gives up on {member}, which does not answer")
        await self.progress.save(record, intent=None, cold_name=None, cold_place=None, step=None)

    def _silent_member(self, record: Record | None) -> str | None:
        member = _member_in_use(record)
        return member if member and self._parts.hosts.is_unreachable(member) else None

    async def _lock_and_set_up(
        self, locking: Awaitable[CachedSandbox | None], terms: ResolvedOptions
    ) -> CachedSandbox | None:
        """Only a failed lock counts against a member. A failure in setup may be the hub's or the request's,
        and leaving for that would cost one warm sandbox after another."""
        try:
            locked = await locking
        except KubeError as error:
            if member := _member_in_use(self.progress.entry.record):
                self._parts.hosts.doubt(member, str(error))
            raise
        return await self._setup.advance(locked, terms) if locked and locked.in_setup else locked

    def _terms(self, pool: Pool | None) -> ResolvedOptions:
        defaults = pool.spec.get("claimDefaults", {}) if pool else {}
        return resolve_options(self.order, defaults, self._parts.owners.policy(self._key.owner))

    async def _check_not_released(self) -> None:
        order, batch = self.order, self.order.request.batch
        owner, submitted_at, unstored = order.owner, order.submitted_at, self._parts.unstored_releases
        if unstored.covers(owner, "claim", self._key.id, submitted_at):
            raise SandfleetError(Code.CANCELLED, CANCELLED.message)
        if batch and (
            unstored.covers(owner, "batch", batch, submitted_at)
            or await self._parts.records.batch_released_since(owner, batch, submitted_at)
        ):
            raise SandfleetError(
                Code.CANCELLED, f"batch {batch} was released before this claim got a sandbox"
            )

    async def _fail(self, record: Record, error: SandfleetError) -> ClaimResult:
        if record.failures and error.retryable:  # A retry would spend more sandboxes on the same request.
            error = setup_failed(record.failures)
        return await self._settle(record.outcome(error=error.info))

    async def _settle(self, record: Record) -> ClaimResult:
        """Store the outcome. Only the claimer that wins this write counts it and tells of it."""
        progress, measured = self.progress, self.progress.metrics
        measured.total_seconds = max(self._parts.nats_clock.now() - self.order.submitted_at, 0)
        measured.lock_type = record.intent.lock_type if record.intent else None
        record.metrics = measured
        await progress.save(record)
        metrics.observe(record.error.code if record.error else "claimed", measured)
        about = {"sandbox": record.sandbox.id} if record.sandbox else {}
        if record.error:
            progress.emit("claim_failed", record.error.message, reason=record.error.code, **about)
        elif record.sandbox:
            took = f"{measured.total_seconds * 1000:.0f} ms"
            progress.emit("claimed", f"got {record.sandbox.name} in {took}", **about)
        return self._result(record)

    def _result(self, record: Record) -> ClaimResult:
        status = "failed" if record.error else "claimed"
        return ClaimResult(
            id=self._key.id, status=status, sandbox=record.sandbox, error=record.error, metrics=record.metrics
        )

    def _timeout(self) -> SandfleetError:
        return SandfleetError(Code.TIMEOUT, f"no sandbox could be locked in time{self._last_error}")


def _member_in_use(record: Record | None) -> str | None:
    """The member in which a pending claim locks or creates a sandbox."""
    if record is None or not record.pending:
        return None
    key = record.intent.key if record.intent else record.cold_key
    return key.cluster if key and key.cluster != HUB else None
