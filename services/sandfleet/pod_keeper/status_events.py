"""Which changes of a Sandbox's status deserve an event. Pure."""

from typing import NamedTuple

from sandfleet.kube.resource import FINAL_PHASES
from sandfleet.pod_keeper.status import AT_REST, PAUSE_REFUSED, UPDATING, Observation
from sandfleet.resources.sandboxes.sandbox import NOTHING_TO_KEEP, PAUSED, Sandbox, end_reason_for


class StatusEvent(NamedTuple):
    kind: str
    what: str
    reason: str | None


def event_for(before: Sandbox, seen: Observation) -> StatusEvent | None:
    if seen.phase in FINAL_PHASES:
        return StatusEvent("sandbox_ended", f"ended: {seen.message}", end_reason_for(seen.reason))
    if seen.pause_refused and before.paused:
        return StatusEvent("pause_refused", f"runs on: {PAUSE_REFUSED}", NOTHING_TO_KEEP)
    if seen.phase == "Paused":
        return (
            StatusEvent("sandbox_paused", "is paused", None)
            if seen == AT_REST and before.reason != PAUSED
            else None
        )
    if seen.ready and before.phase == "Resuming":
        return StatusEvent("sandbox_resumed", "is ready again", None)
    if seen.ready:
        return None if before.ready else StatusEvent("sandbox_ready", "is ready", seen.reason)
    if seen.reason != UPDATING and (before.ready or (seen.message and seen.reason != before.reason)):
        return StatusEvent("sandbox_not_ready", f"is not ready: {seen.message or seen.reason}", seen.reason)
    return None
