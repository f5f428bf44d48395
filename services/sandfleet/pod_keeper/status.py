"""A Sandbox's status, from its Pod. Pure."""

from dataclasses import dataclass
from typing import Self

from sandfleet.kube import Json
from sandfleet.pod_keeper.pods import Pod
from sandfleet.resources import conditions
from sandfleet.resources.models import ignored_fields
from sandfleet.resources.sandbox import FINAL_PHASES, Sandbox

NOT_READY = "PodNotReady"


@dataclass(slots=True, kw_only=True)
class KeptSandbox(Sandbox):
    status: Json
    ignored: tuple[str, ...]
    finalizers: tuple[str, ...]

    @classmethod
    def read(cls, cluster: str, obj: Json) -> Self:
        return cls(
            **cls.common_fields(cluster, obj),
            status=obj.get("status", {}),
            ignored=ignored_fields(obj.get("spec", {})),
            finalizers=tuple(obj["metadata"].get("finalizers", ())),
        )


@dataclass(frozen=True)
class Observation:
    phase: str
    reason: str
    message: str = ""
    pod: Pod | None = None
    """Set once the Pod has run. From then on the Sandbox is tied to it, and its loss is final."""

    @property
    def ready(self) -> bool:
        return self.reason == "PodReady"


POD_LOST = Observation("Failed", "PodLost", "its Pod was deleted")


def observe(sandbox: Sandbox, pod: Pod) -> Observation:
    if pod.deleting or sandbox.pod_uid not in (None, pod.uid):
        return Observation("Failed", pod.reason, pod.message) if pod.deleting and pod.reason else POD_LOST
    if pod.phase in FINAL_PHASES:
        return Observation(pod.phase, pod.reason or "Exited", pod.message or "its containers exited")
    if pod.phase == "Pending" and sandbox.pod_uid is None:
        return Observation("Pending", pod.reason or NOT_READY, pod.message)
    if pod.phase == "Running" and pod.ready and pod.ip:
        return Observation("Running", "PodReady", pod=pod)
    return Observation("Running", pod.reason or NOT_READY, pod.message, pod)


def status_patch(sandbox: KeptSandbox, seen: Observation, now: float) -> Json | None:
    """None if the status already says this."""
    old, pod = sandbox.status, seen.pod
    is_routine_start = (seen.phase, seen.reason) == ("Pending", NOT_READY)
    if is_routine_start and not old.get("conditions") and not sandbox.ignored:
        return None  # The CRD's default says Pending already.
    message = seen.message[: conditions.MAX_MESSAGE_CHARS]
    pod_info = {"podIP": pod.ip, "podUID": pod.uid, "nodeName": pod.node} if pod else None
    patch = {
        "phase": seen.phase,
        "message": message or None,
        "conditions": [
            conditions.condition(old, "Ready", seen.ready, seen.reason, message, now),
            *conditions.ignored_fields_conditions(old, sandbox.ignored, now),
        ],
        "nodeName": pod and pod.node,
        "sandboxIp": pod and pod.ip,
        "podInfo": pod_info,
    }
    return None if _without_nulls(patch) == {field: old[field] for field in patch if field in old} else patch


def _without_nulls(patch: Json) -> Json:
    return {
        field: _without_nulls(value) if isinstance(value, dict) else value
        for field, value in patch.items()
        if value is not None
    }
