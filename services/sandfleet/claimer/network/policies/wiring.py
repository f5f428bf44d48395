"""The caches and the reconciler of policies, and the rights that they need."""

from collections.abc import Callable

from sandfleet.claimer.network.policies.model import TrafficPolicy
from sandfleet.claimer.network.policies.reporter import PolicyReporter
from sandfleet.claimer.network.policies.selection import TrafficPolicies
from sandfleet.claimer.network.pusher import Pusher
from sandfleet.claimer.settings import ClaimerSettings
from sandfleet.kube import HUB, clock
from sandfleet.resources.names import GLOBAL_TRAFFIC_POLICIES, TRAFFIC_POLICIES
from sandfleet.resources.sandboxes.pool import Pool
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.rbac import Rule
from sandfleet.runtime.runtime import Runtime

CACHES = (TRAFFIC_POLICIES, GLOBAL_TRAFFIC_POLICIES)
RULES = (
    *(Rule(kind, ("get", "list")) for kind in CACHES),
    *(Rule(kind, ("patch",), "status") for kind in CACHES),
)


def load_policies(runtime: Runtime[ClaimerSettings], pools: Cache[Pool]) -> TrafficPolicies:
    of_namespaces, of_fleet = (runtime.cache(kind, TrafficPolicy.read, where=HUB.__eq__) for kind in CACHES)
    return TrafficPolicies(of_namespaces, of_fleet, pools, runtime.kube)


def follow_policies(
    runtime: Runtime[ClaimerSettings], policies: TrafficPolicies, pusher: Pusher, review: Callable[[], None]
) -> PolicyReporter:
    """`review` has every firewall brought up to date."""
    reporter = PolicyReporter(policies, pusher, clock.now)
    loop = runtime.reconciler(reporter.reconcile, name="policies", keys=reporter.keys, now=clock.now)

    def on_change(old: TrafficPolicy | None, new: TrafficPolicy | None) -> None:
        if not (old and new and (old.uid, old.generation) == (new.uid, new.generation)):
            review()
            if new:
                loop.enqueue(new.key)

    for cache in (policies.of_namespaces, policies.of_fleet):
        cache.on_change(on_change)
    reporter.due_within.connect(loop.enqueue_within)
    pusher.outcome_changed.connect(reporter.on_push)
    pusher.index.cache.on_change(reporter.on_sandbox_change)
    runtime.spawn(loop.run())
    return reporter
