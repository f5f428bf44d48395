"""What a pause needs next, and the writes that take it from its beginning to the end of its resume."""

from enum import Enum, auto

from sandfleet.claimer.model import lifetime_patches
from sandfleet.claimer.model.policy import OwnerPolicy
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.model.snapshot import CachedSnapshot, exact_image
from sandfleet.kube import Json
from sandfleet.kube.resource import FINAL_PHASES
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.replies import PauseMode
from sandfleet.resources import conditions, names
from sandfleet.resources.sandboxes.checkpoint import digest_of
from sandfleet.resources.sandboxes.pauses import (
    LossNote,
    Pause,
    PauseStep,
    SavedState,
    annotating,
    back_to_paused,
)
from sandfleet.resources.sandboxes.recovery import RESTARTED, rolled_back, without_memory, without_saved_files
from sandfleet.resources.sandboxes.sandbox import NOT_RESTORED, ON_PAUSE, ON_RESUME, RESTORING, STATE_LOST


class Work(Enum):
    BEGIN = auto()
    SAVE = auto()
    END = auto()
    THAW = auto()
    RESTORE = auto()


def next_work(sandbox: CachedSandbox) -> Work | None:
    if not sandbox.handed_out or sandbox.deleting or sandbox.phase in FINAL_PHASES:
        return None
    pause = sandbox.active_pause
    if sandbox.paused:
        if pause is None:
            return Work.BEGIN if sandbox.saves_on_pause else None
        return Work.SAVE if pause.step is PauseStep.SAVING else None
    if pause is None:
        return Work.THAW if sandbox.pause else None
    if not pause.frees_pod:
        return Work.END
    is_new_pod = sandbox.reason == RESTORING and sandbox.pod_uid != pause.pod_uid
    return Work.RESTORE if sandbox.awaits_restore and is_new_pod else None


def begin_patch(
    sandbox: CachedSandbox, policy: OwnerPolicy, pause_id: str, now: float, *, idle_seconds: int = 0
) -> Json:
    """For a pause that the pod keeper, kubectl or the idle timer has asked for."""
    times = lifetime_patches.pause_patch(sandbox, policy, now)
    return merged(
        times, new_pause_patch(sandbox, sandbox.pause_mode, pause_id, now, idle_seconds=idle_seconds)
    )


def saved_patch(sandbox: CachedSandbox, snapshot: CachedSnapshot, now: float) -> Json:
    """The earlier saved state is let go in the same write that names the new one."""
    assert sandbox.pause
    saved = SavedState(
        name=snapshot.key.name,
        uid=snapshot.uid,
        at=max(now, sandbox.pause.at),
        images=sandbox.images,
        digest=digest_of(snapshot.image_id),
        exact_image=exact_image(snapshot),
    )
    kept = sandbox.pause.annotation(
        step=PauseStep.KEPT,
        problem=None,
        failed_at=None,
        idle_seconds=0,
        is_dumped=snapshot.has_processes,
        why_not_dumped=snapshot.why_no_processes,
    )
    return annotating(kept, saved.annotation(), {LossNote.key: None})


def failed_save_patch(sandbox: CachedSandbox, error: SandfleetError, now: float) -> Json:
    pause = sandbox.pause
    assert pause
    if pause.is_requested:
        return undo_patch(sandbox, error, now)
    return annotating(pause.annotation(failures=pause.failures + 1, failed_at=now, problem=_brief(error)))


def undo_patch(sandbox: CachedSandbox, error: SandfleetError, now: float) -> Json:
    """Calls the pause off, and notes why for its caller."""
    pause = sandbox.pause
    assert pause
    why = annotating({names.PAUSE_FAILED_ANNOTATION: f"{pause.id}: {_brief(error)}"})
    return merged(call_off_patch(sandbox, now), why)


def call_off_patch(sandbox: CachedSandbox, now: float) -> Json:
    """Gives the pause up, so that the sandbox runs on with the times that it had."""
    assert sandbox.pause
    return merged(lifetime_patches.unpause_patch(sandbox, sandbox.pause.was_due_at, now), end_patch(sandbox))


def cannot_save_patch(sandbox: CachedSandbox, why: str, now: float) -> Json:
    """For an agent that has no snapshots. Its pause keeps volumes, unless it was to keep more."""
    pause = sandbox.pause
    assert pause
    if pause.is_mode_chosen:
        return undo_patch(sandbox, SandfleetError(Code.INVALID, f"mode: {why}"), now)
    if sandbox.has_volumes or sandbox.accepts_loss_on == ON_PAUSE:
        return lowering_patch(pause, PauseMode.VOLUMES)
    refusal = lifetime_patches.nothing_to_keep(f"{why}. It")
    return undo_patch(sandbox, refusal, now)


def restarted_patch(sandbox: CachedSandbox, pause_id: str, now: float) -> Json:
    """For one whose container has restarted while it was frozen."""
    pause = sandbox.pause
    assert pause
    if sandbox.saved and sandbox.saved.name == pause.checkpoint_name:
        return without_memory(pause, RESTARTED, now)
    if pause.step is PauseStep.THAWING:
        return finished_patch(sandbox)
    if patch := rolled_back(sandbox, pause_id, RESTARTED, now):
        return patch
    if pause.is_requested:
        return undo_patch(sandbox, SandfleetError(Code.DATA_LOSS, "its container restarted meanwhile"), now)
    return new_pause_patch(sandbox, pause.mode, pause_id, now)


def failed_thaw_patch(sandbox: CachedSandbox, why: str) -> Json:
    """For one that is sure to be frozen still."""
    pause = sandbox.pause
    assert pause
    is_saved = sandbox.saved is not None and sandbox.saved.name == pause.checkpoint_name
    frozen = pause.annotation(step=PauseStep.KEPT if is_saved else PauseStep.SAVING, is_requested=False)
    message = f"it was not thawed: {why}; to start afresh from its files, resume with dropMemory"
    return merged(back_to_paused(NOT_RESTORED, message), annotating(frozen))


def failed_restore_patch(sandbox: CachedSandbox, error: SandfleetError, now: float) -> Json:
    """Either way its Pod is replaced, since that may hold a part of the files."""
    pause = sandbox.pause
    assert pause
    spoilt = pause.model_copy(update={"pod_uid": sandbox.pod_uid})
    if sandbox.accepts_loss_on == ON_RESUME:
        if pause.restores_processes:  # The files alone may still be restored.
            return without_memory(spoilt, "not_restored", now)
        return without_saved_files(spoilt, now)
    reason = STATE_LOST if error.code in (Code.DATA_LOSS, Code.NOT_FOUND) else NOT_RESTORED
    why = (
        f"its saved files were not restored: {error.message}; to go without them, resume with acceptDataLoss"
    )
    if pause.restores_processes and reason == NOT_RESTORED:
        why = f"{error.message}; to go on with its files alone, resume with dropMemory"
    return merged(back_to_paused(reason, why), annotating(spoilt.annotation()))


def restored_dump_patch(sandbox: CachedSandbox, has_processes: bool) -> Json:
    """Restored processes are still frozen. This write ends the pause before they run, as in their old Pod."""
    pause = sandbox.pause
    assert pause
    if has_processes != pause.restores_processes:  # Its memory was dropped meanwhile, so this Pod must go.
        return annotating(pause.annotation(pod_uid=sandbox.pod_uid))
    if not has_processes:
        return finished_patch(sandbox)
    here = {"pod_uid": sandbox.pod_uid, "restarts": sandbox.restarts}
    return annotating(pause.annotation(step=PauseStep.THAWING, **here))


def end_patch(sandbox: CachedSandbox) -> Json:
    """From here on its processes may run, so its saved state is no longer current."""
    assert sandbox.pause
    return annotating(sandbox.pause.annotation(step=PauseStep.THAWING))


def finished_patch(_: CachedSandbox) -> Json:
    return annotating({Pause.key: None})


def new_pause_patch(
    sandbox: CachedSandbox,
    mode: PauseMode,
    pause_id: str,
    now: float,
    *,
    is_requested: bool = False,
    is_chosen: bool = False,
    idle_seconds: int = 0,
) -> Json:
    # A resume that is not over has yet to find out whether the container is still the same.
    unthawed = sandbox.pause if sandbox.pause and sandbox.pause.step is PauseStep.THAWING else None
    pause = Pause(
        id=pause_id,
        mode=mode,
        step=PauseStep.SAVING,
        at=now,
        pod_uid=sandbox.pod_uid,
        restarts=(unthawed or sandbox).restarts,
        is_mode_chosen=is_chosen or sandbox.asked_mode is not None,
        # One that was due anyway must not be called off by a caller's bad luck.
        is_requested=is_requested and not sandbox.paused,
        idle_seconds=idle_seconds,
        was_due_at=sandbox.pause_at,
    )
    kept = _only_volumes(pause) if mode is PauseMode.VOLUMES else pause.annotation()
    return annotating(kept, {names.PAUSE_FAILED_ANNOTATION: None})


def lowering_patch(pause: Pause, mode: PauseMode) -> Json:
    """A save that has failed is tried again at once, and an idle pause no longer depends on idleness."""
    if mode is pause.mode and pause.failed_at is None and not pause.idle_seconds:
        return {}
    is_volumes = mode is PauseMode.VOLUMES
    return annotating(
        _only_volumes(pause) if is_volumes else pause.annotation(mode=mode, failed_at=None, idle_seconds=0)
    )


def _only_volumes(pause: Pause) -> dict[str, str | None]:
    kept = pause.annotation(mode=PauseMode.VOLUMES, step=PauseStep.KEPT, problem=None, failed_at=None)
    return kept | {SavedState.key: None, LossNote.key: None}


def _brief(error: SandfleetError) -> str:
    return str(error)[: conditions.MAX_MESSAGE_CHARS]


def merged(*patches: Json) -> Json:
    spec = {name: value for patch in patches for name, value in patch.get("spec", {}).items()}
    notes = [patch["metadata"]["annotations"] for patch in patches if "metadata" in patch]
    return ({"spec": spec} if spec else {}) | (annotating(*notes) if notes else {})
