"""The Pod that a Sandbox should have, and what we read from the one that it has."""

from dataclasses import dataclass
from typing import Self

from sandfleet.kube import Json, Key
from sandfleet.messages.labels import without_reserved
from sandfleet.resources import conditions, names
from sandfleet.resources.sandbox import UNSCHEDULABLE, Sandbox, controlled_by, controller_uid
from sandfleet.resources.templates import Template

# Every container passes through these, and writing them down would cost a write for each sandbox.
_ROUTINE_WAITS = ("ContainerCreating", "PodInitializing")


def pod_for(sandbox: Sandbox, template: Template) -> Json:
    meta = template.pod.get("metadata") or {}
    ours = {names.SANDBOX_ID_LABEL: sandbox.id} | ({names.POOL_LABEL: sandbox.pool} if sandbox.pool else {})
    [owner] = controlled_by("Sandbox", sandbox.key.name, sandbox.uid)
    spec = dict(template.pod["spec"])
    if spec.get("automountServiceAccountToken") is None:
        spec["automountServiceAccountToken"] = False
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "namespace": sandbox.key.namespace,
            "name": sandbox.key.name,
            "labels": without_reserved(meta.get("labels") or {}) | ours,
            "annotations": without_reserved(meta.get("annotations") or {}),
            "ownerReferences": [owner | {"blockOwnerDeletion": True}],
        },
        "spec": spec,
    }


@dataclass(slots=True, kw_only=True)
class Pod:
    key: Key
    uid: str
    version: int
    sandbox_uid: str | None
    labelled: bool
    deleting: bool
    phase: str
    ready: bool
    ip: str | None
    node: str | None
    reason: str
    """Why it is not ready or has ended, if that is anything but routine."""
    message: str

    @classmethod
    def read(cls, cluster: str, obj: Json) -> Self:
        meta, status = obj["metadata"], obj.get("status", {})
        reason, message = _trouble(status)
        return cls(
            key=Key.of(cluster, obj),
            uid=meta["uid"],
            version=int(meta["resourceVersion"]),
            sandbox_uid=controller_uid(obj, "Sandbox"),
            labelled=names.SANDBOX_ID_LABEL in meta.get("labels", ()),
            deleting="deletionTimestamp" in meta,
            phase=status.get("phase", "Pending"),
            ready=conditions.is_true(status, "Ready"),
            ip=status.get("podIP"),
            node=obj.get("spec", {}).get("nodeName"),
            reason=reason,
            message=message,
        )


def _trouble(status: Json) -> tuple[str, str]:
    if status.get("reason"):
        return status["reason"], status.get("message") or status["reason"]
    scheduled = conditions.find(status, "PodScheduled")
    if scheduled.get("status") == "False":
        return UNSCHEDULABLE, scheduled.get("message") or scheduled.get("reason", "")
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        name, state = container.get("name"), container.get("state", {})
        waiting, ended = state.get("waiting", {}), state.get("terminated", {})
        if waiting.get("reason") and waiting["reason"] not in _ROUTINE_WAITS:
            detail = f"{waiting['reason']}: {waiting.get('message', '')}".removesuffix(": ")
            return "StartContainerFailed", f"container {name}: {detail}"
        if ended.get("exitCode"):
            reason = "OOMKilled" if ended.get("reason") == "OOMKilled" else "Exited"
            return (
                reason,
                f"container {name} exited with code {ended['exitCode']} ({ended.get('reason', 'Error')})",
            )
    disruption = conditions.find(status, "DisruptionTarget")
    if disruption.get("status") == "True":
        return disruption.get("reason", "Disrupted"), disruption.get("message", "")
    return "", ""
