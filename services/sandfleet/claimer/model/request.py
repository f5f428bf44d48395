"""What a claim asks for, and what that comes to under its pool's defaults and its owner's policy."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from sandfleet.claimer.model.policy import OwnerPolicy
from sandfleet.claimer.model.record import ClaimKey, Record
from sandfleet.kube import HUB, Json, Key
from sandfleet.messages.actors import OWNER, Actor
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.replies import PauseMode
from sandfleet.messages.requests import ClaimRequest
from sandfleet.resources.sandboxes.features import agent_of
from sandfleet.resources.sandboxes.pauses import asked_mode
from sandfleet.resources.sandboxes.preparation import spoils_restores

MIN_DEFAULT_READY_SECONDS = 30

_WIRE_NAMES = {name: info.alias or name for name, info in ClaimRequest.model_fields.items()}


@dataclass(frozen=True)
class Inheritance:
    """The sandbox whose snapshot gives a claim its network rules, and those as it stored them."""

    sandbox_id: str
    stored_rules: str


@dataclass(frozen=True)
class SubmittedClaim:
    """One copy of an owner's request, as a frontend received it."""

    owner: str
    request: ClaimRequest
    digest: str
    size: int
    submitted_at: float
    """By NATS's clock."""
    fallbacks: Mapping[str, Any] = field(default_factory=dict)
    """In place of the request's own defaults."""
    shutdown_at: float | None = None
    """In place of a lifetime."""
    seconds_to_shutdown: float = 0
    other_digests: tuple[str, ...] = ()
    """What `digest` is on a claimer that signs with another key."""
    forked_from: str | None = None
    """For a child of a fork, whose snapshot is private: the source's id."""
    built_from: str | None = None
    inheritance: Inheritance | None = None
    actor: Actor = OWNER
    trace: str | None = None
    """Its sender's `traceparent`."""

    def as_decided(self, record: Record) -> "SubmittedClaim":
        """With its template's pool, or with its snapshot's id and what follows from that snapshot."""
        decided = {"namespace": record.namespace, "pool": record.pool or ""}
        if self.request.snapshot and record.snapshot and record.pending:
            decided |= {"snapshot": record.snapshot, "image": record.snapshot_image}
        elif not (self.request.template and record.pool and record.pending):
            return self
        return replace(self, request=self.request.model_copy(update=decided), built_from=record.built_from)

    def has_digest(self, digest: str | None) -> bool:
        return digest == self.digest or digest in self.other_digests

    @cached_property
    def key(self) -> ClaimKey:
        return ClaimKey(self.owner, self.request.id)

    @cached_property
    def pool_key(self) -> Key:
        return Key(HUB, self.request.namespace, self.request.pool)


@dataclass(frozen=True, slots=True, kw_only=True)
class ResolvedOptions:
    """The options that apply to a claim: its own, else its pool's defaults, within its owner's policy."""

    wait: bool
    create_on_no_stock: bool
    speculate: bool
    reserve_failed_sandbox: bool
    wait_ready_seconds: float
    pause_on_expiry: bool
    needs_volumes: bool
    """Unless its pauses keep files."""
    lifetime_seconds: float
    shutdown_at: float | None
    policy: OwnerPolicy
    pause_mode: PauseMode | None = None
    retention_seconds: int | None = None
    auto_resume: bool = False
    idle_seconds: int = 0
    needs_new_pod: bool = False
    """Its snapshot cannot be restored into the pool's stock, whose preparation has changed files."""


def claim_defaults(pool_spec: Json) -> Json:
    """With the mode that OpenKruise's field names, which a pool without the agent reports as ignored."""
    defaults: Json = pool_spec.get("claimDefaults", {})
    mode = asked_mode(pool_spec, {})
    may_have_agent = mode and ("templateRef" in pool_spec or agent_of(pool_spec) is not None)
    return {"pauseMode": mode} | defaults if may_have_agent else defaults


def resolve_options(
    claim: SubmittedClaim, pool_defaults: Json, policy: OwnerPolicy, pool_spec: Json | None = None
) -> ResolvedOptions:
    """A lifetime that the caller chose is refused if it is over the limit; any other is cut to it."""
    request, limit = claim.request, policy.max_lifetime_seconds
    given = request.model_fields_set

    def option(name: str) -> Any:
        own = getattr(request, name)
        return own if name in given else pool_defaults.get(_WIRE_NAMES[name], claim.fallbacks.get(name, own))

    lifetime = claim.seconds_to_shutdown if claim.shutdown_at else option("lifetime_seconds")
    if limit is not None and lifetime > limit:
        if claim.shutdown_at or "lifetime_seconds" in given:
            raise SandfleetError(
                Code.FORBIDDEN, f"a lifetime of {lifetime:.0f} s is over {claim.owner}'s limit of {limit} s"
            )
        lifetime = limit
    mode = request.pause_mode if request.skip_init_runtime else option("pause_mode")
    pauses = option("pause_on_expiry") and not claim.shutdown_at
    needs_new_pod = bool(request.snapshot) and spoils_restores(pool_spec or {})
    may_be_slow = request.snapshot or "preparation" in (pool_spec or {})
    return ResolvedOptions(
        needs_new_pod=needs_new_pod,
        wait=option("wait"),
        create_on_no_stock=needs_new_pod or option("create_on_no_stock"),
        speculate=option("speculate"),
        reserve_failed_sandbox=option("reserve_failed_sandbox") and not request.snapshot,
        wait_ready_seconds=option("wait_ready_timeout_seconds")
        or max(MIN_DEFAULT_READY_SECONDS, request.timeout_seconds / (1 if may_be_slow else 2)),
        pause_on_expiry=pauses,
        needs_volumes=pauses and not option("accept_data_loss"),
        lifetime_seconds=lifetime,
        shutdown_at=claim.shutdown_at,
        policy=policy,
        pause_mode=PauseMode(mode) if mode else None,
        retention_seconds=math.ceil(option("paused_retention_seconds") or 0) or None,
        auto_resume=option("auto_resume"),
        idle_seconds=math.ceil(option("pause_when_idle_seconds")),
    )
