"""The writes that fall back on a sandbox's saved state, or go without it. Each records the loss. Pure."""

from sandfleet.kube import Json
from sandfleet.messages.replies import Lost, PauseMode
from sandfleet.resources.sandboxes.pauses import LossNote, Pause, PauseStep, SavedState, annotating
from sandfleet.resources.sandboxes.sandbox import Sandbox

RESTARTED = "restarted"


def without_memory(pause: Pause, reason: str, now: float) -> Json:
    """For a frozen sandbox whose files are saved, and whose processes are gone."""
    loss = LossNote(what=Lost.MEMORY, reason=reason, at=now)
    return annotating(pause.annotation(mode=PauseMode.FILES, step=PauseStep.KEPT), loss.annotation())


def rolled_back(sandbox: Sandbox, pause_id: str, reason: str, now: float) -> Json | None:
    """Pauses one that has lost its files, if an earlier pause saved any that fit its images."""
    if sandbox.saved is None or sandbox.saved.images != sandbox.images:
        return None
    pause = Pause(id=pause_id, mode=PauseMode.FILES, step=PauseStep.KEPT, at=now, pod_uid=sandbox.pod_uid)
    loss = LossNote(what=Lost.CHANGES, reason=reason, at=now)
    return annotating(pause.annotation(), loss.annotation()) | {"spec": {"paused": True, "pauseTime": None}}


def without_saved_files(pause: Pause, now: float) -> Json:
    """For a resume that has accepted the loss of files that cannot be restored."""
    loss = LossNote(what=Lost.FILES, reason="not_restored", at=now)
    return annotating(pause.annotation(mode=PauseMode.VOLUMES), loss.annotation(), {SavedState.key: None})
