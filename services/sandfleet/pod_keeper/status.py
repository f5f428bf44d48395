"""A Sandbox's status, from its Pod. Pure."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from sandfleet.kube import Json
from sandfleet.kube.resource import FINAL_PHASES
from sandfleet.messages.base import format_time
from sandfleet.messages.replies import PauseMode
from sandfleet.pod_keeper.firewall.refusals import NO_SIDECAR
from sandfleet.pod_keeper.pods import Pod, Restarts
from sandfleet.pod_keeper.specs import summary_of
from sandfleet.resources import conditions, names
from sandfleet.resources.sandboxes.firewall import FIREWALL_UNAVAILABLE
from sandfleet.resources.sandboxes.pauses import PauseStep
from sandfleet.resources.sandboxes.preparation import PREPARATION_FAILED, PREPARING
from sandfleet.resources.sandboxes.sandbox import (
    FROZEN,
    FROZEN_NOT_READY,
    NOTHING_TO_KEEP,
    ON_PAUSE,
    PAUSED,
    RESTORING,
    START_FAILED,
    Sandbox,
    end_reason_for,
)
from sandfleet.runtime.caching.cache import PARTIAL

NOT_READY = "PodNotReady"
UPDATING = "InplaceUpdating"
CANNOT_KEEP = "CannotKeep"
NEVER_STARTED = "NeverStarted"
PAUSE_REFUSED = (
    "it is not paused: it has no volumes, so a pause would lose all of its files; "
    f"accept that with the annotation {names.ACCEPT_LOSS_ANNOTATION}={ON_PAUSE}"
)
TEMPLATE_EDITS = "changes to spec.template other than images, until the next resume"


class Recipient(NamedTuple):
    name: str
    uid: str


@dataclass(slots=True, kw_only=True)
class KeptSandbox(Sandbox):
    """A cached Sandbox, with the further fields that the pod keeper reads."""

    status: Json
    ignored: tuple[str, ...]
    finalizers: tuple[str, ...]
    container_names: tuple[str, ...]
    template_digest: str | None
    """Without the images."""
    recipient: Recipient | None = None
    """Set once it has left its pool, to give its Pod to that Sandbox."""
    agent_container: str | None = None
    """Its name, if it is not the first."""
    first_spec: bytes | None = None
    """As JSON, while it is a pool's and nothing has happened to it."""

    @classmethod
    def read(cls, cluster: str, obj: Json) -> Self:
        spec = obj.get("spec", {})
        name, _, uid = (
            obj["metadata"].get("annotations", {}).get(names.RECIPIENT_ANNOTATION, "").partition("/")
        )
        summary = summary_of(spec)
        sandbox = cls(
            **cls.common_fields(cluster, obj),
            status=obj.get("status", {}),
            ignored=summary.ignored,
            finalizers=tuple(obj["metadata"].get("finalizers", ())),
            container_names=summary.container_names,
            template_digest=summary.template_digest,
            recipient=Recipient(name, uid) if name and uid else None,
            agent_container=(spec.get("agent") or {}).get("container"),
        )
        if sandbox.warm_pool_id and not (sandbox.locked or sandbox.reason or PARTIAL in obj):
            sandbox.first_spec = summary.text
        return sandbox

    def restarts_in(self, pod: Pod) -> Restarts:
        """Of the container that holds its files."""
        name = self.agent_container or next(iter(self.container_names or pod.applied.images), "")
        return (pod.restarts or {}).get(name, Restarts())

    @property
    def wanted_images(self) -> dict[str, str]:
        return dict(zip(self.container_names, self.images, strict=True))

    @property
    def may_have_data(self) -> bool:
        """For one without a Pod: whether an earlier one may have written to its volumes."""
        return self.phase == "Resuming" and not conditions.is_true(self.status, NEVER_STARTED)

    @property
    def starting_phase(self) -> str:
        return "Resuming" if self.phase == "Resuming" else "Pending"


@dataclass(frozen=True)
class Observation:
    """The state that a Sandbox's status should show."""

    phase: str
    reason: str
    message: str = ""
    pod: Pod | None = None
    """Set once the Pod has run. From then on the Sandbox is tied to it, and its loss is final."""
    pause_refused: str | None = None
    """Why, in words."""

    @property
    def ready(self) -> bool:
        return self.reason == "PodReady"


PAUSING = Observation("Paused", "Pausing")
AT_REST = Observation("Paused", PAUSED)
RESUMING = Observation("Resuming", NOT_READY)


def lost(pod: Pod | None) -> Observation:
    """`pod` as it was last seen, which may say who took it away."""
    if pod and end_reason_for(pod.reason) in ("evicted", "node_lost", "out_of_memory"):
        return Observation("Failed", pod.reason, pod.message or pod.reason)
    return Observation("Failed", "PodLost", "its Pod was deleted")


def observe(sandbox: KeptSandbox, pod: Pod) -> Observation:
    if sandbox.pod_uid not in (None, pod.uid):
        return lost(None)
    if pod.deleting:
        return lost(pod)
    if pod.phase in FINAL_PHASES:
        return Observation(pod.phase, pod.reason or "Exited", pod.message or "its containers exited")
    if pod.phase == "Pending" and sandbox.pod_uid is None:
        return Observation(sandbox.starting_phase, pod.reason or NOT_READY, pod.message)
    phase = "Resuming" if sandbox.phase == "Resuming" else "Running"
    if sandbox.firewall and not pod.has_firewall:  # No canary has vouched for it either.
        is_replaceable = sandbox.pool and not sandbox.handed_out
        return Observation("Failed" if is_replaceable else phase, FIREWALL_UNAVAILABLE, NO_SIDECAR, pod)
    if pod.applied.is_under_way(pod.container_ids) and pod.reason != START_FAILED:
        return Observation(phase, UPDATING, pod=pod)
    if pod.phase == "Running" and pod.ready and pod.ip and not pod.applied.is_under_way(pod.container_ids):
        return _unprepared(sandbox, pod, phase) or Observation("Running", "PodReady", pod=pod)
    return Observation(phase, pod.reason or NOT_READY, pod.message, pod)


def _unprepared(sandbox: KeptSandbox, pod: Pod, phase: str) -> Observation | None:
    """What keeps a sandbox whose Pod is ready from being so. One that was handed out never ends for that."""
    if sandbox.preparation is None or sandbox.active_pause or sandbox.is_prepared_by_restorer:
        return None
    outcome = sandbox.prepared_in(pod.uid, sandbox.restarts_in(pod).times)
    if outcome is None:
        return Observation(phase, PREPARING, pod=pod)
    if outcome.is_usable:
        return None
    cause = outcome.problem or ""
    return Observation(phase if sandbox.handed_out else "Failed", PREPARATION_FAILED, cause, pod)


def during_pause(sandbox: KeptSandbox, seen: Observation) -> Observation:
    """What a Pod's state means for a sandbox that is frozen in it, or is yet to be restored into it."""
    pause = sandbox.active_pause
    if pause is None or seen.pod is None:
        return seen
    if pause.frees_pod:
        # Restored processes are frozen, and answer no probe until the claimer has ended the restore.
        has_begun = pause.restores_processes and (sandbox.reason, seen.reason) == (RESTORING, NOT_READY)
        return Observation("Resuming", RESTORING, pod=seen.pod) if seen.ready or has_begun else seen
    if pause.step is PauseStep.SAVING and not (pause.failures or sandbox.is_frozen):
        return seen
    return replace(seen, phase="Paused", reason=FROZEN if seen.ready else FROZEN_NOT_READY, message="")


def status_patch(
    sandbox: KeptSandbox, seen: Observation, now: float, firewall: Json | None = None
) -> Json | None:
    """None if the status already says this."""
    old, pod = sandbox.status, seen.pod
    is_routine_start = (seen.phase, seen.reason) == ("Pending", NOT_READY)
    if is_routine_start and not old.get("conditions") and not sandbox.ignored:
        # The CRD's default says Pending already.
        return None if firewall == old.get("firewall") else {"firewall": firewall}
    message = seen.message[: conditions.MAX_MESSAGE_CHARS]
    remark = seen.pause_refused or (
        sandbox.explanation if seen.phase == "Paused" and sandbox.paused else None
    )
    restarts = sandbox.restarts_in(pod) if pod else Restarts()
    digests = {sandbox.template_digest, pod and pod.applied.rest}
    ignored = (*sandbox.ignored, TEMPLATE_EDITS) if len(digests - {None}) > 1 else sandbox.ignored
    patch = {
        "phase": seen.phase,
        "message": message or remark,
        "conditions": [
            # The time of this condition is when it ended, also if it was not ready before.
            conditions.condition(
                {} if seen.phase in FINAL_PHASES else old, "Ready", seen.ready, seen.reason, message, now
            ),
            *_pause_conditions(old, seen, now),
            *_never_started_conditions(sandbox, seen, now),
            *conditions.ignored_fields_conditions(old, ignored, now),
        ],
        "nodeName": pod and pod.node,
        "sandboxIp": pod and pod.ip,
        "podInfo": pod
        and {
            "podIP": pod.ip,
            "podUID": pod.uid,
            "nodeName": pod.node,
            "images": pod.applied.in_place_of(sandbox.wanted_images or pod.applied.images),
            "restarts": restarts.times or None,
            "restartedAt": _restarted_at(sandbox, restarts),
        },
        **_pause_fields(sandbox, seen, now),
    }
    if firewall or "firewall" in old:
        patch["firewall"] = firewall
    if seen == AT_REST and sandbox.pod_name:
        patch["podName"] = None
    return None if _without_nulls(patch) == {field: old[field] for field in patch if field in old} else patch


def _restarted_at(sandbox: KeptSandbox, restarts: Restarts) -> str | None:
    """A restart costs nothing before the Pod is the sandbox's and has its saved files, as in warm stock."""
    if sandbox.pod_uid is None or sandbox.awaits_restore:
        return None
    shown: str | None = sandbox.status.get("podInfo", {}).get("restartedAt")
    return restarts.last_at if restarts.times > sandbox.restarts else shown


def _pause_fields(sandbox: KeptSandbox, seen: Observation, now: float) -> Json:
    pause, is_paused = sandbox.active_pause, seen.phase == "Paused"
    since = conditions.find(sandbox.status, "SandboxPaused") if sandbox.phase == "Paused" else {}
    paused_at = sandbox.status.get("pausedAt") or since.get("lastTransitionTime") or format_time(now)
    return {
        "pauseMode": (pause.mode if pause else PauseMode.VOLUMES).value if is_paused else None,
        "pausedAt": (format_time(pause.at) if pause else paused_at) if is_paused else None,
        "savedAt": sandbox.saved and format_time(sandbox.saved.at),
    }


def _pause_conditions(old: Json, seen: Observation, now: float) -> list[Json]:
    if seen.pause_refused:
        return [
            conditions.condition(old, "SandboxPaused", False, refusal_reason(seen), seen.pause_refused, now)
        ]
    if seen.phase == "Paused" and seen.pod:
        return [conditions.condition(old, "SandboxPaused", True, FROZEN, "", now)]
    if seen.phase == "Paused":
        return [conditions.condition(old, "SandboxPaused", seen == AT_REST, "DeletePod", "", now)]
    if seen.phase == "Resuming" or (seen.phase == "Running" and conditions.find(old, "SandboxResumed")):
        return [conditions.condition(old, "SandboxResumed", seen.phase == "Running", "CreatePod", "", now)]
    return []


def refusal_reason(seen: Observation) -> str:
    return NOTHING_TO_KEEP if seen.pause_refused == PAUSE_REFUSED else CANNOT_KEEP


def _never_started_conditions(sandbox: KeptSandbox, seen: Observation, now: float) -> list[Json]:
    """One that was paused before its first Pod ran may have no volumes yet, and has lost none."""
    is_new = sandbox.phase == "Pending" or conditions.is_true(sandbox.status, NEVER_STARTED)
    if is_new and seen.phase in ("Paused", "Resuming") and seen.pod is None:
        return [conditions.condition(sandbox.status, NEVER_STARTED, True, "PausedBeforeStart", "", now)]
    return []


def _without_nulls(patch: Json) -> Json:
    return {
        field: _without_nulls(value) if isinstance(value, dict) else value
        for field, value in patch.items()
        if value is not None
    }
