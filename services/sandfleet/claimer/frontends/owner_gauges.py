"""Who holds how many sandboxes and who waits, counted at each scrape."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from sandfleet.claimer.allocation.active_claims import ActiveClaims
from sandfleet.claimer.state.sandbox_index import SandboxIndex
from sandfleet.messages.replies import State

MAX_SERIES = 1000
# No owner, namespace or pool can have this name.
OTHERS = "_others"


@dataclass(eq=False)
class OwnerGauges(Collector):
    index: SandboxIndex
    claims: ActiveClaims
    now: Callable[[], float]

    def collect(self) -> Iterator[GaugeMetricFamily]:
        now = self.now()
        held = Counter(
            (sandbox.holder.claim.owner, sandbox.home_namespace, sandbox.pool)
            for sandbox in self.index.cache.values()
            if sandbox.holder and not sandbox.in_setup and sandbox.state(now) is not State.ENDED
        )
        waiting = Counter((o.owner, o.request.namespace, o.request.pool) for o in self.claims.waiting())
        yield _family(
            "sandfleet_sandboxes_held", "Handed out and not ended. The same on each claimer of a shard.", held
        )
        yield _family("sandfleet_claims_waiting", "Claims that wait on this claimer.", waiting)


def _family(name: str, description: str, counts: Counter[tuple[str, str, str]]) -> GaugeMetricFamily:
    family = GaugeMetricFamily(name, description, labels=["owner", "namespace", "pool"])
    largest = counts.most_common(MAX_SERIES)
    for labels, count in largest:
        family.add_metric(labels, count)
    if rest := counts.total() - sum(count for _, count in largest):
        family.add_metric([OTHERS] * 3, rest)
    return family
