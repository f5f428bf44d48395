"""The write for a request to pause, resume or retain a sandbox, or its refusal."""

from dataclasses import replace

from sandfleet.claimer.model import lifetime_patches
from sandfleet.claimer.model.pause import Work, end_patch, lowering_patch, merged, new_pause_patch, next_work
from sandfleet.claimer.model.policy import OwnerPolicy
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.kube import Json
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.replies import PauseMode
from sandfleet.messages.requests import PauseRequest, ResumeRequest
from sandfleet.resources import names
from sandfleet.resources.sandboxes.pauses import (
    PauseStep,
    annotating,
    keeps_more,
    why_not_kept,
)
from sandfleet.resources.sandboxes.sandbox import ON_PAUSE


def pause_request_patch(
    sandbox: CachedSandbox, policy: OwnerPolicy, request: PauseRequest, pause_id: str, now: float
) -> Json:
    asked, pause = request.mode and PauseMode(request.mode), sandbox.active_pause
    is_scheduled = request.after_seconds is not None and not sandbox.paused
    is_new = is_scheduled or (pause is None and sandbox.has_run)
    most = sandbox.pause_mode if is_new else pause.mode if pause else PauseMode.VOLUMES
    mode = asked or most
    if why := why_not_kept(mode, sandbox.can_keep):
        raise SandfleetError(Code.INVALID, f"mode: sandbox {sandbox.id} {why}")
    if not is_new and keeps_more(mode, most):
        message = f"the pause of sandbox {sandbox.id} has kept only its {most}; resume it first"
        raise SandfleetError(Code.WRONG_STATE, message)
    drops_files = mode is PauseMode.VOLUMES and (is_new or most is not PauseMode.VOLUMES)
    is_accepted = request.accept_data_loss or (sandbox.run_seconds and sandbox.accepts_loss_on == ON_PAUSE)
    if drops_files and not (sandbox.has_volumes or is_accepted):
        raise lifetime_patches.nothing_to_keep(f"sandbox {sandbox.id}")
    times = lifetime_patches.pause_patch(
        sandbox,
        policy,
        now,
        after_seconds=request.after_seconds,
        keep_seconds=request.keep_seconds,
        mode=request.mode,
        accept_loss=request.accept_data_loss,
    )
    if is_scheduled:
        return times
    if pause:
        return merged(times, lowering_patch(pause, mode))
    if not is_new or sandbox.can_keep is PauseMode.VOLUMES:  # The pod keeper needs no help with these.
        return times
    return merged(
        times, new_pause_patch(sandbox, mode, pause_id, now, is_requested=True, is_chosen=bool(asked))
    )


def resume_request_patch(
    sandbox: CachedSandbox, policy: OwnerPolicy, request: ResumeRequest, now: float
) -> Json:
    pause = sandbox.active_pause
    if sandbox.would_roll_back and not request.roll_back:
        raise SandfleetError(Code.DATA_LOSS, f"sandbox {sandbox.id} stays paused: {sandbox.explanation}")
    times = lifetime_patches.resume_patch(
        sandbox,
        policy,
        request.lifetime_seconds,
        now,
        shorten=request.shorten,
        accept_loss=request.accept_data_loss,
    )
    if request.drop_memory and next_work(sandbox) in (Work.BEGIN, Work.SAVE):
        message = f"dropMemory: the files of sandbox {sandbox.id} are not saved yet"
        raise SandfleetError(Code.WRONG_STATE, message, retryable=True)
    if pause and request.drop_memory and pause.mode is PauseMode.MEMORY and pause.step is PauseStep.KEPT:
        return merged(times, lowering_patch(pause, PauseMode.FILES))
    return merged(times, end_patch(sandbox) if pause and not pause.frees_pod else {})


def retain_patch(sandbox: CachedSandbox, policy: OwnerPolicy, seconds: int, now: float) -> Json:
    noted = {} if seconds == sandbox.retention_seconds else {names.RETENTION_ANNOTATION: str(seconds)}
    times = lifetime_patches.retention_patch(replace(sandbox, retention_seconds=seconds), policy, now)
    return merged(times, annotating(noted) if noted else {})
