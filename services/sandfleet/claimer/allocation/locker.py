"""Finds a claim its sandbox, warm, starting or new, and locks it."""

import contextlib
import time
from collections.abc import Iterator

from sandfleet.bus import BusError
from sandfleet.claimer.allocation.claim_run import Progress
from sandfleet.claimer.allocation.sources.new import too_many_creates
from sandfleet.claimer.model.agent_plan import lacking
from sandfleet.claimer.model.claim_patches import add_image, lock_patch
from sandfleet.claimer.model.lifetime_patches import nothing_to_keep
from sandfleet.claimer.model.request import ResolvedOptions
from sandfleet.claimer.model.sandbox import CachedSandbox, intent_for
from sandfleet.claimer.scheduling.multi_cluster import MultiClusterTicket
from sandfleet.claimer.scheduling.rate_limit import Grant
from sandfleet.claimer.scheduling.stock import Ticket
from sandfleet.claimer.state.record_store import Intent, Record
from sandfleet.kube import Forbidden, Key, Rejected, clock
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.replies import Step
from sandfleet.resources.sandboxes.pool import Pool
from sandfleet.resources.sandboxes.sandbox import Sandbox
from sandfleet.resources.sandboxes.templates import warm_sandbox_name

# Stock that is there may still be taken this long after the deadline, so the shortest timeout gets its try.
LAST_CHANCE_SECONDS = 5
STALE_RECHECK_SECONDS = 1


class OutOfTime(Exception):
    pass


class Taking:
    """Its methods return the locked sandbox, or None for: read the record and go on."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._parts = progress.parts
        self._order = progress.order
        self._metrics = progress.metrics
        self._permit: Grant | None = None
        self._created: set[Key] = set()

    async def take(self, record: Record, terms: ResolvedOptions, pool: Pool) -> CachedSandbox | None:
        """`pool` is the hub's."""
        if terms.needs_volumes and "template" in pool.spec and not pool.spec.get("volumeClaimTemplates"):
            raise nothing_to_keep(f"pauseOnExpiry: pool {pool.key.name}")
        if key := record.cold_key:
            if there := self._parts.pools.cache.get(key._replace(name=pool.key.name)):
                return await self._take_cold(record, terms, there, key.name)
            await self._progress.save(record, cold_name=None, cold_place=None, intent=None)
            return None
        return await self._take_member(record, terms, pool)

    async def repeat(self, record: Record, terms: ResolvedOptions, intent: Intent) -> CachedSandbox | None:
        with self._timed_lock():
            return await self._lock(intent, terms, record.deadline)

    async def discard_unlocked(self, record: Record) -> None:
        """What was created for the claim, here or by a claimer that has died, and never came to be locked."""
        order, cache = self._order, self._parts.holdings.cache
        for key in self._created.union([record.cold_key] if record.cold_key else []):
            if not ((sandbox := cache.get(key)) and sandbox.locked):
                await self._parts.cold.discard(key)
                with contextlib.suppress(BusError):
                    limit = self._parts.owners.policy(order.owner).max_sandboxes
                    await self._parts.quota.withdraw(order.key, limit, key)

    async def _take_member(self, record: Record, terms: ResolvedOptions, pool: Pool) -> CachedSandbox | None:
        progress, pools, order = self._progress, self._parts.pools, self._order
        is_late = clock.now() >= record.deadline
        is_paced = self._permit is not None and not self._permit.granted
        patient = not is_late and (is_paced or (terms.wait and not terms.create_on_no_stock))
        speculates = terms.speculate and not is_late
        ticket = Ticket(order.owner, pool.id, order.submitted_at, patient, progress.wake.set, speculates)
        clusters = self._parts.hosts.asked_for(order.request)
        usable = {each.id: each for each in pools.usable(pool.key, clusters)}
        places = MultiClusterTicket(
            [(pools.stocks[each.key.cluster], id_) for id_, each in usable.items()], ticket
        )
        with places.queueing():
            if not places.woken:
                step = Step.WAITING_TO_CREATE if is_paced else Step.WAITING_FOR_STOCK
                await self._start_waiting(record, step, announce=not places.has_stock)
                until = record.deadline + (LAST_CHANCE_SECONDS if is_late else 0)
                self._metrics.wait_seconds += await progress.wait_until(until)
                record = progress.record
            if candidate := places.candidate:
                there = usable[candidate.warm_pool_id or ""]
                if not (pools.is_current(pool) and pools.is_current(there)) or pools.why_avoided(there):
                    return None
                lock_type = "update" if candidate.available(clock.now()) else "speculate"
                return await self._pick(record, terms, candidate, lock_type)
        if places.woken and places.is_in_every_queue and pools.is_current(pool):
            await self._face_empty_pool(record, terms, is_late, clusters)
        return None

    async def _face_empty_pool(
        self, record: Record, terms: ResolvedOptions, is_late: bool, clusters: set[str] | None
    ) -> None:
        progress, pool_key = self._progress, self._order.pool_key
        usable = self._parts.pools.usable(pool_key, clusters)
        # A stale cache may hide stock, so nothing is created on its word.
        first = next((pool.key for pool in usable if self._parts.runtime.can_write(pool.key.cluster)), None)
        if terms.create_on_no_stock and not is_late and first:
            progress.take_seat(record)
            if self._permit is None:
                queueing = self._parts.cold.pacer.queueing(self._order.owner, progress.wake.set)
                self._permit = progress.cleanup.enter_context(queueing)
            if self._permit.granted:
                name, place = warm_sandbox_name(pool_key.name), None if first == pool_key else first[:2]
                await progress.save(record, cold_name=name, cold_place=place, step=Step.CREATING)
                self._permit = None
        elif is_late and self._permit:
            raise too_many_creates()
        elif is_late or not terms.wait:
            problem = self._parts.pools.problem(pool_key, clusters)
            raise SandfleetError(
                Code.NO_STOCK, f"pool {pool_key.name} is empty" + (f" ({problem})" if problem else "")
            )
        else:
            progress.wake.clear()
            await self._start_waiting(record, Step.WAITING_FOR_STOCK, announce=True)
            until = min(record.deadline, clock.now() + STALE_RECHECK_SECONDS)
            self._metrics.wait_seconds += await progress.wait_until(until)

    async def _take_cold(
        self, record: Record, terms: ResolvedOptions, pool: Pool, name: str
    ) -> CachedSandbox | None:
        cache, key = self._parts.holdings.cache, pool.key._replace(name=name)
        self._progress.take_seat(record)
        if cache.get(key) is None and key not in self._created:
            await self._parts.quota.admit(self._order.key, terms.policy.max_sandboxes, key)
            await self._parts.cold.create(pool, name, self._order.request.image, record.deadline)
        self._created.add(key)
        sandbox = cache.get(key)
        if sandbox is None or sandbox.locked:
            if sandbox and sandbox.holder and sandbox.holder.claim == self._order.key:
                return None  # By another claimer, which has changed the record.
            raise SandfleetError(Code.SETUP_FAILED, f"the new sandbox {name} was deleted or taken")
        return await self._pick(record, terms, sandbox, "create")

    async def _pick(
        self, record: Record, terms: ResolvedOptions, candidate: Sandbox, lock_type: str
    ) -> CachedSandbox | None:
        order, now, ready_by = self._order, clock.now(), None
        image = order.request.image
        if problem := lacking(order.request, candidate.features):
            raise SandfleetError(
                Code.NO_STOCK, f"the stock is still of an older template, in which {problem}"
            )
        if terms.needs_volumes and not candidate.has_volumes:
            raise nothing_to_keep(f"pauseOnExpiry: the stock of pool {candidate.pool}")
        if not candidate.available(now) or (image and candidate.images[:1] != (image,)):
            if now >= record.deadline:  # It would spend a sandbox that it has no time to wait for.
                raise OutOfTime
            self._progress.take_seat(record)
            ready_by = min(now + terms.wait_ready_seconds, record.deadline)
        elif candidate.runs_agent and not order.request.skip_init_runtime:
            self._progress.take_seat(record)
            ready_by = min(now + terms.wait_ready_seconds, max(record.deadline, now + LAST_CHANCE_SECONDS))
        with self._timed_lock():
            lock = self._parts.holdings.keys.lock(candidate.id, *order.key, order.digest)
            intent = intent_for(candidate, lock, lock_type, ready_by)
            await self._progress.save(record, intent=intent, step=Step.LOCKING)
            return await self._lock(intent, terms, record.deadline)

    async def _lock(self, intent: Intent, terms: ResolvedOptions, deadline: float) -> CachedSandbox | None:
        """None only once the sandbox has left the intent's version, after which that write can never land."""
        cache = self._parts.holdings.cache
        sandbox = cache.get(intent.key)
        if sandbox and sandbox.locked_by(intent):
            return sandbox
        last_chance = deadline + LAST_CHANCE_SECONDS
        in_time = clock.now() <= (last_chance if intent.ready_by is None else max(deadline, intent.ready_by))
        if in_time and (written := await self._write(intent, terms, deadline)):
            return written
        sandbox = await cache.get_live(intent.key)
        if sandbox and sandbox.locked_by(intent):
            return sandbox
        if not in_time:
            raise OutOfTime
        self._progress.lost.add(intent.lock)
        self._metrics.retries += 1
        return None

    async def _write(self, intent: Intent, terms: ResolvedOptions, deadline: float) -> CachedSandbox | None:
        holdings, quota, order = self._parts.holdings, self._parts.quota, self._order
        image, whole = order.request.image, None
        if image and intent.ready_by is not None:
            whole = await holdings.cache.get_live_json(intent.key)
            if whole is None or int(whole["metadata"]["resourceVersion"]) != intent.version:
                return None
        await quota.admit(order.key, terms.policy.max_sandboxes, intent.key, intent.uid, intent.version)
        patch = lock_patch(order, terms, intent, deadline, clock.now())
        self._progress.tried.add(intent.lock)
        try:
            return await holdings.write(
                intent.key, intent.version, add_image(patch, whole, image) if whole and image else patch
            )
        except (Rejected, Forbidden) as error:
            await quota.withdraw(order.key, terms.policy.max_sandboxes, intent.key)
            code = Code.INVALID if isinstance(error, Rejected) else Code.FORBIDDEN
            raise SandfleetError(code, f"Kubernetes refused the claim: {error}") from error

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

    async def _start_waiting(self, record: Record, step: Step, *, announce: bool) -> None:
        """A claim that waits has a record, so that any claimer can cancel it or spot a conflict."""
        self._progress.take_seat(record)
        if (before := record.step) != step:
            await self._progress.save(record, step=step, intent=None)
            if announce and before != Step.LOCKING:
                what = "stock" if step is Step.WAITING_FOR_STOCK else "stock, or its turn to create one,"
                self._progress.emit("claim_waiting", f"waits for {what} in pool {record.pool}", reason=step)
