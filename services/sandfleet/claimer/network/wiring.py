"""The parts that deal with firewalls, and who among them hears of what."""

from dataclasses import dataclass

from sandfleet.claimer.network.denials import Denials
from sandfleet.claimer.network.keeper import FirewallKeeper
from sandfleet.claimer.network.policies.reporter import PolicyReporter
from sandfleet.claimer.network.policies.selection import TrafficPolicies
from sandfleet.claimer.network.policies.wiring import follow_policies, load_policies
from sandfleet.claimer.network.pusher import Pusher
from sandfleet.claimer.network.sources import Sources
from sandfleet.claimer.secrets.wiring import Secrets
from sandfleet.claimer.settings import ClaimerSettings
from sandfleet.claimer.state.pools import Pools
from sandfleet.claimer.state.sandbox_index import SandboxIndex
from sandfleet.kube import clock
from sandfleet.resources.keys.agent_keys import AgentKeys
from sandfleet.runtime.http.hardening import raise_open_files_limit
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.sandboxes.pod_dialer import PodDialer

WORKERS = 1024  # Those that wait for the firewalls of lost nodes must not hold up a new Pod.


@dataclass(frozen=True)
class Firewalls:
    pusher: Pusher
    keeper: FirewallKeeper
    denials: Denials
    policies: TrafficPolicies
    reporter: PolicyReporter


def start_firewalls(
    runtime: Runtime[ClaimerSettings],
    index: SandboxIndex,
    pools: Pools,
    keys: AgentKeys,
    dialer: PodDialer,
    secrets: Secrets,
) -> Firewalls:
    raise_open_files_limit()
    policies = load_policies(runtime, pools.cache)
    pusher = Pusher(index, Sources(secrets.headers, policies), keys, dialer)
    keeper = FirewallKeeper(index, pusher, runtime.events, clock.now)
    denials = Denials(keys, dialer, runtime.events, runtime.spawn, clock.now)
    loop = runtime.reconciler(
        keeper.reconcile, name="firewalls", keys=keeper.keys, workers=WORKERS, now=clock.now
    )
    keeper.due.connect(loop.enqueue)
    keeper.due_within.connect(loop.enqueue_within)
    secrets.changed.connect(keeper.review_owner)
    for part in (pusher, keeper, denials, secrets.headers):
        index.cache.on_change(part.on_sandbox_change)
    runtime.spawn(loop.run())
    reporter = follow_policies(runtime, policies, pusher, keeper.review_all)
    return Firewalls(pusher, keeper, denials, policies, reporter)
