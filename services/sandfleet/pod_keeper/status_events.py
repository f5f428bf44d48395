"""Which changes of a Sandbox's status deserve an event. Pure."""

from typing import NamedTuple

from sandfleet.kube.resource import FINAL_PHASES
from sandfleet.pod_keeper.status import AT_REST, UPDATING, KeptSandbox, Observation, refusal_reason
from sandfleet.resources.sandboxes.sandbox import PAUSED, RESTORING, end_reason_for


class StatusEvent(NamedTuple):
    kind: str
    what: str
    reason: str | None


def event_for(before: KeptSandbox, seen: Observation) -> StatusEvent | None:
    if seen.phase in FINAL_PHASES:
        return StatusEvent("sandbox_ended", f"ended: {seen.message}", end_reason_for(seen.reason))
    if seen.pause_refused and before.message != seen.pause_refused:
        return StatusEvent("pause_refused", f"runs on: {seen.pause_refused}", refusal_reason(seen))
    if seen.phase == "Paused" and seen.pod:
        return None if before.is_frozen else StatusEvent("sandbox_paused", "is frozen", None)
    if seen.phase == "Paused":
        return (
            StatusEvent("sandbox_paused", "is paused", None)
            if seen == AT_REST and before.reason != PAUSED
            else None
        )
    if seen.reason == RESTORING:
        return None
    if seen.ready and (before.phase == "Resuming" or before.is_frozen):
        return StatusEvent("sandbox_resumed", "is ready again", None)
    if seen.ready:
        return None if before.ready else StatusEvent("sandbox_ready", "is ready", seen.reason)
    if seen.reason != UPDATING and (before.ready or (seen.message and seen.reason != before.reason)):
        return StatusEvent("sandbox_not_ready", f"is not ready: {seen.message or seen.reason}", seen.reason)
    return None
