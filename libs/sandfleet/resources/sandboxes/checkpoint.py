"""A Checkpoint as the services see it. It is the hub's object for one snapshot."""

import hashlib
from dataclasses import dataclass
from enum import StrEnum
from typing import Self

from sandfleet.kube import Json, Key
from sandfleet.messages.base import format_time, parse_time
from sandfleet.resources import names
from sandfleet.resources.sandboxes.sandbox import sandbox_id

ID_PREFIX = "snap-"
FINALIZER = f"{names.GROUP}/checkpoint"
# Begins the name of an annotation whose value is a time. Until then the snapshot is not removed.
HOLD_PREFIX = "hold.sandfleet.io/"
# Set when a restore finds damage, and removed when one succeeds.
DAMAGED_AT_ANNOTATION = "sandfleet.io/damaged-at"


class Phase(StrEnum):
    PENDING = "Pending"
    CREATING = "Creating"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"
    TERMINATING = "Terminating"


def hold_annotation(holder: str, until: float | None) -> dict[str, str | None]:
    """Sets a hold, or without a time removes it. `holder` is any text."""
    name = HOLD_PREFIX + hashlib.sha256(holder.encode()).hexdigest()[:20]
    return {name: None if until is None else format_time(until + 1)}


@dataclass(slots=True, kw_only=True)
class Checkpoint:
    key: Key
    uid: str
    version: int
    generation: int
    id: str
    """Derived from the UID, so that no other object can take it."""
    created_at: float
    deleting: bool
    """Its deletion was asked for. What holds it may still restore it, until it is Terminating."""
    finalizers: list[str]
    held_until: float
    asked_by: str | None
    """Its owner label. Whoever may write the object can set that, so it proves nothing."""
    source_name: str | None
    source_id: str | None
    name: str | None
    private: bool
    pause_of: Key | None = None
    """The Sandbox whose saved state it is, or is to be."""
    layer: str | None = None
    """If a template's build has made it, the hash of the steps whose files it holds."""
    ttl: str | None
    observed_generation: int | None
    phase: Phase
    reason: str | None
    message: str | None
    owner: str | None
    """Set once the snapshot keeper has verified whose the source is."""
    cluster: str | None
    pool: str | None
    image: str | None
    image_id: str | None
    attempt: str | None
    size_bytes: int
    digest: str | None
    has_processes: bool = False
    why_no_processes: str | None = None
    completed_at: float | None
    expires_at: float | None
    damaged_at: float | None = None
    network: str | None = None
    """The network rules of its source, in their stored form."""

    @classmethod
    def read(cls, cluster: str, obj: Json) -> Self:
        meta, spec, status = obj["metadata"], obj.get("spec", {}), obj.get("status", {})
        annotations = meta.get("annotations", {})
        holds = (until for name, until in annotations.items() if name.startswith(HOLD_PREFIX))
        return cls(
            key=Key.of(cluster, obj),
            uid=meta["uid"],
            version=int(meta["resourceVersion"]),
            generation=meta.get("generation", 0),
            id=ID_PREFIX + sandbox_id(cluster, meta["uid"]),
            created_at=parse_time(meta["creationTimestamp"]) or 0,
            deleting="deletionTimestamp" in meta,
            finalizers=meta.get("finalizers", []),
            held_until=max((parse_time(until) or 0 for until in holds), default=0),
            asked_by=meta.get("labels", {}).get(names.OWNER_LABEL),
            source_name=spec.get("sandboxName") or spec.get("podName"),
            source_id=spec.get("sandboxId") or status.get("sandboxId"),
            name=spec.get("snapshotName"),
            private=spec.get("private", False) or "pauseOf" in spec or "layer" in spec,
            pause_of=Key(*spec["pauseOf"].split("/")) if "pauseOf" in spec else None,
            layer=spec.get("layer"),
            ttl=spec.get("ttlAfterFinished"),
            observed_generation=status.get("observedGeneration"),
            phase=Phase(status.get("phase", Phase.PENDING)),
            reason=status.get("reason"),
            message=status.get("message"),
            owner=status.get("owner"),
            cluster=status.get("cluster"),
            pool=status.get("pool"),
            image=status.get("image"),
            image_id=status.get("imageID"),
            attempt=status.get("attempt"),
            size_bytes=status.get("sizeBytes", 0),
            digest=status.get("digest"),
            has_processes=status.get("hasProcesses", False),
            why_no_processes=status.get("whyNoProcesses"),
            completed_at=parse_time(status.get("completionTime")),
            expires_at=parse_time(status.get("expiresAt")),
            network=status.get("network"),
            damaged_at=parse_time(annotations.get(DAMAGED_AT_ANNOTATION)),
        )

    @property
    def is_finished(self) -> bool:
        return self.phase not in (Phase.PENDING, Phase.CREATING)

    def about(self) -> dict[str, str | None]:
        """The fields by which an event about this snapshot is found."""
        where = {"cluster": self.cluster, "namespace": self.key.namespace, "pool": self.pool}
        return where | {
            "owner": self.owner,
            "sandbox": self.source_id if self.owner else None,
            "object": f"Checkpoint/{self.key.name}",
        }


def new_checkpoint(
    namespace: str, name: str, owner: str, spec: Json, hold: tuple[str, float] | None = None
) -> Json:
    """Returns the object to create in the hub. A private one needs a hold: a holder and a time."""
    meta = {
        "namespace": namespace,
        "name": name,
        "labels": {names.OWNER_LABEL: owner},
        "annotations": hold_annotation(*hold) if hold else {},
        "finalizers": [FINALIZER],
    }
    return {"apiVersion": names.CHECKPOINTS.api_version, "kind": "Checkpoint", "metadata": meta, "spec": spec}


def digest_of(image_id: str | None) -> str:
    """Runtimes and mirrors put different names in front of the same digest."""
    return (image_id or "").rpartition("@")[2]
