"""Sets the canary up in a pod keeper."""

import contextlib
from collections.abc import Callable, Coroutine
from typing import Any

from sandfleet.kube import HUB, KubeError, clock
from sandfleet.kube.resource import NETWORK_POLICIES, PODS
from sandfleet.messages.base import parse_time
from sandfleet.pod_keeper.canary import manifests
from sandfleet.pod_keeper.canary.controller import Canary
from sandfleet.pod_keeper.canary.reports import Reporter
from sandfleet.pod_keeper.canary.run import remove
from sandfleet.pod_keeper.network import NetworkPolicies
from sandfleet.pod_keeper.settings import PodKeeperSettings
from sandfleet.pod_keeper.status import KeptSandbox
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.rbac import Rule
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.tasks import race

RUNS_AT_ONCE = 32
SWEEP_SECONDS = 600
RULES = (Rule(PODS, ("list",)), Rule(NETWORK_POLICIES, ("get", "patch"), names=(manifests.NAME,)))


def set_up_canary(
    runtime: Runtime[PodKeeperSettings], sandboxes: Cache[KeptSandbox], policies: NetworkPolicies
) -> tuple[Canary, Callable[[], Coroutine[Any, Any, None]]]:
    """Returns it, and its work during a term of leadership."""
    reporter = Reporter(runtime.events, runtime.settings.accepted_clusters)
    canary = Canary(runtime.kube, sandboxes, policies, runtime.settings, reporter)
    loop = runtime.reconciler(
        canary.reconcile, name="canary", keys=canary.keys, workers=RUNS_AT_ONCE, now=clock.now
    )
    sweeps = runtime.every(SWEEP_SECONDS, lambda: _sweep(runtime), name="canary-sweep")

    def forget_others() -> None:
        canary.keep_only(lambda key: key.cluster in runtime.clusters and runtime.owns(key.namespace))

    assert runtime.replica
    canary.due.connect(loop.enqueue)
    runtime.clusters.changed.connect(forget_others)
    runtime.replica.slice_changed.connect(forget_others)
    runtime.network_statuses = reporter.statuses

    async def run_term() -> None:
        with canary.term():
            await race(loop.run(), sweeps.run())

    return canary, run_term


async def _sweep(runtime: Runtime[PodKeeperSettings]) -> None:
    """Removes the Pods that a crash has left where no run follows. A newer one may be another shard's."""
    for cluster in list(runtime.clusters):
        is_accepted = cluster in runtime.settings.accepted_clusters
        too_old = clock.now() - manifests.RUN_SECONDS
        with contextlib.suppress(KubeError):  # The next sweep tries again.
            kube = runtime.kube(cluster)
            for namespace in (cluster == HUB and runtime.settings.hub_namespaces) or [""]:
                async for pod in kube.items(PODS, namespace, labels=manifests.LABEL):
                    if is_accepted or (parse_time(pod["metadata"]["creationTimestamp"]) or 0) < too_old:
                        await remove(kube, pod)
