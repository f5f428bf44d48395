"""Keeps a pause or a resume from losing data that nobody agreed to lose."""

import re

from sandfleet.kube import Json, Kube, KubeError
from sandfleet.pod_keeper.status import KeptSandbox
from sandfleet.resources import conditions, names
from sandfleet.resources.sandboxes.sandbox import ON_PAUSE, ON_RESUME
from sandfleet.resources.sandboxes.templates import InvalidSpec, fetch_template

_QUOTA = re.compile(r"(exceeded|failed|insufficient|unknown for) quota")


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


def back_to_paused(reason: str, message: str) -> Json:
    """One write, so that whoever sees it paused again also sees why."""
    why = f"{reason}: {message}"[: conditions.MAX_MESSAGE_CHARS]
    annotations = {names.RESUME_FAILED_ANNOTATION: why, names.ACCEPT_LOSS_ANNOTATION: None}
    return {"metadata": {"annotations": annotations}, "spec": {"paused": True, "pauseTime": None}}


def after_resume(sandbox: KeptSandbox) -> Json | None:
    """Removes what held for one resume alone, so that accepting one loss does not accept the next."""
    if sandbox.phase != "Running" or sandbox.pause_asked:
        return None
    spent = [names.RESUME_FAILED_ANNOTATION] if sandbox.resume_failure else []
    spent += [names.ACCEPT_LOSS_ANNOTATION] if sandbox.accepts_loss_on == ON_RESUME else []
    return {"metadata": {"annotations": dict.fromkeys(spent)}} if spent else None
