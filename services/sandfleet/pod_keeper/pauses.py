"""Keeps a pause or a resume from losing data that nobody agreed to lose."""

import re

from sandfleet.kube import Json, Kube, KubeError, clock
from sandfleet.kube.resource import FINAL_PHASES
from sandfleet.pod_keeper.pods import Pod
from sandfleet.pod_keeper.status import KeptSandbox, Observation
from sandfleet.resources import names
from sandfleet.resources.sandboxes.pauses import (
    Pause,
    PauseStep,
    SavedState,
    annotating,
    back_to_paused,
    new_pause_id,
)
from sandfleet.resources.sandboxes.recovery import RESTARTED, rolled_back, without_memory, without_saved_files
from sandfleet.resources.sandboxes.sandbox import (
    NOT_RESTORED,
    ON_PAUSE,
    ON_RESUME,
    START_FAILED,
    end_reason_for,
)
from sandfleet.resources.sandboxes.templates import InvalidSpec, fetch_template

_QUOTA = re.compile(r"(exceeded|failed|insufficient|unknown for) quota")
_TAKEN_AWAY = ("pod_lost", "evicted", "node_lost", "out_of_memory")


async def would_lose_everything(kube: Kube, sandbox: KeptSandbox) -> bool:
    """Whether to refuse the pause that its spec asks for. Stock, and what has not run, hold nothing."""
    if (
        sandbox.has_volumes
        or sandbox.accepts_loss_on == ON_PAUSE
        or sandbox.warm_pool_id
        or not sandbox.pod_uid
    ):
        return False
    if sandbox.phase == "Resuming" and sandbox.resume_failure:  # It only goes back to the pause that it left.
        return False
    # The cache holds no template, and its volumes may be in one that it refers to.
    whole = await kube.get(names.SANDBOXES, *sandbox.key[1:])
    try:
        return whole is None or not (await fetch_template(kube, sandbox.key.namespace, whole["spec"])).volumes
    except InvalidSpec:
        return True


def is_out_of_quota(error: KubeError) -> bool:
    """That passes by itself, so it is worth a wait."""
    return _QUOTA.search(str(error)) is not None


def after_resume(sandbox: KeptSandbox) -> Json | None:
    """Removes what held for one resume alone, so that accepting one loss does not accept the next."""
    if sandbox.pause_asked:
        return None
    if sandbox.phase == "Resuming" and sandbox.pod_uid is None:
        return _before_new_pod(sandbox)
    if sandbox.phase != "Running" or sandbox.active_pause:
        return None
    spent = [names.RESUME_FAILED_ANNOTATION] if sandbox.resume_failure else []
    spent += [names.ACCEPT_LOSS_ANNOTATION] if sandbox.accepts_loss_on == ON_RESUME else []
    return {"metadata": {"annotations": dict.fromkeys(spent)}} if spent else None


def must_free_pod(sandbox: KeptSandbox) -> bool:
    """Once all is kept, a pause is completed even if it has been called off since."""
    pause = sandbox.pause
    if pause is None or not pause.frees_pod:
        return False
    return sandbox.pause_asked or (sandbox.pod_uid is not None and sandbox.pod_uid == pause.pod_uid)


def after_loss(sandbox: KeptSandbox, seen: Observation, now: float) -> Json | None:
    """The write that keeps a sandbox whose Pod or container is gone, if it has a saved state."""
    pause, is_gone = sandbox.active_pause, seen.phase in FINAL_PHASES
    reason = end_reason_for(seen.reason) if is_gone else RESTARTED
    if sandbox.saved is None or not sandbox.handed_out:
        return None
    if sandbox.awaits_restore:
        return back_to_paused(NOT_RESTORED, f"its new Pod ended: {seen.message}") if is_gone else None
    if pause and pause.step is PauseStep.KEPT:
        has_restarted = seen.pod is not None and sandbox.restarts_in(seen.pod).times > pause.restarts
        return without_memory(pause, reason, now) if is_gone or has_restarted else None
    if is_gone and (pause or reason in _TAKEN_AWAY):
        return rolled_back(sandbox, new_pause_id(), reason, now)
    return None


def pin_patch(sandbox: KeptSandbox, pod: Pod) -> Json | None:
    """Has a new Pod replaced if its image's tag has moved or gone.

    The tag is tried first, since an image that was loaded onto its node cannot be pulled by its digest.
    """
    pause, saved = sandbox.pause, sandbox.saved
    if not (pause and saved and saved.exact_image and sandbox.awaits_restore) or pause.needs_exact_image:
        return None
    has_other_image = bool(pod.digests) and all(pod.digests) and saved.digest not in pod.digests
    if has_other_image or (pod.reason == START_FAILED and saved.digest not in pod.digests):
        return annotating(pause.annotation(needs_exact_image=True, pod_uid=pod.uid))
    return None


def _before_new_pod(sandbox: KeptSandbox) -> Json | None:
    pause, saved = sandbox.pause, sandbox.saved
    if not (pause and saved and sandbox.awaits_restore):  # Nothing of its pause is left to do.
        return annotating({Pause.key: None, SavedState.key: None}) if pause or saved else None
    if saved.images == sandbox.images:
        return None
    if sandbox.accepts_loss_on == ON_RESUME:
        return without_saved_files(pause, clock.now())
    why = f"its files were saved on {', '.join(saved.images)}; go back to that, or resume with acceptDataLoss"
    return back_to_paused(NOT_RESTORED, why)
