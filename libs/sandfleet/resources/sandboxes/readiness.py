"""Why a sandbox is not ready, in words."""

from sandfleet.resources.sandboxes.network_holds import NETWORK_CHECK_PENDING
from sandfleet.resources.sandboxes.preparation import PREPARING
from sandfleet.resources.sandboxes.sandbox import Sandbox

_ROUTINE = {
    "Pending": "its Pod has not started yet",
    "Resuming": "its new Pod is not ready yet",
    "Paused": "its old Pod has not stopped yet",
}


def why_not_ready(sandbox: Sandbox) -> str:
    if sandbox.deleting:
        return "it was deleted"
    if sandbox.message:
        return f"{sandbox.reason}: {sandbox.message}" if sandbox.reason else sandbox.message
    if sandbox.explanation:
        return sandbox.explanation
    if sandbox.paused:
        return "it is paused"
    if sandbox.reason == NETWORK_CHECK_PENDING:
        return "the canary is testing its namespace's NetworkPolicy"
    if sandbox.reason == PREPARING:
        return "it is being prepared: its files have yet to be restored, or its ready command to pass"
    if sandbox.phase == "Running" and (sandbox.outdated or sandbox.reason == "InplaceUpdating"):
        return "its container has yet to restart with the new image"
    if sandbox.is_frozen or sandbox.pause:
        return _ROUTINE[sandbox.phase] if sandbox.is_resuming else "its processes have yet to be thawed"
    if sandbox.ready and sandbox.runs_agent:
        return "its agent has yet to take its init or its volumes"
    return _ROUTINE.get(sandbox.phase, "its Pod runs, but does not report Ready")
