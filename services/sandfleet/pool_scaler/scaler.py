"""Reconciles one SandboxSet: look up, decide, write in growing batches, report."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from prometheus_client import Gauge

from sandfleet.kube import HUB, Json, Key, KubeError, clock
from sandfleet.pool_scaler.backoff import cause_of_death
from sandfleet.pool_scaler.history import History
from sandfleet.pool_scaler.listing import NamespaceListing
from sandfleet.pool_scaler.plan import PoolSandboxes, Target, floor_of, plan
from sandfleet.pool_scaler.revisions import good_after, was_edited_at_size_zero, without_defaults
from sandfleet.pool_scaler.settings import PoolScalerSettings
from sandfleet.pool_scaler.status import FILLING, FULL, Verdict, judge, stale_status, status_of, why_halted
from sandfleet.pool_scaler.writes import Removal, SandboxWrites
from sandfleet.resources import conditions
from sandfleet.resources.declared import Declared
from sandfleet.resources.sandboxes.confinement import changes_confinement
from sandfleet.resources.sandboxes.last_good import (
    INVALID_MEMBERS,
    INVALID_SPEC,
    TEMPLATE_NOT_FOUND,
    keeping,
    last_good,
)
from sandfleet.resources.sandboxes.pool import Pool
from sandfleet.resources.sandboxes.sandbox import Sandbox
from sandfleet.resources.sandboxes.templates import (
    InvalidSpec,
    MissingTemplate,
    Template,
    UnknownField,
    fetch_template,
    referenced_name,
    template_of,
)
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.clusters.connections import Clusters
from sandfleet.runtime.controller.reconciler import earliest
from sandfleet.runtime.signals import Signal

MAX_BATCH = 256
# A pool gives up its worker after this long, so that one large pool holds up no other.
TURN_SECONDS = 1
STATUS_PAUSE_SECONDS = 0.25
# A pass costs time for each sandbox, so the larger the pool, the longer its changes are gathered.
GATHER_SECONDS_PER_SANDBOX = 0.00005
# A refill competes with the claim's init and first command, for the API server and often for the node.
HEAD_START_SECONDS = 0.1

# The cluster is empty for the hub.
_LABELS = ["namespace", "name", "cluster"]
DESIRED = Gauge("sandboxset_desired_replicas", "Its spec.replicas, or what is announced if more.", _LABELS)
REPLICAS = Gauge("sandboxset_replicas", "Warm sandboxes that are starting or available.", _LABELS)
AVAILABLE = Gauge("sandboxset_available_replicas", "Warm sandboxes that can be claimed.", _LABELS)
GAUGES = (DESIRED, REPLICAS, AVAILABLE)

_Inputs = list[tuple[str, int]]
"""The UID and generation of a pool and of its SandboxTemplate."""


@dataclass
class _PoolState:
    """What a leader knows of one pool beyond the caches. It goes with the pool's UID and with the term."""

    uid: str
    batch_size: int
    history: History
    listing: NamespaceListing
    listed: bool = False
    unsure: set[str] = field(default_factory=set)
    status_written_at: float = 0


class PoolScaler:
    def __init__(
        self,
        settings: PoolScalerSettings,
        clusters: Clusters,
        pools: Cache[Pool],
        templates: Cache[Declared],
        sandboxes: Cache[Sandbox],
        writes: SandboxWrites,
        can_write: Callable[[str], bool],
    ) -> None:
        self._settings = settings
        self._clusters = clusters
        self._pools = pools
        self._templates = templates
        self._sandboxes = sandboxes
        self._writes = writes
        self._can_write = can_write
        self.due: Signal[[Key]] = Signal()
        self.due_within: Signal[[Key, float]] = Signal()
        self._by_set = sandboxes.index(lambda sandbox: sandbox.warm_pool_id)
        self._by_id = pools.index(lambda pool: pool.id)
        self._by_template = pools.index(_template_key)
        self._states: dict[Key, _PoolState] = {}
        self._listings: WeakValueDictionary[tuple[str, str], NamespaceListing] = WeakValueDictionary()

    def end_term(self) -> None:
        self._states.clear()
        self._listings.clear()
        for gauge in GAUGES:
            gauge.clear()

    def on_pool_change(self, old: Pool | None, new: Pool | None) -> None:
        if old and (new is None or new.deleting):
            for gauge in GAUGES:
                gauge.remove(*_labels_of(old))
            if old.key.cluster not in self._clusters:
                self._states.pop(old.key, None)
        # Not for our own status writes: a failure's message differs each time, and would retry it at once.
        before, after = (
            each and (each.uid, each.generation, each.deleting, each.withdrawn, each.floors)
            for each in (old, new)
        )
        if before != after and (pool := new or old):
            self.due.emit(pool.key)

    def on_template_change(self, old: Declared | None, new: Declared | None) -> None:
        if template := new or old:
            for pool in self._by_template[template.key]:
                self.due.emit(pool.key)

    def on_sandbox_change(self, old: Sandbox | None, new: Sandbox | None) -> None:
        # Its create has landed, and another by that name would bring it back after its end.
        if new and (state := self._states.get(new.key._replace(name=new.pool))):
            state.unsure.discard(new.key.name)
        pools = {pool.key: pool for each in (old, new) if each and (pool := self._pool_concerned(each))}
        for key, pool in pools.items():
            can_wait = new and new.locked and new.runs_agent and pool.status.get("availableReplicas", 0) > 1
            gather = self._by_set.count(pool.id) * GATHER_SECONDS_PER_SANDBOX
            self.due_within.emit(key, max(gather, HEAD_START_SECONDS if can_wait else 0))
            if state := self._states.get(key):
                state.history.note_change(old, new, clock.now())

    def _pool_concerned(self, sandbox: Sandbox) -> Pool | None:
        """The sandbox's pool, or the pool whose rollout it was a trial for when it was claimed."""
        if sandbox.warm_pool_id:
            return self._by_id.first(sandbox.warm_pool_id)
        key = sandbox.key._replace(name=sandbox.pool)
        state = self._states.get(key)
        return self._pools.get(key) if state and state.history.trust.follows(sandbox) else None

    async def reconcile(self, key: Key) -> float | None:
        pool = self._pools.get(key)
        if pool is None or pool.deleting:
            self._states.pop(key, None)
            return None
        state = self._states.get(key)
        if state is None or state.uid != pool.uid:
            history = History(self._settings.trust_seconds)
            listing = self._listings.setdefault(key[:2], NamespaceListing(self._sandboxes, *key[:2]))
            state = _PoolState(pool.uid, self._settings.initial_batch_size, history, listing)
            self._states[key] = state
        inputs = self._inputs(key)
        try:
            template = await self._template(pool)
            template.check_for_pool(pool.status)
            target = Target.of(pool.spec, template.revision)
        except InvalidSpec as error:
            return await self._reconcile_invalid(pool, state, error, inputs)
        is_settled = pool.status.get("currentRevision") == target.revision
        good = template if is_settled else await self._last_good(pool, state, target.revision)
        if good and (changes_confinement(template.pod, good.pod) or template.firewall != good.firewall):
            good = None
        try:
            again_at = await self._scale(pool, state, template, good, target, inputs)
        except KubeError as error:
            state.batch_size, state.status_written_at = self._settings.initial_batch_size, 0
            await self._report(pool, state, template, good, Verdict("WriteFailed", str(error)))
            raise
        return earliest(again_at, await self._report(pool, state, template, good))

    async def _reconcile_invalid(
        self, pool: Pool, state: _PoolState, error: InvalidSpec, inputs: _Inputs
    ) -> float | None:
        # Its template may have been withdrawn with it, and it cannot go while it has stock.
        stock = [each for each in self._by_set[pool.id] if not each.locked and not each.deleting]
        if pool.withdrawn and stock:
            await self._writes.remove(pool, stock[:MAX_BATCH], Removal.SURPLUS)
        good, target = await self._last_good(pool, state, None), None
        if good and self._confines_differently(pool, good):
            good = None
        reason = TEMPLATE_NOT_FOUND if isinstance(error, MissingTemplate) else INVALID_SPEC
        verdict = Verdict(reason, str(error))
        if isinstance(error, UnknownField) and any(each.revision == error.revision for each in stock):
            verdict = Verdict(INVALID_MEMBERS, f"its sandboxes were made without {error}")
        elif good:
            with contextlib.suppress(InvalidSpec):  # The fault may be in its budgets.
                target = Target.of(pool.spec, good.revision)
                verdict = Verdict(reason, f"{error}; refills use revision {good.revision}")
        again_at = await self._report(pool, state, None, good, verdict)
        if good and target:
            return earliest(again_at, await self._scale(pool, state, good, good, target, inputs))
        return again_at

    async def _last_good(self, pool: Pool, state: _PoolState, wanted: str | None) -> Template | None:
        sandboxes = self._grouped(pool, state)
        if wanted and was_edited_at_size_zero(pool.status, sandboxes, wanted):
            return None
        old_stock = sandboxes.old_stock(wanted or "")
        if (kept := last_good(pool.status)) or not old_stock:
            return kept
        # Its status names none, so the sandbox that has been there longest tells.
        oldest = min(old_stock, key=lambda sandbox: sandbox.created_at)
        with contextlib.suppress(InvalidSpec):
            whole = await self._sandboxes.get_live_json(oldest.key)
            template = template_of(whole["spec"] if whole else {}, None)
            template.check_honoured(in_use=True)
            return template if template.revision == oldest.revision else None
        return None

    def _confines_differently(self, pool: Pool, good: Template) -> bool:
        """By what is written, valid or not. A SandboxTemplate that is missing changes nothing."""
        key = _template_key(pool)
        referenced = self._templates.get(key) if key else None
        specs = [each.spec for each in (pool, referenced) if each]
        unwritten = good.firewall if key and referenced is None else None
        firewall = next((spec["firewall"] for spec in specs if "firewall" in spec), unwritten)
        return firewall != good.firewall or any(
            changes_confinement(spec["template"], good.pod) for spec in specs if spec.get("template")
        )

    def _inputs(self, key: Key) -> _Inputs:
        pool = self._pools.get(key)
        referenced = pool and _template_key(pool)
        declared = (pool, self._templates.get(referenced) if referenced else None)
        return [(each.uid, each.generation) for each in declared if each]

    async def _template(self, pool: Pool) -> Template:
        if len(pool.key.name) > 63:
            raise InvalidSpec("metadata.name must have at most 63 characters, because it is used as a label")
        name = referenced_name(pool.spec)
        referenced = self._templates.get(pool.key._replace(name=name)) if name else None
        try:
            return template_of(pool.spec, referenced.spec if referenced else None)
        except InvalidSpec:
            # The cached copy may be partial, or the SandboxTemplate too new for its cache.
            whole = await self._pools.get_live_json(pool.key)
            kube = self._clusters.kube(pool.key.cluster)
            return await fetch_template(kube, pool.key.namespace, whole["spec"] if whole else pool.spec)

    async def _scale(
        self,
        pool: Pool,
        state: _PoolState,
        template: Template,
        good: Template | None,
        target: Target,
        inputs: _Inputs,
    ) -> float | None:
        """Decides afresh before each batch, from one snapshot that includes our own writes."""
        turn_ends = time.monotonic() + TURN_SECONDS
        history, earlier = state.history, _earlier_revision(good, target.revision)
        while time.monotonic() < turn_ends and self._can_write(pool.key.cluster):
            if self._inputs(pool.key) != inputs:
                return None  # That change has queued the key again.
            now, sandboxes = clock.now(), self._grouped(pool, state)
            pool = self._pools.get(pool.key) or pool  # Its floors change without a new generation.
            target = Target.of(pool.spec, target.revision, floor_of(pool, sandboxes, target.revision))
            history.review(sandboxes, target.revision, now, earlier)
            fallback = None if _moves_on(history, sandboxes, target.revision) else earlier
            decided = plan(target, sandboxes, trusted=history.trusts_revision, fallback=fallback)
            starting = sandboxes.starting_of(target.revision)
            creates = history.backoff.allowed(decided.create, len(starting), now)
            refills = history.fallback_backoff.allowed(
                decided.refill, len(sandboxes.starting_of(earlier)), now
            )
            too_open = without_defaults(sandboxes, template)
            if not (sandboxes.dead or too_open or decided.surplus or decided.outdated or creates or refills):
                state.batch_size = self._settings.initial_batch_size
                backoffs = (history.backoff, history.fallback_backoff)
                rechecks = (max(backoff.until, now + 1) for backoff in backoffs if backoff.failures)
                lapse = pool.floors.until.timestamp() if pool.floors and pool.announced else None
                return earliest(
                    sandboxes.next_change_at, history.trust.next_change_at(sandboxes, now), lapse, *rechecks
                )
            if not state.listed:
                await self._list(pool, state)
                continue
            size = state.batch_size
            if sandboxes.dead:
                await self._writes.remove(
                    pool, sandboxes.dead[:size], Removal.DEAD, cause_of_death(sandboxes.dead[0], now)
                )
            elif too_open:
                await self._writes.remove(pool, too_open[:size], Removal.OUTDATED)
            elif decided.surplus:
                ends_surge = target.replicas == 1 and decided.surplus == sandboxes.old_stock(target.revision)
                why = Removal.OUTDATED if ends_surge else Removal.SURPLUS
                await self._writes.remove(pool, decided.surplus[:size], why)
            elif decided.outdated:
                await self._writes.remove(pool, decided.outdated[:size], Removal.OUTDATED)
            elif good and refills:
                await self._writes.create(pool, good, min(refills, size), state.unsure)
            else:
                await self._writes.create(pool, template, min(creates, size), state.unsure)
            state.batch_size = min(size * 2, MAX_BATCH)
        return clock.now()

    async def _list(self, pool: Pool, state: _PoolState) -> None:
        await state.listing.once()
        await self._pools.get_live_json(pool.key)
        if referenced := _template_key(pool):
            await self._templates.get_live_json(referenced)
        state.listed = True

    def _grouped(self, pool: Pool, state: _PoolState) -> PoolSandboxes:
        start_seconds, admitted_at = self._settings.start_seconds, state.history.admitted_at
        crashing_since = state.history.trust.crashing_since
        return PoolSandboxes.group(
            self._by_set[pool.id], clock.now(), start_seconds, admitted_at, crashing_since
        )

    async def _report(
        self,
        pool: Pool,
        state: _PoolState,
        template: Template | None,
        good: Template | None,
        verdict: Verdict | None = None,
    ) -> float | None:
        if (now := clock.now()) < state.status_written_at + STATUS_PAUSE_SECONDS:
            return state.status_written_at + STATUS_PAUSE_SECONDS
        sandboxes = self._grouped(pool, state)
        if (current := self._pools.get(pool.key)) and not current.deleting:
            counts = (max(pool.replicas, pool.announced), len(sandboxes), len(sandboxes.available))
            for gauge, count in zip(GAUGES, counts, strict=True):
                if any(counts) or "owner" not in pool.spec:
                    gauge.labels(*_labels_of(pool)).set(count)
                else:  # There may be thousands of idle templates.
                    gauge.remove(*_labels_of(pool))
        history, revision = state.history, template.revision if template else ""
        if template:
            good = good_after(good, template, sandboxes, proven=_moves_on(history, sandboxes, revision))
        verdict = verdict or judge(
            pool, revision, sandboxes, history.backoff, history.trust.crash, _earlier_revision(good, revision)
        )
        status = status_of(pool, template, sandboxes, verdict, now) | keeping(pool.status, good)
        if pool.status | status == pool.status:
            return None
        state.status_written_at = now
        return await self._write_status(pool, status)

    async def report_stale(self, key: Key) -> float | None:
        """Says in the pool's status that nothing is done while the caches are stale."""
        if (pool := self._pools.get(key)) is None:
            return None
        status = stale_status(pool, clock.now())
        return None if status == pool.status else await self._write_status(pool, status)

    async def _write_status(self, pool: Pool, status: Json) -> float | None:
        if not await self._pools.write_status(pool, status):
            return clock.now()
        before, after = conditions.find(pool.status, "Ready"), conditions.find(status, "Ready")
        if after["reason"] != before.get("reason") and after["reason"] not in (FULL, FILLING):
            self._writes.report(pool, after["reason"], "pool_blocked", after["message"], warning=True)
        return None


def _earlier_revision(good: Template | None, wanted: str) -> str | None:
    revision = good.revision if good else None
    return None if revision == wanted else revision


def _moves_on(history: History, sandboxes: PoolSandboxes, revision: str) -> bool:
    """Whether the revision is trusted, and nothing holds its new sandboxes up."""
    is_trusted = history.trust.revision == revision and history.trusts_revision
    return is_trusted and not why_halted(revision, sandboxes, history.backoff, history.trust.crash)


def _labels_of(pool: Pool) -> tuple[str, str, str]:
    return pool.home_namespace, pool.key.name, "" if pool.key.cluster == HUB else pool.key.cluster


def _template_key(pool: Pool) -> Key | None:
    name = pool.spec.get("templateRef", {}).get("name")
    return pool.key._replace(name=name) if name else None
