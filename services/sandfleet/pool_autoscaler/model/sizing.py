"""One autoscaler's policies taken together, and what they remember."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from sandfleet.kube import HUB
from sandfleet.pool_autoscaler.model import capacity
from sandfleet.pool_autoscaler.model.cron import Firing, Timetable
from sandfleet.pool_autoscaler.model.decision import Decision, Reason
from sandfleet.pool_autoscaler.model.demand import Demand
from sandfleet.pool_autoscaler.model.shares import fair_shares, with_overflow
from sandfleet.resources.schemas.autoscaler_models import CapacityPolicy, PoolAutoscalerSpec


class Stock(NamedTuple):
    """A pool in one cluster."""

    size: int
    replicas: int = 0
    available: int = 0
    announced: int = 0
    is_full: bool = False
    """The cluster has no room for more."""
    takes_claims: bool = True
    fault: str = ""
    """Why its missing sandboxes do not get ready."""


class Wish(NamedTuple):
    """What the policies want, before the owner's budget."""

    decision: Decision
    by_cluster: dict[str, int] | None = None
    """The demand policy's, whose decision is their sum. The others decide only `spec.replicas`."""
    again_at: float = math.inf
    blocked: str = ""
    """Why a step up is withheld."""


class Sizing:
    """It lasts as long as the autoscaler, its pool and the leader's term."""

    def __init__(
        self, default_zone: str, *, stepped_at: float | None = None, ready_seconds: float | None = None
    ) -> None:
        """The last two are from the status, which does not say which way the last step went."""
        self._default_zone = default_zone
        self._spec: PoolAutoscalerSpec | None = None
        self._ready_seconds = ready_seconds
        self._samples = capacity.Samples()
        self._was_held = False
        self._demands: dict[str, Demand] = {}
        self.timetable = Timetable([], math.inf, [])
        self.stepped_at = self._stepped_down_at = -math.inf if stepped_at is None else stepped_at

    @property
    def ready_seconds(self) -> float | None:
        known = (each.ready_seconds for each in self._demands.values() if each.ready_seconds is not None)
        return max(known, default=self._ready_seconds)

    @property
    def has_waiting_claims(self) -> bool:
        return any(demand.waiting for demand in self._demands.values())

    def follow(self, spec: PoolAutoscalerSpec, sizes: Mapping[str, int], now: float) -> None:
        """Takes in the spec as it is now."""
        before, self._spec = self._spec, spec
        if now >= self.timetable.next_at or not before or before.cron_policies != spec.cron_policies:
            self.timetable = Timetable.of(spec.cron_policies or (), self._default_zone, now)
        if not spec.capacity_policy:
            self.forget_samples()
        if not spec.demand_policy:
            self._demands.clear()
            return
        for each in self._demands.values():
            each.policy = spec.demand_policy
        is_taking_over = not (before and before.demand_policy)
        if is_taking_over and sum(sizes.values()) > max(spec.min_replicas, self._cron_floor().size):
            for cluster, size in sizes.items():
                if size and (demand := self.demand_in(cluster)):
                    demand.adopt(size, now)

    def demand_in(self, cluster: str) -> Demand | None:
        """None without a demand policy."""
        if self._spec and self._spec.demand_policy and cluster not in self._demands:
            self._demands[cluster] = Demand(self._spec.demand_policy, self.ready_seconds)
        return self._demands.get(cluster)

    def forget_samples(self) -> None:
        self._samples = capacity.Samples()

    def note_step(self, now: float, *, down: bool) -> None:
        self.stepped_at = now
        if down:
            self._stepped_down_at = now

    def wish(self, stocks: Mapping[str, Stock], due: list[Firing], now: float) -> Wish:
        """`stocks` are in the order in which claims prefer their clusters."""
        spec, hub = self._spec, stocks[HUB]
        assert spec
        if spec.demand_policy:
            wish = self._by_demand(spec, stocks, now)
        elif due:
            wish = Wish(due[-1].decision.within(spec.min_replicas, spec.max_replicas))
            if spec.capacity_policy:
                wish = wish._replace(again_at=now + capacity.SAMPLE_SECONDS)
        elif spec.capacity_policy:
            wish = self._by_capacity(spec, spec.capacity_policy, hub, now)
        else:
            wish = Wish(_unchanged(spec, hub))
        return wish._replace(again_at=min(wish.again_at, self.timetable.next_at))

    def _cron_floor(self) -> Decision:
        latest = self.timetable.latest
        return latest[-1].decision if latest else Decision(0, Reason.IDLE, "no claim has come")

    def _by_demand(self, spec: PoolAutoscalerSpec, stocks: Mapping[str, Stock], now: float) -> Wish:
        decisions = {
            cluster: demand.decide(stocks[cluster].size if cluster in stocks else 0, now)
            for cluster, demand in self._demands.items()
        }
        wanted = {cluster: decisions[cluster].size if cluster in decisions else 0 for cluster in stocks}
        floor = self._cron_floor()
        busiest = max(decisions.values(), default=floor._replace(size=0))
        decision = busiest._replace(size=sum(wanted.values()))
        if floor.size > decision.size:
            decision = floor
        decision = decision.within(spec.min_replicas, spec.max_replicas)
        wanted[HUB] += max(decision.size - sum(wanted.values()), 0)
        full = [cluster for cluster, stock in stocks.items() if stock.is_full]
        with_room = [cluster for cluster, stock in stocks.items() if stock.takes_claims and not stock.is_full]
        available = {cluster: stock.available for cluster, stock in stocks.items()}
        wanted = fair_shares(with_overflow(wanted, available, full, with_room), spec.max_replicas)
        changes = [at for each in self._demands.values() if (at := each.next_change_at(now))]
        return Wish(decision._replace(size=sum(wanted.values())), wanted, min(changes, default=math.inf))

    def _by_capacity(self, spec: PoolAutoscalerSpec, policy: CapacityPolicy, hub: Stock, now: float) -> Wish:
        stay = _unchanged(spec, hub)
        if (is_held := hub.announced > hub.size) != self._was_held:
            self._was_held = is_held
            self.forget_samples()
        # What an announcement adds is not the policy's doing. It may hide a need, but never makes one.
        counts = (min(count, hub.size) if is_held else count for count in (hub.available, hub.replicas))
        self._samples.observe(capacity.Counts(*counts), now)
        again_at = math.inf if self._samples.at_rest else self._samples.next_at
        means = self._samples.means
        if stay.size != hub.size or not means or not (step := capacity.step(policy, means, hub.size)):
            return Wish(stay, again_at=again_at)
        step = step.within(spec.min_replicas, spec.max_replicas)
        is_up = step.size > hub.size
        if is_held and not is_up:
            return Wish(stay, again_at=again_at)
        if is_up and hub.fault:
            return Wish(stay, again_at=again_at, blocked=hub.fault)
        may_at = capacity.may_step_at(
            policy, up=is_up, stepped_at=self.stepped_at, stepped_down_at=self._stepped_down_at
        )
        if step.size != hub.size and now < may_at:
            return Wish(stay, again_at=min(again_at, may_at))
        return Wish(step, again_at=again_at)


def _unchanged(spec: PoolAutoscalerSpec, hub: Stock) -> Decision:
    return Decision(hub.size, Reason.CAPACITY, "no change").within(spec.min_replicas, spec.max_replicas)
