"""Counts each pool's claims, for the pool autoscaler and for Prometheus."""

import asyncio
import time
import uuid
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from sandfleet.bus import Bus
from sandfleet.kube import Key
from sandfleet.messages import demand
from sandfleet.messages.demand import DemandReport, PoolDemand
from sandfleet.runtime.tasks import wait_for_event

# A claim that finds no stock is reported sooner than the others.
URGENT_SECONDS = 0.25
POOLS_PER_REPORT = 200
MAX_SERIES = 1000
SERIES_KEPT_SECONDS = 3600
RECENT_SECONDS = 60


@dataclass
class _Series:
    warm: int = 0
    cold: int = 0
    recent: deque[tuple[float, int]] = field(default_factory=deque)
    """When claims were reported, and how many. The last entry always stays."""


class DemandMeter(Collector):
    """A *place* is a pool's namespace and name in the hub, with the cluster that serves the claim.

    A claim only adds to a count. `run` does the rest, and sleeps while no pool has claims.
    """

    def __init__(self, bus: Bus, now: Callable[[], float] = time.monotonic) -> None:
        self._bus = bus
        self._now = now
        self._name = uuid.uuid4().hex
        self._unreported: dict[Key, PoolDemand] = {}
        self._waiting: Counter[Key] = Counter()
        self._series: OrderedDict[Key, _Series] = OrderedDict()
        self._has_news = asyncio.Event()
        self._is_urgent = asyncio.Event()

    def count(self, place: Key, *, warm: bool) -> None:
        counts = self._counts(place)
        counts.claims += 1
        counts.warm += warm
        if not warm:
            self._is_urgent.set()

    def count_served(self, place: Key, owner: str) -> None:
        served = self._counts(place).served
        served[owner] = served.get(owner, 0) + 1

    @contextmanager
    def waiting(self, place: Key) -> Iterator[None]:
        self._waiting[place] += 1
        self._counts(place)
        try:
            yield
        finally:
            self._waiting[place] -= 1
            if not self._waiting[place]:
                del self._waiting[place]
                self._counts(place)

    def _counts(self, place: Key) -> PoolDemand:
        self._has_news.set()
        if place not in self._unreported:
            cluster, namespace, pool = place
            self._unreported[place] = PoolDemand(namespace=namespace, pool=pool, cluster=cluster)
        return self._unreported[place]

    async def run(self) -> None:
        while True:
            await self._has_news.wait()
            self._is_urgent.clear()
            pools = self.take()
            for start in range(0, len(pools), POOLS_PER_REPORT):
                report = DemandReport(claimer=self._name, pools=pools[start : start + POOLS_PER_REPORT])
                await self._bus.publish_best_effort(demand.SUBJECT, report.encode())
            await asyncio.sleep(URGENT_SECONDS)
            await wait_for_event(self._is_urgent, demand.REPORT_SECONDS - URGENT_SECONDS)

    def take(self) -> list[PoolDemand]:
        """What there is to report since the last call."""
        for place, waiting in self._waiting.items():
            self._counts(place).waiting = waiting
        taken, self._unreported = self._unreported, {}
        if not self._waiting:
            self._has_news.clear()
        for place, counts in taken.items():
            if counts.claims:
                self._add_to_series(place, counts)
        return list(taken.values())

    def _add_to_series(self, place: Key, counts: PoolDemand) -> None:
        now, series = self._now(), self._series.pop(place, None) or _Series()
        series.warm += counts.warm
        series.cold += counts.claims - counts.warm
        series.recent.append((now, counts.claims))
        while series.recent[0][0] <= now - RECENT_SECONDS:
            series.recent.popleft()
        self._series[place] = series
        if len(self._series) > MAX_SERIES:
            self._series.popitem(last=False)

    def collect(self) -> Iterator[Metric]:
        labels, now = ["cluster", "namespace", "pool"], self._now()
        claims = CounterMetricFamily(
            "sandfleet_pool_claims", "Claims, by whether they found stock.", labels=[*labels, "stock"]
        )
        # A rate misses the step with which a counter begins, and so would not wake an empty pool.
        wanted = GaugeMetricFamily(
            "sandfleet_pool_demand", "Claims in the last minute, or those that wait if more.", labels=labels
        )
        for place, series in list(self._series.items()):
            if self._waiting[place] or series.recent[-1][0] > now - SERIES_KEPT_SECONDS:
                claims.add_metric([*place, "warm"], series.warm)
                claims.add_metric([*place, "cold"], series.cold)
                recent = sum(count for at, count in series.recent if at > now - RECENT_SECONDS)
                wanted.add_metric(place, max(recent, self._waiting[place]))
        yield from (claims, wanted)
