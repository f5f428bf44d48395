"""When a Checkpoint is deleted. Pure."""

import math

from sandfleet.kube import Json
from sandfleet.kube.clock import PRECISION_SECONDS
from sandfleet.messages.base import format_time
from sandfleet.messages.durations import parse_duration
from sandfleet.resources.sandboxes.checkpoint import Checkpoint, Phase
from sandfleet.resources.schemas.checkpoint_models import NEVER

FAILED_SECONDS = 3600
LONGEST_SECONDS = 100 * 365 * 86400


def expiry_status(checkpoint: Checkpoint, phase: Phase, completed_at: float, default_ttl: str) -> Json:
    """It is written down once, so that a new default shortens no snapshot's life."""
    ttl = checkpoint.ttl or default_ttl
    if phase is Phase.FAILED:
        seconds: float | None = FAILED_SECONDS
    else:
        seconds = None if ttl == NEVER else min(parse_duration(ttl), LONGEST_SECONDS)
    expires_at = None if seconds is None else format_time(math.ceil(completed_at + seconds))
    return {"expiresAt": expires_at, "observedGeneration": checkpoint.generation}


def removal_time(checkpoint: Checkpoint) -> float:
    """From when it may go, by the hub's clock, unless it is being restored. Infinite if nothing ends it."""
    if checkpoint.phase is Phase.TERMINATING:
        return 0
    if checkpoint.deleting or checkpoint.private:
        return checkpoint.held_until
    # An expiry that is older than the spec may be one that its owner has just put off.
    is_current = checkpoint.is_finished and checkpoint.observed_generation == checkpoint.generation
    if not is_current or checkpoint.expires_at is None:
        return math.inf
    return max(checkpoint.expires_at + PRECISION_SECONDS, checkpoint.held_until)
