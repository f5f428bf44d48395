"""What the simulated node reports. It remembers nothing: a pod's last status is all that it goes by."""

from sandfleet.devstack.cluster import NO_SIMULATED_FIREWALL
from sandfleet.devstack.node.images import can_pull, image_not_pulled, pull_failure
from sandfleet.devstack.node.status import container_status, is_sidecar, pod_status, terminated, timestamp
from sandfleet.egress.pod import CONTAINER as FIREWALL
from sandfleet.kube import Json

INITIALIZING = {"waiting": {"reason": "PodInitializing"}}


def needs_report(pod: Json) -> bool:
    """Only a new pod and a new image do, so a status that someone else has set since then stands."""
    phase, reported = pod["status"].get("phase"), _reported(pod)
    if phase == "Pending" and not any(image_not_pulled(each["state"]) for each in reported.values()):
        return "podIP" not in pod["status"]
    return phase in ("Pending", "Running") and any(
        _has_new_image(spec, reported[spec["name"]], is_step=is_step)
        for spec, is_step in _containers(pod)
        if spec["name"] in reported
    )


def start_seconds(pod: Json) -> int:
    """How long a new pod waits for its report: the longest initial delay of its readiness probes."""
    probes = (each.get("readinessProbe", {}) for each in pod["spec"]["containers"])
    return 0 if _reported(pod) else max(int(probe.get("initialDelaySeconds", 0)) for probe in probes)


def next_status(pod: Json, ip: str) -> Json:
    uid, reported = pod["metadata"]["uid"], _reported(pod)
    init_count = len(pod["spec"].get("initContainers", ()))
    statuses: list[Json] = []
    for spec, is_step in _containers(pod):
        before = reported.get(spec["name"])
        if before and before["state"] != INITIALIZING:
            is_new = _has_new_image(spec, before, is_step=is_step)
            statuses.append(_started(uid, spec, before, is_step=is_step) if is_new else before)
        elif any("waiting" in each["state"] for each in statuses[:init_count]):
            statuses.append(container_status(uid, spec, INITIALIZING, ready=False))
        else:
            statuses.append(_started(uid, spec, None, is_step=is_step))
    return pod_status(pod, ip, statuses[:init_count], statuses[init_count:])


def _containers(pod: Json) -> list[tuple[Json, bool]]:
    """In the order of starting, each with whether it is an init container that runs to its end."""
    init = [(spec, not is_sidecar(spec)) for spec in pod["spec"].get("initContainers", ())]
    return init + [(spec, False) for spec in pod["spec"]["containers"]]


def _reported(pod: Json) -> dict[str, Json]:
    fields = ("initContainerStatuses", "containerStatuses")
    return {each["name"]: each for field in fields for each in pod["status"].get(field, ())}


def _has_new_image(spec: Json, status: Json, *, is_step: bool) -> bool:
    if is_step and "terminated" in status["state"]:
        return False
    # After a failed pull, `image` is still that of the container that ran before.
    return bool(spec["image"] != (image_not_pulled(status["state"]) or status["image"]))


def _started(uid: str, spec: Json, before: Json | None, *, is_step: bool) -> Json:
    """After stopping the container of `before`, if it has one, and trying to start one from `spec`."""
    now = timestamp()
    restarts, ended = (before["restartCount"], _ended(before, now)) if before else (0, {})
    if spec["name"] == FIREWALL:
        state: Json = {"waiting": {"reason": "RunContainerError", "message": NO_SIMULATED_FIREWALL}}
        return container_status(uid, spec, state, ready=False)
    if not can_pull(spec["image"]):
        shown = before if before and ended else spec
        state = pull_failure(spec["image"])
        return container_status(uid, shown, state, ready=False, restarts=restarts, last_state=ended)
    state = terminated(0, now) if is_step else {"running": {"startedAt": now}}
    return container_status(uid, spec, state, ready=True, restarts=restarts + bool(ended), last_state=ended)


def _ended(status: Json, now: str) -> Json:
    """The `lastState` once this container is stopped; empty if it never ran."""
    state: Json = status["state"]
    if "waiting" in state:
        return dict(status.get("lastState", {}))
    return state if "terminated" in state else terminated(0, state.get("running", {}).get("startedAt") or now)
