"""A pod's status as a kubelet would report it, and the two writes that a node makes to a pod."""

import hashlib
import time
from collections.abc import Sequence
from contextlib import suppress

from sandfleet.devstack.addresses import LOOPBACK
from sandfleet.devstack.node.images import image_id
from sandfleet.kube import Conflict, Json, Kube, NotFound
from sandfleet.kube.resource import PODS
from sandfleet.messages.base import format_time, parse_time
from sandfleet.resources import conditions

OVERDUE_SECONDS = 2


def timestamp() -> str:
    return format_time(time.time())


def condition_is_true(obj: Json, kind: str) -> bool:
    return conditions.is_true(obj.get("status", {}), kind)


def is_sidecar(init_container: Json) -> bool:
    return init_container.get("restartPolicy") == "Always"


def container_status(
    uid: str,
    container: Json,
    state: Json,
    *,
    ready: bool,
    restarts: int = 0,
    last_state: Json | None = None,
    started: bool = True,
) -> Json:
    """`container` names the image that runs or ran last, and the wanted one only if none ever ran."""
    image = container["image"]
    has_run = "waiting" not in state or bool(last_state)
    status = {
        "name": container["name"],
        "image": image,
        "imageID": image_id(image) if has_run else "",
        "state": state,
        "lastState": last_state or {},
        "ready": ready,
        "started": started and "running" in state,
        "restartCount": restarts,
    }
    if has_run:
        status["containerID"] = "local://" + _digest(f"{uid}/{container['name']}/{restarts}")
    return status


def terminated(exit_code: int, started_at: str, message: str = "") -> Json:
    reason = "Error" if exit_code else "Completed"
    times = {"startedAt": started_at, "finishedAt": timestamp()}
    said = {"message": message} if message else {}
    return {"terminated": {"exitCode": exit_code, "reason": reason, **said, **times}}


def pod_status(pod: Json, ip: str, init_containers: Sequence[Json], containers: Sequence[Json]) -> Json:
    """The fields that a node owns. A `terminated` state is final: a restart due shows as `waiting`."""
    sidecars = {spec["name"] for spec in pod["spec"].get("initContainers", ()) if is_sidecar(spec)}
    steps = [status for status in init_containers if status["name"] not in sidecars]
    initialized = all(_exit_code(status) == 0 for status in steps) and (
        condition_is_true(pod, "Initialized")
        or all(status["started"] for status in init_containers if status["name"] in sidecars)
    )
    containers_ready = all(status["ready"] for status in (*init_containers, *containers))
    gates = [gate["conditionType"] for gate in pod["spec"].get("readinessGates", ())]
    truths = {
        "PodReadyToStartContainers": True,
        "Initialized": initialized,
        "ContainersReady": containers_ready,
        "Ready": containers_ready and all(condition_is_true(pod, gate) for gate in gates),
    }
    status = {
        "phase": _phase(steps, containers),
        "conditions": _conditions(pod["status"].get("conditions", []), truths),
        "hostIP": LOOPBACK,
        "hostIPs": [{"ip": LOOPBACK}],
        "podIP": ip,
        "podIPs": [{"ip": ip}],
        "startTime": pod["status"].get("startTime") or timestamp(),
        "containerStatuses": list(containers),
    }
    return status | ({"initContainerStatuses": list(init_containers)} if init_containers else {})


async def write_status(kube: Kube, pod: Json, status: Json) -> Json | None:
    """The pod as written, or None if it has moved on, in which case the watch brings its news."""
    metadata = pod["metadata"]
    patch = {"metadata": {"resourceVersion": metadata["resourceVersion"]}, "status": status}
    try:
        return await kube.patch(PODS, metadata["namespace"], metadata["name"], patch, subresource="status")
    except (Conflict, NotFound):
        return None


def needs_deleting(metadata: Json, now: float) -> bool:
    """The API server sets the grace to zero and then removes the pod, unless it dies between the two."""
    if metadata.get("deletionGracePeriodSeconds"):
        return True
    is_overdue = now > (parse_time(metadata["deletionTimestamp"]) or 0) + OVERDUE_SECONDS
    return is_overdue and not metadata.get("finalizers")


async def finish_deletion(kube: Kube, pod: Json) -> None:
    metadata = pod["metadata"]
    if needs_deleting(metadata, time.time()):
        with suppress(Conflict, NotFound):
            await kube.delete(
                PODS, metadata["namespace"], metadata["name"], uid=metadata["uid"], grace_seconds=0
            )


def _phase(init_steps: Sequence[Json], containers: Sequence[Json]) -> str:
    if any(_exit_code(status) for status in init_steps):
        return "Failed"
    exit_codes = [_exit_code(status) for status in containers]
    if None not in exit_codes:
        return "Failed" if any(exit_codes) else "Succeeded"
    never_ran = any("waiting" in status["state"] and not status["lastState"] for status in containers)
    return "Pending" if never_ran else "Running"


def _conditions(present: list[Json], truths: dict[str, bool]) -> list[Json]:
    by_type = {condition["type"]: condition for condition in present}
    for kind, truth in truths.items():
        if by_type.get(kind, {}).get("status") != str(truth):
            by_type[kind] = {"type": kind, "status": str(truth), "lastTransitionTime": timestamp()}
            if not truth:
                reason = "ContainersNotInitialized" if kind == "Initialized" else "ContainersNotReady"
                by_type[kind]["reason"] = reason
    return list(by_type.values())


def _exit_code(status: Json) -> int | None:
    code: int | None = status["state"].get("terminated", {}).get("exitCode")
    return code


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
