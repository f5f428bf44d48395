"""The write that takes a sandbox, and reading it back. Pure."""

import math
from dataclasses import dataclass
from datetime import UTC, datetime

from sandfleet.claimer.records import ClaimKey, Intent
from sandfleet.kube import Json
from sandfleet.messages.base import format_time, parse_time
from sandfleet.messages.labels import without_reserved
from sandfleet.messages.replies import SandboxInfo, State
from sandfleet.messages.requests import ClaimRequest
from sandfleet.resources import names
from sandfleet.resources.sandbox import FINAL_PHASES, Sandbox
from sandfleet.resources.signing import Keyring, Lock

_END_REASONS = {
    "Exited": "exited",
    "OOMKilled": "out_of_memory",
    "PodLost": "pod_lost",
    **dict.fromkeys(
        ("Evicted", "EvictionByEvictionAPI", "PreemptionByScheduler", "TerminationByKubelet"), "evicted"
    ),
    **dict.fromkeys(("NodeLost", "NodeShutdown", "DeletionByPodGC", "DeletionByTaintManager"), "node_lost"),
}


def lock_patch(owner: str, request: ClaimRequest, intent: Intent, now: float) -> Json:
    """The version decides G1. Losing its owner makes the pool refill, and puts it beyond any scale-down."""
    ours = {names.CLAIMED_LABEL: "true", names.OWNER_LABEL: owner, names.CLAIM_LABEL: request.id}
    lock = {
        names.LOCK_ANNOTATION: intent.lock,
        names.OWNER_ANNOTATION: owner,
        names.CLAIMED_AT_ANNOTATION: format_time(now),
    }
    return {
        "metadata": {
            "resourceVersion": str(intent.version),
            "ownerReferences": None,
            # Ends the tracking of field managers, which is much of what a write costs the API server.
            "managedFields": [{}],
            "labels": request.labels | ours,
            "annotations": request.annotations | lock,
        },
        "spec": {"shutdownTime": format_time(math.ceil(now + request.lifetime_seconds))},
    }


@dataclass(frozen=True, slots=True)
class Holder:
    claim: ClaimKey
    lock: Lock
    claimed_at: float | None
    labels: dict[str, str]
    annotations: dict[str, str]


@dataclass(slots=True, kw_only=True)
class Claimable(Sandbox):
    holder: Holder | None
    """Set only for a lock that one of our keys signed for this very sandbox, owner and claim."""

    def locked_by(self, intent: Intent) -> bool:
        return self.holder is not None and self.holder.lock.text == intent.lock

    def end_reason(self, now: float) -> str | None:
        if self.phase in FINAL_PHASES:
            return _END_REASONS.get(self.reason, "failed")
        return "expired" if self.expired(now) else "deleted" if self.deleting else None

    def summary(self, now: float) -> SandboxInfo:
        """Without the token, and without what a request can make large."""
        return SandboxInfo(
            id=self.id,
            cluster=self.key.cluster,
            namespace=self.key.namespace,
            name=self.key.name,
            pool=self.pool,
            claim=self.claim or "",
            state=self.state(now),
            reason=self.end_reason(now),
            ip=self.ip,
            claimed_at=_moment(self.holder.claimed_at if self.holder else None),
            expires_at=_moment(self.shutdown_at),
        )

    def ending(self, now: float, reason: str) -> SandboxInfo:
        """`reason` counts only if it had not ended already."""
        ended_at = self.ready_changed_at if self.phase in FINAL_PHASES else min(self.shutdown_at or now, now)
        return as_ended(self.summary(now), self.end_reason(now) or reason, ended_at)


def as_ended(info: SandboxInfo, reason: str, at: float | None) -> SandboxInfo:
    return info.model_copy(
        update={"state": State.ENDED, "reason": reason, "ip": None, "ended_at": _moment(at)}
    )


def read_claimable(keys: Keyring, cluster: str, obj: Json) -> Claimable:
    sandbox, meta = Claimable(**Sandbox.common_fields(cluster, obj), holder=None), obj["metadata"]
    if sandbox.owner and sandbox.claim:
        annotations, claim = meta.get("annotations", {}), ClaimKey(sandbox.owner, sandbox.claim)
        if lock := keys.read_lock(annotations.get(names.LOCK_ANNOTATION, ""), sandbox.id, *claim):
            claimed_at = parse_time(annotations.get(names.CLAIMED_AT_ANNOTATION))
            sandbox.holder = Holder(claim, lock, claimed_at, meta["labels"], without_reserved(annotations))
    return sandbox


def _moment(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)
