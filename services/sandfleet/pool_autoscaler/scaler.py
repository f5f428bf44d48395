"""Reconciles the autoscalers of one pool: look up, decide, fit the owner's budget, write, report."""

import math
from collections import Counter
from dataclasses import dataclass

from sandfleet.kube import HUB, Key, KubeError, clock
from sandfleet.messages.base import parse_time
from sandfleet.messages.demand import DemandReport
from sandfleet.pool_autoscaler import status
from sandfleet.pool_autoscaler.autoscalers import Autoscaler, Autoscalers
from sandfleet.pool_autoscaler.budgets import Budgets
from sandfleet.pool_autoscaler.model.budget import Ask
from sandfleet.pool_autoscaler.model.decision import Decision, Reason
from sandfleet.pool_autoscaler.model.shares import fair_shares
from sandfleet.pool_autoscaler.model.sizing import Sizing, Stock, Wish
from sandfleet.pool_autoscaler.reporter import Reporter
from sandfleet.pool_autoscaler.sizes import PoolSizes, SizedPool, Sizes
from sandfleet.resources import conditions
from sandfleet.resources.sandboxes.firewall import FIREWALL_UNAVAILABLE
from sandfleet.resources.sandboxes.network_holds import NETWORK_REFUSALS
from sandfleet.runtime.controller.reconciler import earliest
from sandfleet.runtime.signals import Signal

# A busy pool's status changes several times a second.
GATHER_SECONDS = 0.5
# The reasons of a pool whose cluster would take no further sandbox either.
_FULL = ("WaitingForCapacity", FIREWALL_UNAVAILABLE, *NETWORK_REFUSALS)
_FAULTS = (*_FULL, "MembersFailing")


@dataclass(eq=False)
class Scaler:
    """Its keys are those of pools in the hub. It needs them one at a time, since they share budgets."""

    autoscalers: Autoscalers
    sizes: PoolSizes
    budgets: Budgets
    reporter: Reporter
    default_zone: str

    def __post_init__(self) -> None:
        self.due: Signal[[Key]] = Signal()
        self.due_within: Signal[[Key, float]] = Signal()
        self._pools = self.sizes.pools
        self._sizings: dict[Key, tuple[tuple[str, str], Sizing]] = {}
        """With the UIDs of the autoscaler and the pool."""

    def end_term(self) -> None:
        for key in list(self._sizings):
            self._let_go(key)
        self.reporter.end_term()

    def on_autoscaler_change(self, old: Autoscaler | None, new: Autoscaler | None) -> None:
        if old and not new:
            self.reporter.forget(old)
        before, after = (each and (each.uid, each.generation, each.deleting) for each in (old, new))
        for each in filter(None, (old, new)) if before != after else ():
            self.due.emit(each.pool_key)

    def on_pool_change(self, old: SizedPool | None, new: SizedPool | None) -> None:
        if (pool := new or old) and pool.home and self.autoscalers.of(pool.home):
            self.due_within.emit(pool.home, GATHER_SECONDS if old and new else 0)

    def on_report(self, report: DemandReport, announced: Counter[Key]) -> None:
        """`announced` has the claims that used an announcement, by cluster, namespace and pool."""
        now = clock.now()
        for counts in report.pools:
            key = Key(HUB, counts.namespace, counts.pool)
            pool, found = self._pools.get(key), self.autoscalers.of(key)
            if not pool or not found or found[0].spec.suspend:
                continue
            copies = self.sizes.copies(key)
            copy = copies.get(counts.cluster, pool)
            if not (demand := self._sizing(found[0], pool, now).demand_in(copy.key.cluster)):
                continue
            demand.note_waiting(report.claimer, counts.waiting, now)
            # An announced burst is not to be refilled. The claims beside it are demand as ever.
            is_held = any(each.announced > each.replicas for each in copies.values())
            foreseen = min(announced[key._replace(cluster=counts.cluster)], counts.warm) if is_held else 0
            if foreseen:
                demand.note_use(now)
            demand.note_claims(counts.claims - foreseen, counts.warm - foreseen, now)
            self.due.emit(key)

    def on_ready_time(self, copy_key: Key, seconds: float) -> None:
        copy = self._pools.get(copy_key)
        known = self._sizings.get(copy.home) if copy and copy.home else None
        if known and (demand := known[1].demand_in(copy_key.cluster)):
            demand.note_ready(seconds)

    async def while_stale(self, key: Key) -> None:
        if known := self._sizings.get(key):
            known[1].forget_samples()

    async def reconcile(self, key: Key) -> float | None:
        if not (found := self.autoscalers.of(key)):
            self._let_go(key)
            return None
        acting, *others = found
        again = [await self.reporter.write_status(each, status.yielding_to(acting), {}) for each in others]
        # The two may have been created together.
        pool = self._pools.get(key) or await self._pools.get_live(key)
        if pool and not pool.deleting and not acting.spec.suspend:
            return earliest(await self._scale(acting, pool), *again)
        self._let_go(key)
        verdicts = status.SUSPENDED if acting.spec.suspend else status.without_pool(key.name)
        counts = status.counts(self._counted(acting, pool) if pool else ())
        return earliest(await self.reporter.write_status(acting, verdicts, counts), *again)

    async def _scale(self, autoscaler: Autoscaler, pool: SizedPool) -> float | None:
        now = clock.now()
        sizing = self._sizing(autoscaler, pool, now)
        due = sizing.timetable.due(autoscaler.applied_cron_policies, now)
        wish = sizing.wish(self._stocks(pool), due, now)
        self.reporter.wanted(pool.key, wish.decision.size)
        before, (after, decision) = self.sizes.of(pool), self._within_budget(pool, sizing, wish)
        verdicts = status.after(decision, sizing.timetable.problems, wish.blocked)
        if patch := self.sizes.patch(pool, after):
            try:
                written = await self._pools.write(pool, patch)
            except KubeError as error:
                failed = verdicts._replace(AbleToScale=status.Verdict(False, "FailedScale", str(error)))
                await self.reporter.write_status(autoscaler, failed, {})
                raise
            if not written:
                return now
            pool = written
            sizing.note_step(now, down=sum(after.values()) < sum(before.values()))
            self.reporter.resized(autoscaler, pool.owner, before, after, decision)
        fields = status.counts(self._counted(autoscaler, pool)) | status.remembered(autoscaler, sizing, due)
        write_at = await self.reporter.write_status(autoscaler, verdicts, fields, at_once=bool(due))
        return earliest(write_at, wish.again_at if math.isfinite(wish.again_at) else None)

    def _within_budget(self, pool: SizedPool, sizing: Sizing, wish: Wish) -> tuple[Sizes, Decision]:
        wanted = wish.by_cluster or self.sizes.of(pool, wish.decision.size)
        total = sum(wanted.values())
        granted = self.budgets.grant(pool, Ask(total, sizing.has_waiting_claims))
        if granted >= total:
            return wanted, wish.decision
        owner = pool.spec["owner"]
        why = f"the pools of {owner} share a maxWarmSandboxes of {self.budgets.limit(owner)}"
        if wish.by_cluster:
            return fair_shares(wanted, granted), Decision(granted, Reason.BUDGET, why)
        # Some members have sizes of their own, and the others follow the hub.
        fixed, with_one = (sum(self.sizes.of(pool, replicas).values()) for replicas in (0, 1))
        replicas = max(granted - fixed, 0) // (with_one - fixed)
        return self.sizes.of(pool, replicas), Decision(replicas, Reason.BUDGET, why)

    def _sizing(self, autoscaler: Autoscaler, pool: SizedPool, now: float) -> Sizing:
        uids = autoscaler.uid, pool.uid
        if pool.key not in self._sizings or self._sizings[pool.key][0] != uids:
            stepped_at = parse_time(autoscaler.status.get("lastScaleTime"))
            ready_seconds = autoscaler.status.get("readySeconds")
            new = Sizing(self.default_zone, stepped_at=stepped_at, ready_seconds=ready_seconds)
            self._sizings[pool.key] = uids, new
        sizing = self._sizings[pool.key][1]
        sizing.follow(autoscaler.spec, self.sizes.of(pool), now)
        return sizing

    def _let_go(self, key: Key) -> None:
        self._sizings.pop(key, None)
        self.reporter.wanted(key, 0)
        if pool := self._pools.get(key):
            self.budgets.withdraw(pool)

    def _stocks(self, pool: SizedPool) -> dict[str, Stock]:
        copies = self.sizes.copies(pool.key)
        return {
            cluster: _stock(copies[cluster], size, self.sizes.takes_claims(cluster))
            if cluster in copies
            else Stock(size, takes_claims=False)
            for cluster, size in self.sizes.of(pool).items()
        }

    def _counted(self, autoscaler: Autoscaler, pool: SizedPool) -> list[Stock]:
        """What the bounds and the status are about."""
        stocks = self._stocks(pool)
        return list(stocks.values()) if autoscaler.spec.demand_policy else [stocks[HUB]]


def _stock(copy: SizedPool, size: int, takes_claims: bool) -> Stock:
    ready = conditions.find(copy.status, "Ready")
    reason = ready.get("reason")
    return Stock(
        size,
        replicas=copy.status.get("replicas", 0),
        available=copy.status.get("availableReplicas", 0),
        announced=copy.announced,
        is_full=reason in _FULL,
        takes_claims=takes_claims,
        fault=f"the pool is not filling: {reason}" if reason in _FAULTS else "",
    )
