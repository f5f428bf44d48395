"""The status of a pod in the hub, from that of its copy. Pure."""

import contextlib

import orjson

from sandfleet.kube import Json
from sandfleet.kube.resource import FINAL_PHASES
from sandfleet.messages.base import format_time
from sandfleet.reflector.fields import annotations_of
from sandfleet.resources import conditions

# On a copy that replaces a lost one: each container's restarts so far.
RESTARTS_ANNOTATION = "sandfleet.io/earlier-restarts"
BACK_OFF = "OffloadingBackOff"
ABORTED = "OffloadingAborted"
_GROUPS = ("initContainerStatuses", "containerStatuses")
_ADDRESSES = ("podIP", "podIPs", "hostIP", "hostIPs")
_COPIED = ("reason", "message", *_ADDRESSES)
_READINESS = ("ContainersReady", "Ready")


def is_finished(pod: Json) -> bool:
    return pod["status"].get("phase") in FINAL_PHASES


def has_containers(pod: Json) -> bool:
    return any(pod["status"].get(group) for group in _GROUPS)


def was_placed(pod: Json) -> bool:
    """Whether it has ever had a copy."""
    return "startTime" in pod["status"]


def earlier_restarts(pod: Json) -> str:
    counts = {
        each["name"]: each["restartCount"] + 1 for group in _GROUPS for each in pod["status"].get(group, ())
    }
    return orjson.dumps(counts).decode() if counts else ""


def following(pod: Json, copy: Json, now: float) -> Json:
    old, remote = pod["status"], copy["status"]
    status = {field: value for field, value in old.items() if field not in _COPIED}
    status |= {field: remote[field] for field in _COPIED if field in remote}
    status["startTime"] = old.get("startTime") or copy["metadata"]["creationTimestamp"]
    phase = remote.get("phase", "Pending")
    status["phase"] = old["phase"] if phase not in ("Running", *FINAL_PHASES) else phase
    if not has_containers(copy):
        status = unready(status, "ContainersNotReady", now)
    earlier = _restarts_of(copy)
    for group, part in zip(_GROUPS, ("initContainers", "containers"), strict=True):
        known = {container["name"] for container in pod["spec"].get(part, ())}
        if reported := [each for each in remote.get(group, ()) if each["name"] in known]:
            status[group] = [
                each | {"restartCount": each["restartCount"] + earlier.get(each["name"], 0)}
                for each in reported
            ]
    by_type = {each["type"]: each for each in status.get("conditions", ())}
    for each in remote.get("conditions", ()):
        if each["type"] == "PodScheduled":
            # In the hub it is scheduled, and an autoscaler there must not think otherwise.
            if each["status"] != "True":
                status |= {field: each[field] for field in ("reason", "message") if field in each}
        elif each["type"] != "DisruptionTarget" or phase in FINAL_PHASES:
            by_type[each["type"]] = _in_place_of(by_type.get(each["type"], {}), each)
    return status | {"conditions": list(by_type.values())} if by_type else status


def without_addresses(status: Json) -> Json:
    return {field: value for field, value in status.items() if field not in _ADDRESSES}


def unready(status: Json, reason: str, now: float) -> Json:
    entries = [
        each | {"status": "False", "reason": reason, "lastTransitionTime": format_time(now)}
        if each["type"] in _READINESS and conditions.is_true(status, each["type"])
        else each
        for each in status.get("conditions", ())
    ]
    changed = {"conditions": entries} if entries else {}
    if containers := status.get("containerStatuses"):
        changed["containerStatuses"] = [each | {"ready": False} for each in containers]
    return status | changed


def held_back(status: Json, message: str, now: float) -> Json:
    return unready(status, BACK_OFF, now) | {"reason": BACK_OFF, "message": message}


def aborted(status: Json, message: str, now: float) -> Json:
    return unready(status, ABORTED, now) | {"phase": "Failed", "reason": ABORTED, "message": message}


def _in_place_of(old: Json, remote: Json) -> Json:
    """Generations are the hub's own."""
    kept = {"observedGeneration": old["observedGeneration"]} if "observedGeneration" in old else {}
    return {field: value for field, value in remote.items() if field != "observedGeneration"} | kept


def _restarts_of(copy: Json) -> dict[str, int]:
    with contextlib.suppress(ValueError, TypeError, AttributeError):
        written = orjson.loads(annotations_of(copy).get(RESTARTS_ANNOTATION, "{}"))
        return {name: min(max(int(count), 0), 1 << 30) for name, count in written.items()}
    return {}
