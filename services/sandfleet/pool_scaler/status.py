"""A pool's status. Pure."""

from typing import NamedTuple

from sandfleet.kube import Json
from sandfleet.pool_scaler.backoff import Backoff
from sandfleet.pool_scaler.plan import PoolSandboxes, floor_of, waits_for_capacity
from sandfleet.resources import conditions, names
from sandfleet.resources.sandboxes.firewall import CANNOT_RUN, FIREWALL_UNAVAILABLE
from sandfleet.resources.sandboxes.last_good import ROLLOUT_STUCK
from sandfleet.resources.sandboxes.network_holds import NETWORK_CHECK_PENDING, NETWORK_HOLDS, NETWORK_REFUSALS
from sandfleet.resources.sandboxes.pool import Pool
from sandfleet.resources.sandboxes.sandbox import Sandbox
from sandfleet.resources.sandboxes.templates import Template

FULL = "Full"
FILLING = "Filling"
MEMBERS_FAILING = "MembersFailing"


class Verdict(NamedTuple):
    """The Ready condition."""

    reason: str
    message: str = ""
    holds: bool = False


STALE = Verdict("CacheStale", "nothing is created or deleted until the watcher is heard from again")


def judge(
    pool: Pool,
    revision: str,
    sandboxes: PoolSandboxes,
    backoff: Backoff,
    crash: str = "",
    good: str | None = None,
) -> Verdict:
    """`crash` is remembered, since a sandbox that crashes in a loop reports nothing while it is up.
    `good` is the last good revision, if that is another."""
    is_full = len(sandboxes.available) >= max(pool.replicas, floor_of(pool, sandboxes, revision))
    old_stock = sandboxes.old_stock(revision)
    if (good or old_stock) and (cause := why_halted(revision, sandboxes, backoff, crash)):
        outlook = f"refills use revision {good}" if good else f"the old stock of {len(old_stock)} stays"
        message = f"revision {revision} does not get or stay ready, so {outlook}: {cause}"
        return Verdict(ROLLOUT_STUCK, message, is_full)
    if is_full:
        return Verdict(FULL, holds=True)
    fault = _fault(sandboxes.starting, backoff, crash) or Verdict(FILLING)
    return fault._replace(reason=FIREWALL_UNAVAILABLE) if CANNOT_RUN in fault.message else fault


def why_halted(revision: str, sandboxes: PoolSandboxes, backoff: Backoff, crash: str) -> str | None:
    starting = sandboxes.starting_of(revision)
    fault = _fault(starting, backoff, crash)
    # While any sandbox is starting in the ordinary way, the update may yet move on.
    is_halted = backoff.failures or crash or all(sandbox.message for sandbox in starting)
    return fault.message if fault and is_halted else None


def _fault(starting: list[Sandbox], backoff: Backoff, crash: str) -> Verdict | None:
    if refused := next((each for each in starting if each.reason in NETWORK_REFUSALS), None):
        return Verdict(refused.reason, refused.message)
    if backoff.failures:
        return Verdict(MEMBERS_FAILING, backoff.cause)
    faulty = _stuck(starting)
    if not faulty:
        return Verdict(MEMBERS_FAILING, crash) if crash else None
    # Always the same one, or the status would be rewritten for nothing.
    shown = min(faulty, key=lambda s: (not waits_for_capacity(s), s.created_at, s.key.name))
    if shown.reason in NETWORK_HOLDS:
        return Verdict(shown.reason, shown.message)
    reason = "WaitingForCapacity" if waits_for_capacity(shown) else MEMBERS_FAILING
    return Verdict(reason, f"{shown.key.name}: {shown.message}")


def _stuck(starting: list[Sandbox]) -> list[Sandbox]:
    return [
        sandbox
        for sandbox in starting
        if sandbox.message or (waits_for_capacity(sandbox) and sandbox.reason != NETWORK_CHECK_PENDING)
    ]


def status_of(
    pool: Pool, template: Template | None, sandboxes: PoolSandboxes, verdict: Verdict, now: float
) -> Json:
    revision = template.revision if template else pool.status.get("updateRevision", "")
    updated_available = sum(sandbox.revision == revision for sandbox in sandboxes.available)
    ignored = template.ignored if template else ()
    stuck = len(_stuck(sandboxes.starting)) if pool.floors else 0
    return ({"stuckReplicas": stuck} if stuck or "stuckReplicas" in pool.status else {}) | {
        "observedGeneration": pool.generation,
        "replicas": len(sandboxes),
        "availableReplicas": len(sandboxes.available),
        "updatedReplicas": updated_available
        + sum(sandbox.revision == revision for sandbox in sandboxes.starting),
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
    return conditions.condition(pool.status, "Ready", verdict.holds, verdict.reason, verdict.message, now)
