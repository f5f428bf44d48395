"""The writes that extend, pause and resume a sandbox. Each is empty if there is nothing to change.

A pause moves `shutdownTime` out to the end of its retention, and notes the end of the run for the resume.
"""

import math
import re
from dataclasses import replace
from typing import Any

from sandfleet.claimer.model.policy import OwnerPolicy
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.kube import Json
from sandfleet.kube.resource import FINAL_PHASES
from sandfleet.messages.base import format_precise_time, format_time
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.requests import (
    DEFAULT_LIFETIME_SECONDS,
    MAX_LIFETIME_SECONDS,
    PAUSED_RETENTION_SECONDS,
)
from sandfleet.resources import names
from sandfleet.resources.sandboxes.sandbox import ON_PAUSE, ON_RESUME

# A run with less than this left would end about as soon as its Pod has started.
SHORTEST_RUN_SECONDS = 60
SHORTEST_WOKEN_RUN_SECONDS = 300  # As with E2B.

_SPEC_FIELDS = {"pause_asked": "paused", "pause_at": "pauseTime", "shutdown_at": "shutdownTime"}
_ANNOTATIONS = {
    "run_ends_at": names.RUN_ENDS_AT_ANNOTATION,
    "kept_until": names.KEPT_UNTIL_ANNOTATION,
    "keep_seconds": names.KEEP_SECONDS_ANNOTATION,
    "scheduled_mode": names.SCHEDULED_MODE_ANNOTATION,
    "accepts_loss_on": names.ACCEPT_LOSS_ANNOTATION,
    "resume_failure": names.RESUME_FAILED_ANNOTATION,
}

_Fields = dict[str, Any]
"""Of a `Sandbox`, as they are to be."""


def extend_patch(
    sandbox: CachedSandbox, policy: OwnerPolicy, seconds: float, now: float, *, shorten: bool
) -> Json:
    end = _permitted_end(sandbox, policy, seconds, now)
    if sandbox.run_seconds is None:
        shutdown_at = end if shorten else _later(sandbox.shutdown_at, end)
        if sandbox.kept_until is not None or (sandbox.paused and shorten):
            return _changes(
                sandbox, now, _kept(shutdown_at, end if shorten else _later(_run_end(sandbox), end))
            )
        return _changes(sandbox, now, {"shutdown_at": shutdown_at})
    if sandbox.paused:  # It has no run to extend, so this is the length of its next.
        length = math.ceil(seconds) if shorten else max(math.ceil(seconds), sandbox.run_seconds or 0)
        annotations = {names.RUN_SECONDS_ANNOTATION: str(length)}
        return {"metadata": {"annotations": annotations}} if length != sandbox.run_seconds else {}
    return _changes(
        sandbox, now, _pausing_at(sandbox, policy, end if shorten else max(sandbox.pause_at or end, end))
    )


def pause_patch(
    sandbox: CachedSandbox,
    policy: OwnerPolicy,
    now: float,
    *,
    after_seconds: float | None = None,
    keep_seconds: float | None = None,
    mode: str | None = None,
    accept_loss: bool = False,
) -> Json:
    wanted: _Fields = {"keep_seconds": None, "scheduled_mode": None}
    if accept_loss and not (sandbox.has_volumes or sandbox.paused):
        wanted["accepts_loss_on"] = ON_PAUSE
    if after_seconds is not None and not sandbox.paused:
        pause_at = math.ceil(now + after_seconds)
        keep_until = _within_limit(sandbox, policy, pause_at + keep_seconds) if keep_seconds else 0
        asked = str(math.ceil(keep_seconds)) if keep_seconds else None
        wanted |= {"pause_asked": False, "pause_at": pause_at, "keep_seconds": asked, "scheduled_mode": mode}
        return _changes(sandbox, now, wanted | {"shutdown_at": _later(sandbox.shutdown_at, keep_until)})
    if keep_seconds:
        keep_until = _within_limit(sandbox, policy, now + keep_seconds)
        wanted |= _kept(_later(sandbox.shutdown_at, keep_until), _later(_run_end(sandbox), keep_until))
    elif not sandbox.paused or sandbox.awaits_retention:
        wanted |= _kept(retained_until(sandbox, policy, now), _run_end(sandbox))
    return _changes(sandbox, now, wanted | {"pause_asked": True, "pause_at": None})


def resume_patch(
    sandbox: CachedSandbox,
    policy: OwnerPolicy,
    seconds: float | None,
    now: float,
    *,
    shorten: bool = False,
    accept_loss: bool = False,
) -> Json:
    """It calls off a timed pause, unless that is the end of its run."""
    end = None if seconds is None else _permitted_end(sandbox, policy, seconds, now)
    wanted = _next_run(sandbox, policy, end, now, shorten=shorten) | {
        "pause_asked": False,
        "keep_seconds": None,
        "scheduled_mode": None,
    }
    if sandbox.paused or (accept_loss and sandbox.is_resuming):
        wanted |= {"accepts_loss_on": ON_RESUME if accept_loss else None, "resume_failure": None}
    return _changes(sandbox, now, wanted)


def woken_run_seconds(sandbox: CachedSandbox, policy: OwnerPolicy, now: float) -> int | None:
    """The lifetime to ask for when traffic resumes it. None if a plain resume gives it enough."""
    end = _run_end(sandbox) or math.inf
    if sandbox.run_seconds is None and not SHORTEST_RUN_SECONDS <= end - now < SHORTEST_WOKEN_RUN_SECONDS:
        return None
    wanted = min(max(sandbox.run_seconds or 0, SHORTEST_WOKEN_RUN_SECONDS), MAX_LIFETIME_SECONDS)
    return max(math.floor(_within_limit(sandbox, policy, math.ceil(now + wanted)) - now), 0) or None


def unpause_patch(sandbox: CachedSandbox, pause_at: float | None, now: float) -> Json:
    """Puts back the times that it had before a pause that has failed.

    If the pause has used up the last of its lifetime, it gets that again, so that its owner can still act.
    """
    end, began = _run_end(sandbox), sandbox.paused_at or now
    if end is not None and sandbox.shutdown_at is not None:
        left = min(end - began, SHORTEST_RUN_SECONDS)
        end = max(end, min(math.floor(now + left), sandbox.shutdown_at))
    times = {"pause_at": pause_at, "shutdown_at": end, "run_ends_at": None, "kept_until": None}
    return _changes(sandbox, now, times | {"pause_asked": False})


def retention_patch(sandbox: CachedSandbox, policy: OwnerPolicy, now: float) -> Json:
    """Moves the expiry that follows from its retention, which may make it sooner."""
    if sandbox.paused:
        unpaused = replace(sandbox, shutdown_at=_run_end(sandbox))
        until = retained_until(unpaused, policy, sandbox.paused_at or now)
        return _changes(sandbox, now, _kept(until, unpaused.shutdown_at))
    if sandbox.run_seconds is not None and sandbox.pause_at is not None:
        return _changes(sandbox, now, _pausing_at(sandbox, policy, sandbox.pause_at))
    return {}


def needs_follow_up(sandbox: CachedSandbox) -> bool:
    """Whether the pod keeper or kubectl has paused or resumed it, which leaves its times as they were."""
    if sandbox.deleting or sandbox.phase in FINAL_PHASES:
        return False
    if sandbox.paused:  # Before that phase, the pod keeper may yet refuse.
        return sandbox.awaits_retention and (sandbox.phase == "Paused" or sandbox.active_pause is not None)
    return sandbox.kept_until is not None


def follow_up_patch(sandbox: CachedSandbox, policy: OwnerPolicy, now: float) -> Json:
    if sandbox.paused:
        return pause_patch(sandbox, policy, now)
    wanted = _next_run(sandbox, policy, None, now, shorten=False)
    return _changes(sandbox, now, wanted | {"pause_at": sandbox.pause_at or wanted["pause_at"]})


def retained_until(sandbox: CachedSandbox, policy: OwnerPolicy, paused_at: float) -> float | None:
    """Never sooner than the end of its lifetime, which one that pauses on expiry does not have."""
    asked = re.fullmatch(r"[0-9]{1,7}", sandbox.keep_seconds or "") if sandbox.awaits_retention else None
    seconds = int(asked[0]) if asked else sandbox.retention_seconds or PAUSED_RETENTION_SECONDS
    until = _within_limit(sandbox, policy, paused_at + seconds)
    is_exact = sandbox.run_seconds and sandbox.retention_seconds and sandbox.shutdown_at and not asked
    return until if is_exact else _later(sandbox.shutdown_at, until)


def nothing_to_keep(what: str) -> SandfleetError:
    return SandfleetError(
        Code.DATA_LOSS,
        f"{what} has no volumes, so a pause would lose all of its files; keep files with the agent, give "
        "the pool volumeClaimTemplates, or accept that with acceptDataLoss (--accept-data-loss)",
    )


def _next_run(
    sandbox: CachedSandbox, policy: OwnerPolicy, end: float | None, now: float, *, shorten: bool
) -> _Fields:
    run_seconds, not_kept = sandbox.run_seconds, {"run_ends_at": None, "kept_until": None}
    if run_seconds is not None:
        if sandbox.paused or sandbox.pause_at is None:
            return not_kept | _pausing_at(sandbox, policy, end or math.ceil(now + run_seconds))
        return not_kept | _pausing_at(sandbox, policy, max(sandbox.pause_at, end or 0))
    shutdown_at, was_paused = _run_end(sandbox), sandbox.paused or sandbox.kept_until is not None
    if end is not None:
        shutdown_at = end if shorten and was_paused else _later(shutdown_at, end)
    elif was_paused and shutdown_at is not None and shutdown_at < now + SHORTEST_RUN_SECONDS:
        shutdown_at = max(shutdown_at, _within_limit(sandbox, policy, now + DEFAULT_LIFETIME_SECONDS))
    return not_kept | {"pause_at": None, "shutdown_at": shutdown_at}


def _pausing_at(sandbox: CachedSandbox, policy: OwnerPolicy, pause_at: float) -> _Fields:
    return {"pause_at": pause_at, "shutdown_at": retained_until(sandbox, policy, pause_at)}


def _kept(until: float | None, run_ends_at: float | None) -> _Fields:
    return {"shutdown_at": until, "kept_until": until, "run_ends_at": run_ends_at}


def _run_end(sandbox: CachedSandbox) -> float | None:
    """A shutdownTime that somebody has set during the pause stands."""
    is_as_we_left_it = sandbox.run_ends_at is not None and sandbox.kept_until == sandbox.shutdown_at
    return sandbox.run_ends_at if is_as_we_left_it else sandbox.shutdown_at


def _later(shutdown_at: float | None, end: float) -> float | None:
    """No shutdownTime is later than any."""
    return None if shutdown_at is None else max(shutdown_at, end)


def _within_limit(sandbox: CachedSandbox, policy: OwnerPolicy, end: float) -> float:
    limit = policy.max_lifetime_seconds or math.inf
    return math.floor(min(end, (sandbox.claimed_at or sandbox.created_at) + limit))


def _permitted_end(sandbox: CachedSandbox, policy: OwnerPolicy, seconds: float, now: float) -> float:
    if (limit := policy.max_lifetime_seconds) is not None:
        left = (sandbox.claimed_at or sandbox.created_at) + limit - now
        if seconds > left:
            raise SandfleetError(
                Code.FORBIDDEN,
                f"{sandbox.owner} may keep a sandbox for {limit} s from its claim, "
                f"which leaves {max(math.floor(left), 0)} s",
            )
    return math.ceil(now + seconds)


def _changes(sandbox: CachedSandbox, now: float, wanted: _Fields) -> Json:
    changed = {
        name: value if value is None or isinstance(value, bool | str) else format_time(value)
        for name, value in wanted.items()
        if getattr(sandbox, name) != value
    }
    spec = {field: changed[name] for name, field in _SPEC_FIELDS.items() if name in changed}
    annotations = {key: changed[name] for name, key in _ANNOTATIONS.items() if name in changed}
    if spec.keys() - {"paused"}:
        annotations[names.TIMED_AT_ANNOTATION] = format_precise_time(now)
    return ({"spec": spec} if spec else {}) | (
        {"metadata": {"annotations": annotations}} if annotations else {}
    )
