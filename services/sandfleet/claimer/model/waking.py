"""Whether a request at a gateway may resume a sandbox, and the write that does."""

from sandfleet.claimer.model.lifetime_patches import woken_run_seconds
from sandfleet.claimer.model.pause_requests import resume_request_patch
from sandfleet.claimer.model.policy import OwnerPolicy
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.kube import Json
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.internal import WakeNeed
from sandfleet.messages.replies import PauseMode
from sandfleet.messages.requests import ResumeRequest
from sandfleet.resources.sandboxes.pauses import PauseStep
from sandfleet.resources.sandboxes.sandbox import PAUSED


def wake_patch(sandbox: CachedSandbox, policy: OwnerPolicy, need: WakeNeed, now: float) -> Json:
    """Empty if it needs no resume, or is not to have one yet."""
    if not sandbox.paused or has_failed(sandbox, need):
        return {}
    if not sandbox.auto_resume:
        raise SandfleetError(Code.WRONG_STATE, f"sandbox {sandbox.id} has no autoResume")
    if sandbox.awaits_restore and sandbox.loss:  # Nobody would be told.
        raise SandfleetError(
            Code.DATA_LOSS,
            f"it has lost its {sandbox.loss.what} ({sandbox.loss.reason}), "
            "which a request cannot accept: resume it yourself",
        )
    if why_wait(sandbox, need):
        return {}
    request = ResumeRequest(sandbox=sandbox.id, lifetime_seconds=woken_run_seconds(sandbox, policy, now))
    return resume_request_patch(sandbox, policy, request, now)


def has_failed(sandbox: CachedSandbox, need: WakeNeed) -> bool:
    return need.has_begun and sandbox.paused and sandbox.resume_failure is not None


def why_wait(sandbox: CachedSandbox, need: WakeNeed) -> str | None:
    """For a paused one. A pause for which a caller may wait is finished first, and any other called off."""
    if need.token_generation != sandbox.token_generation:
        return "its tokens are being replaced"
    pause = sandbox.active_pause
    if pause is None and sandbox.saves_on_pause:
        return None
    if pause and pause.step is PauseStep.SAVING:
        would_lose_a_request = need.is_sent and (pause.mode is not PauseMode.MEMORY or sandbox.has_criu)
        return "its files are still being saved" if pause.is_requested and not would_lose_a_request else None
    is_complete = (pause and not pause.frees_pod) or (sandbox.phase, sandbox.reason) == ("Paused", PAUSED)
    return None if is_complete else "its Pod has not stopped yet"
