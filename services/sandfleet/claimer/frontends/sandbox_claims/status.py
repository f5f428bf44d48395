"""A SandboxClaim's status. Pure."""

from sandfleet.claimer.frontends.sandbox_claims.spec import owner_for
from sandfleet.kube import Json
from sandfleet.messages.base import format_time
from sandfleet.messages.errors import Code, ErrorInfo
from sandfleet.resources import conditions
from sandfleet.resources.declared import Declared

CLAIMING = "Claiming"
COMPLETED = "Completed"
ALL_CLAIMED = "AllReplicasClaimed"
TIMED_OUT = "TimeoutReached"

_REASONS: dict[str, str] = {
    Code.UNKNOWN_POOL: "SandboxSetNotFound",
    Code.FORBIDDEN: "Forbidden",
    Code.QUOTA_EXCEEDED: "QuotaExceeded",
    Code.SETUP_FAILED: "SetupFailed",
    Code.INVALID: "InvalidSpec",
    Code.CANCELLED: "Cancelled",
}


def claiming(claim: Declared, claimed: int, now: float, cause: str | None = None) -> Json:
    message = _tally(claim, claimed) + (f"; waiting: {cause}" if cause else "")
    return _status(
        claim, claimed, message, now, [("Completed", False, CLAIMING), ("Ready", False, CLAIMING)]
    ) | {"phase": CLAIMING}


def completed(claim: Declared, claimed: int, failure: ErrorInfo | None, now: float) -> Json:
    """With too few and no `failure`, its time has run out."""
    is_full, message = claimed >= claim.spec.get("replicas", 1), _tally(claim, claimed)
    reason = ALL_CLAIMED if is_full else _REASONS.get(failure.code if failure else "", TIMED_OUT)
    if failure and not is_full:
        message += f": {failure.message}"
    verdicts = [("Completed", True, reason), ("Ready", is_full, reason)]
    if reason == TIMED_OUT:
        verdicts.append(("TimedOut", True, "ClaimTimeoutReached"))
    return _status(claim, claimed, message, now, verdicts) | {
        "phase": COMPLETED,
        "completionTime": format_time(now),
    }


def _tally(claim: Declared, claimed: int) -> str:
    return f"claimed {claimed} of {claim.spec.get('replicas', 1)}"


def _status(
    claim: Declared, claimed: int, message: str, now: float, verdicts: list[tuple[str, bool, str]]
) -> Json:
    old, message = claim.status, message[: conditions.MAX_MESSAGE_CHARS]
    return {
        "observedGeneration": claim.generation,
        "owner": owner_for(claim.key.namespace),
        "message": message,
        "claimedReplicas": claimed,
        "claimStartTime": old.get("claimStartTime") or format_time(now),
        "conditions": [conditions.condition(old, *verdict, message, now) for verdict in verdicts],
    }
