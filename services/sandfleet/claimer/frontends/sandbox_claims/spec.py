"""What a SandboxClaim asks for, as one claim for each replica."""

import hashlib
import math
from dataclasses import dataclass
from typing import Self

import orjson

from sandfleet.claimer.model.record import ClaimKey
from sandfleet.claimer.model.request import SubmittedClaim
from sandfleet.kube import Json
from sandfleet.messages.actors import Actor, ActorKind
from sandfleet.messages.base import parse_time
from sandfleet.messages.durations import parse_duration
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.replies import Feature
from sandfleet.messages.requests import (
    MAX_LIFETIME_SECONDS,
    MAX_REQUEST_BYTES,
    MAX_WAIT_SECONDS,
    ClaimRequest,
)
from sandfleet.resources import names
from sandfleet.resources.declared import Declared
from sandfleet.resources.schemas.sandbox_models import AGENT_RUNTIME

DEFAULT_TTL_SECONDS = 3600
MAX_NAME_CHARS = 63
# The same whatever the spec, so that an edit cannot turn a replica's claim into a conflict.
DIGEST = "sandboxclaim"
# As in OpenKruise Agents, except that no sandbox lives for ever.
FALLBACKS = {"create_on_no_stock": True, "lifetime_seconds": MAX_LIFETIME_SECONDS}
_PASSED_ON = (
    "template",
    "snapshot",
    "batch",
    "labels",
    "annotations",
    "envVars",
    "createOnNoStock",
    "reserveFailedSandbox",
    "skipInitRuntime",
    "pauseMode",
    "pausedRetentionSeconds",
    "autoResume",
    "pauseWhenIdleSeconds",
    "previews",
    "exposeLocalhostPorts",
    "maskRequestHost",
    "httpsPorts",
    "network",
)


def owner_for(namespace: str) -> str:
    """Whoever may create a SandboxClaim in a namespace acts as this owner."""
    owner = f"ns-{namespace}"
    return owner if len(owner) <= 63 else f"{owner[:52]}_{hashlib.sha256(owner.encode()).hexdigest()[:10]}"


def replica_key(claim: Declared, index: int) -> ClaimKey:
    return ClaimKey(owner_for(claim.key.namespace), f"{claim.uid}-{index}")


def ttl_of(spec: Json) -> float | None:
    """None to keep it. So does a duration that cannot be read, which the status then names."""
    try:
        return _ttl(spec)
    except SandfleetError:
        return None


@dataclass(frozen=True)
class ClaimSpec:
    """A SandboxClaim's spec, checked and turned into a request."""

    claim: Declared
    request: ClaimRequest
    deadline: float
    shutdown_at: float | None

    @classmethod
    def read(cls, claim: Declared, started_at: float, spec: Json) -> Self:
        """Raises `SandfleetError` with code `invalid`. `spec` is the whole one, which no cache holds."""
        update = spec.get("inplaceUpdate", {})
        _refuse_what_we_lack(spec)
        if len(claim.key.name) > MAX_NAME_CHARS:
            raise _invalid(
                f"metadata.name becomes a label, so it may have {MAX_NAME_CHARS} characters at most"
            )
        _ttl(spec)
        timeout = _wait("claimTimeout", spec.get("claimTimeout", "1m"))
        ready = _wait("waitReadyTimeout", spec.get("waitReadyTimeout")) or _wait(
            "inplaceUpdate.timeout", update.get("timeout")
        )
        shutdown_at = parse_time(spec.get("shutdownTime"))
        if shutdown_at is not None and shutdown_at <= started_at:
            raise _invalid("spec.shutdownTime has passed")
        if shutdown_at is not None and shutdown_at > started_at + 1 + MAX_LIFETIME_SECONDS:
            raise _invalid(f"spec.shutdownTime must be within {MAX_LIFETIME_SECONDS // 86400} days")
        request = ClaimRequest.check(
            {field: spec.get(field) for field in _PASSED_ON}
            | {"id": "replica", "pool": spec.get("templateName"), "namespace": claim.key.namespace}
            | {"wait": True, "image": update.get("image") or None, "waitReadyTimeoutSeconds": ready}
            | {"dynamicVolumesMount": _mounts(spec)}
            | {"requiredFeatures": [Feature.AGENT.value] if spec.get("runtimes") else None}
        )
        if (size := len(orjson.dumps(spec))) > MAX_REQUEST_BYTES:
            raise _invalid(f"spec: {size} bytes is over the limit of {MAX_REQUEST_BYTES >> 10} KiB")
        request.labels = request.labels | {names.CLAIM_NAME_LABEL: claim.key.name}
        return cls(claim, request, min(started_at + (timeout or 0), shutdown_at or math.inf), shutdown_at)

    @property
    def replicas(self) -> int:
        return int(self.claim.spec.get("replicas", 1))

    def replica(self, index: int, now: float, now_in_nats: float) -> SubmittedClaim:
        key = replica_key(self.claim, index)
        request = self.request.model_copy(
            update={"id": key.id, "timeout_seconds": max(self.deadline - now, 0)}
        )
        left = self.shutdown_at - now if self.shutdown_at else 0
        actor = Actor(kind=ActorKind.KUBECTL, name=f"SandboxClaim/{self.claim.key.name}")
        # Its size counts for nothing, since all replicas share one copy of the labels and annotations.
        return SubmittedClaim(
            key.owner, request, DIGEST, 0, now_in_nats, FALLBACKS, self.shutdown_at, left, actor=actor
        )


def _refuse_what_we_lack(spec: Json) -> None:
    update = spec.get("inplaceUpdate", {})
    if update.get("resources"):
        raise _invalid("spec.inplaceUpdate.resources is not supported: a sandbox's size is its pool's")
    if update.get("timeout") and spec.get("waitReadyTimeout", update["timeout"]) != update["timeout"]:
        raise _invalid("give spec.waitReadyTimeout or spec.inplaceUpdate.timeout, not both")
    if any(runtime.get("name") != AGENT_RUNTIME for runtime in spec.get("runtimes", ())):
        raise _invalid(f"spec.runtimes: no runtime but {AGENT_RUNTIME} is supported")


def _mounts(spec: Json) -> list[Json]:
    """Without empty fields, which Go clients write out."""
    return [
        {field: value for field, value in mount.items() if value not in (None, "", {})}
        for mount in spec.get("dynamicVolumesMount", ())
    ]


def _ttl(spec: Json) -> float | None:
    text = spec.get("ttlAfterCompleted")
    if text is None:
        return DEFAULT_TTL_SECONDS
    seconds = _seconds("ttlAfterCompleted", text.strip().removeprefix("-"))
    return None if seconds and text.strip().startswith("-") else seconds


def _wait(field: str, text: str | None) -> float | None:
    seconds = None if text is None else _seconds(field, text)
    if seconds is not None and not 1 <= seconds <= MAX_WAIT_SECONDS:
        raise _invalid(f"spec.{field} must be from 1s to {MAX_WAIT_SECONDS // 3600}h")
    return seconds


def _seconds(field: str, text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise _invalid(f"spec.{field}: {error}") from None


def _invalid(message: str) -> SandfleetError:
    return SandfleetError(Code.INVALID, message)
