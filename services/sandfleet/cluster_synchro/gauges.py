"""Each cluster's readiness and each resource's lag, at the moment of the scrape."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from sandfleet.cluster_synchro.manager import Manager


class ClusterGauges(Collector):
    def __init__(self, manager: Manager) -> None:
        self._manager = manager

    def collect(self) -> Iterator[GaugeMetricFamily]:
        ready = GaugeMetricFamily("sandfleet_cluster_ready", "1 if the cluster is Ready.", labels=["cluster"])
        lag = GaugeMetricFamily(
            "sandfleet_inventory_lag_seconds",
            "How far the inventory is behind the cluster, at least.",
            labels=["cluster", "resource", "version"],
        )
        for name, synchro in self._manager.synchros.items():
            ready.add_metric([name], bool(synchro.findings.ready.holds))
            for state in synchro.states():
                if state.lag_seconds is not None:
                    lag.add_metric(
                        [name, str(state.type.resource), state.type.resource.version], state.lag_seconds
                    )
        yield from (ready, lag)
