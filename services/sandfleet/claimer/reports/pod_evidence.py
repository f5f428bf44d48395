"""What a Pod and its node's Events say of harm to a sandbox. Pure."""

import contextlib
import math
from collections.abc import Iterator, Sequence

import orjson

from sandfleet.claimer.reports.facts import Incident, shortened
from sandfleet.claimer.reports.verdicts import UPDATED, eviction_cause, exit_cause
from sandfleet.kube import Json
from sandfleet.messages.base import parse_time
from sandfleet.resources import conditions, names
from sandfleet.resources.sandboxes.sandbox import Sandbox, controller_uid, end_reason_for

KILLED_FOR_MEMORY = "killed_for_memory"
NODE_OUT_OF_MEMORY = "node_out_of_memory"
POD_LOST = "pod_lost"
# The kubelet's Event and the container's end are stamped by one node, but not at once.
SAME_KILL_SECONDS = 30


def incidents_in(sandbox: Sandbox, pod: Json | None, now: float) -> list[Incident]:
    """`pod` is whatever has the name of the sandbox's Pod. A kill for memory still needs `whose_memory`."""

    def incident(what: str, message: str) -> Incident:
        return Incident(sandbox=sandbox.id, what=what, at=now, message=shortened(message))

    # One that has ended no longer names its Pod.
    is_named = pod and sandbox.pod_uid in (None, pod["metadata"]["uid"])
    if not (pod and is_named and controller_uid(pod, "Sandbox") == sandbox.uid):
        return [incident(POD_LOST, "its Pod was deleted")]
    status, is_deleting = pod.get("status", {}), "deletionTimestamp" in pod["metadata"]
    disruption = conditions.find(status, "DisruptionTarget")
    reason = disruption.get("reason") if disruption.get("status") == "True" else status.get("reason")
    taken = end_reason_for(reason or "")
    is_taken = taken in ("evicted", "node_lost")
    # Whatever takes a Pod away ends its containers too.
    found = list(
        _container_ends(sandbox, pod, ("lastState",) if is_taken or is_deleting else ("lastState", "state"))
    )
    if is_taken:
        message = status.get("message") or disruption.get("message") or str(reason)
        found.append(incident(eviction_cause(message) if taken == "evicted" else taken, message))
    elif is_deleting:
        found.append(incident(POD_LOST, "its Pod was deleted"))
    elif _is_marked_by_node_controller(status):
        found.append(incident("node_lost", f"its node {sandbox.node} went silent"))
    return found


def whose_memory(kill: Incident, node_events: Sequence[Json]) -> Incident:
    """For a container with a limit. `node_events` are those of its node with the reason SystemOOM."""
    for event in node_events:
        first, last = (parse_time(event.get(field)) for field in ("firstTimestamp", "lastTimestamp"))
        if first and last and first - SAME_KILL_SECONDS <= kill.at <= last + SAME_KILL_SECONDS:
            message = f"{kill.message}, as its node ran out of memory"
            return kill.model_copy(update={"what": NODE_OUT_OF_MEMORY, "message": message})
    return kill.model_copy(update={"what": "out_of_memory", "message": f"{kill.message}, at its own limit"})


def _container_ends(sandbox: Sandbox, pod: Json, states: Sequence[str]) -> Iterator[Incident]:
    for container in pod.get("status", {}).get("containerStatuses", ()):
        for state in states:
            ended, is_restart = container.get(state, {}).get("terminated"), state == "lastState"
            at = parse_time(ended.get("finishedAt")) if ended else None
            if not (ended and at and at >= math.floor(sandbox.claimed_at or 0)):
                continue
            name, code, reason = container.get("name"), ended.get("exitCode", 0), ended.get("reason", "Error")
            message = f"container {name} exited with code {code} ({reason})"
            if reason == "OOMKilled" and _has_memory_limit(pod["spec"], name):
                what = KILLED_FOR_MEMORY
            elif reason == "OOMKilled":
                what, message = NODE_OUT_OF_MEMORY, f"{message}, and has no memory limit of its own"
            elif _made_way_for_an_image(pod, name, ended):
                what = UPDATED
            elif code or is_restart:
                what = exit_cause(code, reason, has_agent=sandbox.runs_agent)
                # The agent exits cleanly for whoever stops it.
                what = "restarted" if sandbox.runs_agent and what == "exited" else what
            else:
                continue
            yield Incident(
                sandbox=sandbox.id, what=what, at=at, message=message, is_restart=is_restart or None
            )


def _has_memory_limit(spec: Json, container: str) -> bool:
    holders = [spec, *(each for each in spec["containers"] if each["name"] == container)]
    return any("memory" in each.get("resources", {}).get("limits", {}) for each in holders)


def _made_way_for_an_image(pod: Json, container: str, ended: Json) -> bool:
    with contextlib.suppress(LookupError, TypeError, ValueError):
        applied = orjson.loads(pod["metadata"]["annotations"][names.APPLIED_ANNOTATION])
        return ended.get("containerID") in (None, applied["replaced"][container]["containerId"])
    return False


def _is_marked_by_node_controller(status: Json) -> bool:
    """A kubelet would also take back ContainersReady, or give a reason."""
    ready = conditions.find(status, "Ready")
    is_marked = ready.get("status") == "False" and ready.get("reason") in (None, "", "NodeNotReady")
    return is_marked and status.get("phase") == "Running" and conditions.is_true(status, "ContainersReady")
