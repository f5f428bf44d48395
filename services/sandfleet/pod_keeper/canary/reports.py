"""Tells administrators what the canary has found: in events, in metrics, and to `sandfleet doctor`."""

from collections.abc import Sequence
from typing import NamedTuple, get_args

from prometheus_client import Counter, Gauge

from sandfleet.kube import HUB, Key
from sandfleet.messages.internal import NetworkState, NetworkStatus
from sandfleet.pod_keeper.canary.verdicts import MAX_CAUSE_CHARS, Findings, Hold
from sandfleet.resources.sandboxes.network_holds import (
    NETWORK_CHECK_PENDING,
    NETWORK_UNCONFINED,
    NETWORK_UNVERIFIED,
)
from sandfleet.runtime.telemetry.event_stream import Events

MAX_NAMED = 6

RUNS = Counter("sandfleet_canary_runs", "Runs of the canary, by result.", ["result"])
NAMESPACES = Gauge(
    "sandfleet_canary_namespaces",
    "Namespaces whose sandboxes rely on their NetworkPolicy, by what is known of it.",
    ["cluster", "state"],
)

_STATES: dict[str, NetworkState] = {
    NETWORK_CHECK_PENDING: "pending",
    NETWORK_UNCONFINED: "unconfined",
    NETWORK_UNVERIFIED: "unverified",
}


class Report(NamedTuple):
    state: NetworkState
    message: str
    hold: Hold | None = None

    @classmethod
    def of(cls, key: Key, findings: Findings, now: float) -> "Report":
        if hold := findings.hold(key.cluster, key.namespace, now):
            return cls(_STATES[hold.reason], hold.message, hold)
        if findings.is_obstructed:
            cause = findings.obstacle[:MAX_CAUSE_CHARS]
            return cls("overdue", f"the canary cannot run again in namespace {key.namespace}: {cause}")
        return cls("enforced", f"the NetworkPolicy of namespace {key.namespace} is enforced")


class Reporter:
    def __init__(self, events: Events, open_clusters: Sequence[str]) -> None:
        self._events = events
        self._open_clusters = open_clusters
        self._reports: dict[Key, Report] = {}
        for result in ("enforced", "open", "inconclusive"):  # A rate misses the step that begins a series.
            RUNS.labels(result)
        for state in set(get_args(NetworkState)) - {"accepted"}:
            NAMESPACES.labels(HUB, state)

    def count_run(self, result: str) -> None:
        RUNS.labels(result).inc()

    def note(self, key: Key, report: Report) -> None:
        before = self._reports.get(key)
        self.forget(key)
        self._reports[key] = report
        NAMESPACES.labels(key.cluster, report.state).inc()
        # A proof that a new leader finds is no news.
        if report.state not in ("pending", before.state if before else "enforced"):
            self._events.emit(
                f"network_{report.state}",
                report.message,
                cluster=key.cluster,
                namespace=key.namespace,
                object=f"NetworkPolicy/{key.name}",
                reason=report.hold.reason if report.hold else None,
            )

    def forget(self, key: Key) -> None:
        if report := self._reports.pop(key, None):
            NAMESPACES.labels(key.cluster, report.state).dec()

    def statuses(self) -> list[NetworkStatus]:
        groups: dict[tuple[str, NetworkState], list[Key]] = {}
        for key in sorted(self._reports):
            groups.setdefault((key.cluster, self._reports[key].state), []).append(key)
        return [NetworkStatus(cluster=name, state="accepted") for name in self._open_clusters] + [
            NetworkStatus(
                cluster=cluster,
                state=state,
                count=len(keys),
                namespaces=[key.namespace for key in keys[:MAX_NAMED]],
                message=self._reports[keys[0]].message,
            )
            for (cluster, state), keys in groups.items()
        ]
