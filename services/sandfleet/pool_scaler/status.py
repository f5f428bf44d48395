"""A pool's status. Pure."""

from typing import NamedTuple

from sandfleet.kube import Json
from sandfleet.pool_scaler.backoff import Backoff
from sandfleet.pool_scaler.plan import Members, waits_for_capacity
from sandfleet.resources import conditions, names
from sandfleet.resources.pool import Pool
from sandfleet.resources.templates import Template

FULL = "Full"
FILLING = "Filling"


class Verdict(NamedTuple):
    """The reason and message of the Ready condition."""

    reason: str
    message: str = ""


STALE = Verdict("CacheStale", "nothing is created or deleted until the watcher is heard from again")


def judge(pool: Pool, members: Members, backoff: Backoff) -> Verdict:
    if len(members.available) >= pool.replicas:
        return Verdict(FULL)
    if backoff.failures:
        return Verdict("MembersFailing", backoff.cause)
    if held := next(filter(waits_for_capacity, members.starting), None):
        return Verdict("WaitingForCapacity", f"{held.key.name}: {held.message}")
    if slow := next((member for member in members.starting if member.message), None):
        return Verdict(FILLING, f"{slow.key.name}: {slow.message}")
    return Verdict(FILLING)


def status_of(pool: Pool, template: Template | None, members: Members, verdict: Verdict, now: float) -> Json:
    revision = template.revision if template else pool.status.get("updateRevision", "")
    updated_available = sum(member.revision == revision for member in members.available)
    ignored = template.ignored if template else ()
    return {
        "observedGeneration": pool.generation,
        "replicas": len(members),
        "availableReplicas": len(members.available),
        "updatedReplicas": updated_available
        + sum(member.revision == revision for member in members.starting),
        "updatedAvailableReplicas": updated_available,
        "updateRevision": revision,
        "selector": f"{names.POOL_LABEL}={pool.key.name},{names.CLAIMED_LABEL}=false",
        "conditions": [
            _ready(pool, verdict, now),
            *conditions.ignored_fields_conditions(pool.status, ignored, now),
        ],
    }


def stale_status(pool: Pool, now: float) -> Json:
    """The counts stay as they were last known."""
    others = [entry for entry in pool.status.get("conditions", ()) if entry["type"] != "Ready"]
    return pool.status | {"conditions": [_ready(pool, STALE, now), *others]}


def _ready(pool: Pool, verdict: Verdict, now: float) -> Json:
    return conditions.condition(pool.status, "Ready", verdict.reason == FULL, *verdict, now)
