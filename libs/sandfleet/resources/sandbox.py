"""A Sandbox as the services see it: the few fields that they read, and the state that follows from them."""

import base64
import hashlib
from dataclasses import dataclass
from typing import Self

from sandfleet.kube import Json, Key
from sandfleet.messages.base import parse_time
from sandfleet.messages.replies import State
from sandfleet.resources import conditions, names
from sandfleet.resources.pool import pool_id

FINAL_PHASES = ("Succeeded", "Failed")
# Reasons of the Ready condition for which a replacement would fare no better.
UNSCHEDULABLE = "Unschedulable"
POD_CREATE_FAILED = "PodCreateFailed"


def sandbox_id(cluster: str, uid: str) -> str:
    """Derived, not stored, so that copying an object cannot copy its id. 100 bits, DNS-safe."""
    return base64.b32encode(hashlib.sha256(f"{cluster}/{uid}".encode()).digest()[:15]).decode()[:20].lower()


def controller_uid(obj: Json, kind: str) -> str | None:
    """The UID of the object of our `kind` that controls `obj`."""
    for owner in obj["metadata"].get("ownerReferences", ()):
        if owner.get("controller") and (owner["kind"], owner["apiVersion"].split("/")[0]) == (
            kind,
            names.GROUP,
        ):
            return str(owner["uid"])
    return None


def controlled_by(kind: str, name: str, uid: str) -> list[Json]:
    """Without blockOwnerDeletion, which would have the garbage collector read the pool after each claim."""
    api_version = names.SANDBOXES.api_version
    return [{"apiVersion": api_version, "kind": kind, "name": name, "uid": uid, "controller": True}]


@dataclass(slots=True, kw_only=True)
class Sandbox:
    key: Key
    uid: str
    version: int
    id: str
    pool: str
    member_of: str | None
    """The id of its pool. A claim removes this."""
    revision: str
    locked: bool
    owner: str | None
    claim: str | None
    created_at: float
    shutdown_at: float | None
    deleting: bool
    phase: str
    ready: bool
    ready_changed_at: float | None
    reason: str
    message: str
    ip: str | None
    pod_uid: str | None

    @classmethod
    def read(cls, cluster: str, obj: Json) -> Self:
        return cls(**cls.common_fields(cluster, obj))

    @staticmethod
    def common_fields(cluster: str, obj: Json) -> Json:
        meta, status = obj["metadata"], obj.get("status", {})
        labels, pod = meta.get("labels", {}), status.get("podInfo", {})
        key, set_uid = Key.of(cluster, obj), controller_uid(obj, "SandboxSet")
        ready = conditions.find(status, "Ready")
        return {
            "key": key,
            "uid": meta["uid"],
            "version": int(meta["resourceVersion"]),
            "id": sandbox_id(cluster, meta["uid"]),
            "pool": labels.get(names.POOL_LABEL, ""),
            "member_of": set_uid and pool_id(key, set_uid),
            "revision": labels.get(names.REVISION_LABEL, ""),
            "locked": names.LOCK_ANNOTATION in meta.get("annotations", ())
            or labels.get(names.CLAIMED_LABEL) == "true",
            "owner": labels.get(names.OWNER_LABEL),
            "claim": labels.get(names.CLAIM_LABEL),
            "created_at": parse_time(meta["creationTimestamp"]),
            "shutdown_at": parse_time(obj.get("spec", {}).get("shutdownTime")),
            "deleting": "deletionTimestamp" in meta,
            "phase": status.get("phase", "Pending"),
            "ready": ready.get("status") == "True",
            "ready_changed_at": parse_time(ready.get("lastTransitionTime")),
            "reason": ready.get("reason", ""),
            "message": status.get("message", ""),
            "ip": pod.get("podIP"),
            "pod_uid": pod.get("podUID"),
        }

    def about(self) -> dict[str, str | None]:
        """The fields by which an event about this sandbox is found."""
        where = {"cluster": self.key.cluster, "namespace": self.key.namespace, "pool": self.pool or None}
        return where | {"sandbox": self.id, "owner": self.owner, "claim": self.claim}

    def expired(self, now: float) -> bool:
        return self.shutdown_at is not None and self.shutdown_at <= now

    def state(self, now: float) -> State:
        if self.deleting or self.phase in FINAL_PHASES or self.expired(now):
            return State.ENDED
        if self.phase == "Running" and self.ready and self.ip:
            return State.RUNNING
        # A claimed sandbox was ready once. A failing probe may pass again, so it has not ended.
        return State.UNREACHABLE if self.locked else State.STARTING

    def available(self, now: float) -> bool:
        return not self.locked and self.state(now) is State.RUNNING
