"""A Pod's columns, which sum up its containers."""

from sandfleet.kube import Json
from sandfleet.kube.resource import FINAL_PHASES
from sandfleet.resources import conditions
from sandfleet.search.tables.ages import age, moment
from sandfleet.search.tables.column import (
    AGE,
    NAME,
    NONE,
    WIDE,
    Column,
    at,
    is_terminating,
    text,
    true_conditions,
)


class _Containers:
    """A pod's container statuses, by the part that they play now."""

    def __init__(self, pod: Json) -> None:
        self.init_specs: list[Json] = at(pod, "spec.initContainers", [])
        self.sidecar_names = {s["name"] for s in self.init_specs if s.get("restartPolicy") == "Always"}
        self.passed: list[Json] = []
        """The init containers that let the next one start."""
        self.awaited: Json | None = None
        """The init container that does not."""
        for status in at(pod, "status.initContainerStatuses", []):
            if not (_exit_code(status) == 0 or (self._is_sidecar(status) and status.get("started"))):
                self.awaited = status
                break
            self.passed.append(status)
        # A sidecar that crashes later does not take the pod back to its start.
        self.initializing = self.awaited is not None and "Initialized" not in true_conditions(pod)
        self.main: list[Json] = [] if self.initializing else at(pod, "status.containerStatuses", [])

    def serving(self) -> list[Json]:
        return [s for s in self.main if s.get("ready") and "running" in at(s, "state", {})]

    def ready_sidecars(self) -> list[Json]:
        return [s for s in self.passed if s.get("ready") and _exit_code(s) != 0]

    def counted_for_restarts(self) -> list[Json]:
        reached = [*self.passed, *filter(None, [self.awaited])]
        return reached if self.initializing else [*filter(self._is_sidecar, reached), *self.main]

    def init_progress(self) -> str | None:
        if self.awaited is None:
            return None
        halt = _halt(self.awaited)
        if halt in (None, "PodInitializing"):
            return f"Init:{len(self.passed)}/{len(self.init_specs)}"
        return f"Init:{halt}"

    def _is_sidecar(self, status: Json) -> bool:
        return status.get("name") in self.sidecar_names


def _exit_code(status: Json) -> object:
    return at(status, "state.terminated.exitCode")


def _halt(status: Json) -> str | None:
    """Why a container is not running, if it says."""
    reason: str | None = at(status, "state.waiting.reason") or at(status, "state.terminated.reason")
    if reason or _exit_code(status) is None:
        return reason
    signal = at(status, "state.terminated.signal")
    return f"Signal:{signal}" if signal else f"ExitCode:{_exit_code(status)}"


def _ready(pod: Json, _: float) -> str:
    containers = _Containers(pod)
    ready = len(containers.serving()) + len(containers.ready_sidecars())
    expected = {spec["name"] for spec in pod["spec"]["containers"]} | containers.sidecar_names
    return f"{ready}/{len(expected)}"


def _status(pod: Json, _: float) -> object:
    phase, reason = at(pod, "status.phase"), at(pod, "status.reason")
    if is_terminating(pod) and reason == "NodeLost":
        return "Unknown"
    if is_terminating(pod) and phase not in FINAL_PHASES:
        return "Terminating"
    if conditions.find(at(pod, "status", {}), "PodScheduled").get("reason") == "SchedulingGated":
        reason = "SchedulingGated"
    containers = _Containers(pod)
    first_halt = next(filter(None, map(_halt, containers.main)), None)
    summary = first_halt or containers.init_progress() or reason or phase
    if summary == "Completed" and containers.serving():  # One container has ended, not the pod.
        return "Running" if "Ready" in true_conditions(pod) else "NotReady"
    return summary


def _restarts(pod: Json, now: float) -> str:
    statuses = _Containers(pod).counted_for_restarts()
    total = sum(status.get("restartCount", 0) for status in statuses)
    ends = [end for status in statuses if (end := at(status, "lastState.terminated.finishedAt"))]
    return f"{total} ({age(max(ends, key=moment), now)} ago)" if total and ends else str(total)


def _readiness_gates(pod: Json, _: float) -> str:
    gates = [gate["conditionType"] for gate in at(pod, "spec.readinessGates", [])]
    return f"{sum(gate in true_conditions(pod) for gate in gates)}/{len(gates)}" if gates else NONE


POD = (
    NAME,
    Column("Ready", _ready),
    Column("Status", _status),
    Column("Restarts", _restarts),
    AGE,
    text("IP", "status.podIP", NONE, WIDE),
    text("Node", "spec.nodeName", NONE, WIDE),
    text("Nominated Node", "status.nominatedNodeName", NONE, WIDE),
    Column("Readiness Gates", _readiness_gates, WIDE),
)
