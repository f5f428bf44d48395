"""The writes that extend, pause and resume a sandbox. Pure. Each is empty if there is nothing to change."""

import math

from sandfleet.claimer.locks import Claimable
from sandfleet.claimer.policy import Policy
from sandfleet.kube import Json
from sandfleet.messages.base import format_time
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.resources import names


def extend_patch(sandbox: Claimable, policy: Policy, seconds: float, now: float, *, shorten: bool) -> Json:
    end = _permitted_end(sandbox, policy, seconds, now)
    if _run_seconds(sandbox) is None:
        return _changes(sandbox, shutdown_at=end if shorten else _later(sandbox.shutdown_at, end))
    if sandbox.paused:  # It has no run to extend, so this is the length of its next.
        length = math.ceil(seconds) if shorten else max(math.ceil(seconds), _run_seconds(sandbox) or 0)
        annotations = {names.RUN_SECONDS_ANNOTATION: str(length)}
        return {"metadata": {"annotations": annotations}} if length != _run_seconds(sandbox) else {}
    return _changes(
        sandbox,
        pause_at=end if shorten else max(sandbox.pause_at or end, end),
        shutdown_at=_later(sandbox.shutdown_at, end),
    )


def kept_until(sandbox: Claimable, policy: Policy, seconds: float | None, now: float) -> float:
    """`seconds` from now, cut to the owner's limit."""
    if seconds is None:
        return 0
    limit = policy.max_lifetime_seconds or math.inf
    return math.floor(min(now + seconds, (sandbox.claimed_at or sandbox.created_at) + limit))


def pause_patch(
    sandbox: Claimable, after_seconds: float | None, now: float, *, keep_until: float = 0
) -> Json:
    if after_seconds is None:
        shutdown_at = sandbox.shutdown_at if sandbox.paused else _later(sandbox.shutdown_at, keep_until)
        return _changes(sandbox, paused=True, pause_at=None, shutdown_at=shutdown_at)
    return {} if sandbox.paused else _changes(sandbox, pause_at=math.ceil(now + after_seconds))


def resume_patch(
    sandbox: Claimable, policy: Policy, seconds: float | None, now: float, *, shorten: bool = False
) -> Json:
    """It keeps its expiry, and calls off a timed pause unless that is the end of its run."""
    run_seconds, shutdown_at = _run_seconds(sandbox), sandbox.shutdown_at
    end = None if seconds is None else _permitted_end(sandbox, policy, seconds, now)
    if end is not None:
        is_moved = shorten and sandbox.paused and run_seconds is None
        shutdown_at = end if is_moved else _later(shutdown_at, end)
    if run_seconds is None:
        pause_at = None
    elif sandbox.paused or sandbox.pause_at is None:
        pause_at = end or math.ceil(now + run_seconds)
    else:
        pause_at = max(sandbox.pause_at, end or 0)
    return _changes(sandbox, paused=False, pause_at=pause_at, shutdown_at=shutdown_at)


def _run_seconds(sandbox: Claimable) -> int | None:
    return sandbox.holder.run_seconds if sandbox.holder else None


def _later(shutdown_at: float | None, end: float) -> float | None:
    """No shutdownTime is later than any."""
    return None if shutdown_at is None else max(shutdown_at, end)


def _permitted_end(sandbox: Claimable, policy: Policy, seconds: float, now: float) -> float:
    if (limit := policy.max_lifetime_seconds) is not None:
        left = (sandbox.claimed_at or sandbox.created_at) + limit - now
        if seconds > left:
            raise SandfleetError(
                Code.FORBIDDEN,
                f"{sandbox.owner} may keep a sandbox for {limit} s from its claim, "
                f"which leaves {max(math.floor(left), 0)} s",
            )
    return math.ceil(now + seconds)


def _changes(sandbox: Claimable, **wanted: float | bool | None) -> Json:
    fields = {"paused": "paused", "pause_at": "pauseTime", "shutdown_at": "shutdownTime"}
    spec = {
        fields[name]: value if value is None or isinstance(value, bool) else format_time(value)
        for name, value in wanted.items()
        if getattr(sandbox, name) != value
    }
    return {"spec": spec} if spec else {}
