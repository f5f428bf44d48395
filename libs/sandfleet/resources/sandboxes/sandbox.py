"""A Sandbox as the services see it: the few fields that they read, and the state that follows from them."""

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

from sandfleet.kube import HUB, Json, Key
from sandfleet.kube.clock import PRECISION_SECONDS
from sandfleet.kube.resource import FINAL_PHASES
from sandfleet.messages.base import format_time, moment, parse_time
from sandfleet.messages.replies import Feature, Loss, Lost, PauseMode, SandboxInfo, State
from sandfleet.resources import conditions, names
from sandfleet.resources.sandboxes.criu import uses_criu
from sandfleet.resources.sandboxes.features import agent_of, features_of
from sandfleet.resources.sandboxes.firewall import Firewall
from sandfleet.resources.sandboxes.pauses import (
    LossNote,
    Pause,
    PauseStep,
    SavedState,
    asked_mode,
    most_kept,
    why_not_kept,
)
from sandfleet.resources.sandboxes.pool import pool_id
from sandfleet.resources.sandboxes.ports import NO_OPTIONS, PortOptions, read_port_options
from sandfleet.resources.sandboxes.preparation import PreparationOutcome, PreparationPlan
from sandfleet.resources.sandboxes.templates import agent_container, images_of

# Reasons of the Ready condition for which a replacement would fare no better.
UNSCHEDULABLE = "Unschedulable"
POD_CREATE_FAILED = "PodCreateFailed"
START_FAILED = "StartContainerFailed"
# The Ready reason once a paused sandbox's Pod is gone.
PAUSED = "Paused"
# The Ready reasons while a paused sandbox has its Pod, which is ready or is not.
FROZEN = "Frozen"
FROZEN_NOT_READY = "FrozenNotReady"
# The Ready reason while a new Pod waits for the saved files.
RESTORING = "Restoring"
# The reason of the SandboxPaused condition while a pause is refused.
NOTHING_TO_KEEP = "NothingToKeep"
# Why a resume failed.
VOLUME_LOST = "VolumeLost"
POD_REFUSED = "PodRefused"
NOT_STARTED = "NotStarted"
STATE_LOST = "SavedStateLost"
NOT_RESTORED = "NotRestored"
# When a loss of data is accepted.
ON_PAUSE = "pause"
ON_RESUME = "resume"

_OUR_PREFIX = "sandfleet.io/"
_END_REASONS = {
    "Exited": "exited",
    "OOMKilled": "out_of_memory",
    "PodLost": "pod_lost",
    **dict.fromkeys(
        ("Evicted", "EvictionByEvictionAPI", "PreemptionByScheduler", "TerminationByKubelet"), "evicted"
    ),
    **dict.fromkeys(("NodeLost", "NodeShutdown", "DeletionByPodGC", "DeletionByTaintManager"), "node_lost"),
}


def end_reason_for(ready_reason: str) -> str:
    """The public word for the reason of a finished Sandbox's Ready condition."""
    return _END_REASONS.get(ready_reason, "failed")


def as_ended(info: SandboxInfo, reason: str, at: float | None, message: str | None = None) -> SandboxInfo:
    gone = {"state": State.ENDED, "ip": None, "pauses_at": None}
    return info.model_copy(update=gone | {"reason": reason, "message": message, "ended_at": moment(at)})


@lru_cache(maxsize=1024)
def sandbox_id(cluster: str, uid: str) -> str:
    """Derived, not stored, so that copying an object cannot copy its id. 100 bits, DNS-safe."""
    return base64.b32encode(hashlib.sha256(f"{cluster}/{uid}".encode()).digest()[:15]).decode()[:20].lower()


def _same_images(wanted: Sequence[str], applied: Sequence[str]) -> bool:
    """Lists of different lengths count as the same: one is empty before the Pod runs."""
    return len(wanted) != len(applied) or tuple(wanted) == tuple(applied)


def controller_uid(obj: Json, kind: str) -> str | None:
    """The UID of the object of our `kind` that controls `obj`."""
    for owner in obj["metadata"].get("ownerReferences", ()):
        is_ours = owner.get("controller") and owner["apiVersion"].partition("/")[0] == names.GROUP
        if is_ours and owner["kind"] == kind:
            return str(owner["uid"])
    return None


def controlled_by(kind: str, name: str, uid: str) -> list[Json]:
    """Without blockOwnerDeletion, which would have the garbage collector read the pool after each claim."""
    api_version = names.SANDBOXES.api_version
    return [{"apiVersion": api_version, "kind": kind, "name": name, "uid": uid, "controller": True}]


def _annotated_fields(annotations: Json) -> Json:
    """Those that have their defaults unless there is an annotation of ours, which most sandboxes lack."""
    idle = annotations.get(names.IDLE_SECONDS_ANNOTATION, "")
    retention = annotations.get(names.RETENTION_ANNOTATION, "")
    return {
        "kept_until": parse_time(annotations.get(names.KEPT_UNTIL_ANNOTATION)),
        "run_ends_at": parse_time(annotations.get(names.RUN_ENDS_AT_ANNOTATION)),
        "keep_seconds": annotations.get(names.KEEP_SECONDS_ANNOTATION),
        "scheduled_mode": annotations.get(names.SCHEDULED_MODE_ANNOTATION),
        "postponed": annotations.get(names.POSTPONED_ANNOTATION, ""),
        "resume_failure": annotations.get(names.RESUME_FAILED_ANNOTATION),
        "pause_failure": annotations.get(names.PAUSE_FAILED_ANNOTATION),
        "retention_seconds": int(retention) if retention.isdecimal() and len(retention) <= 10 else None,
        "saved": SavedState.read(annotations),
        "loss": LossNote.read(annotations),
        "auto_resume": annotations.get(names.AUTO_RESUME_ANNOTATION) == "true",
        "idle_seconds": int(idle) if idle.isdecimal() and len(idle) < 10 else 0,
        "prepared": PreparationOutcome.read(annotations),
        "built_from": annotations.get(names.BUILT_FROM_ANNOTATION, ""),
        "trace": annotations.get(names.TRACE_ANNOTATION),
        "is_for_snapshot": names.SNAPSHOT_ANNOTATION in annotations,
        "previews": annotations.get(names.PREVIEWS_ANNOTATION),
        "ports": read_port_options(annotations),
        "token_generation": annotations.get(names.TOKEN_GENERATION_ANNOTATION, ""),
    }


@dataclass(slots=True, kw_only=True)
class Sandbox:
    key: Key
    uid: str
    version: int
    id: str
    pool: str
    warm_pool_id: str | None
    """The id of its pool. A claim removes this."""
    revision: str
    locked: bool
    owner: str | None
    claim: str | None
    batch: str | None
    claimed_at: float | None
    ready_by: float | None
    """Set while it is locked but not yet handed out."""
    created_at: float
    shutdown_at: float | None
    pause_at: float | None
    paused: bool
    """What its spec asks for, unless the pod keeper has refused that. The phase follows."""
    images: tuple[str, ...]
    outdated: bool
    """Its status still speaks of other images."""
    deleting: bool
    phase: str
    ready: bool
    ready_changed_at: float | None
    reason: str
    message: str
    ip: str | None
    pod_uid: str | None
    pod_name: str | None = None
    """Set if it is not the Sandbox's own, after a resume into a warm Pod."""
    node: str | None = None
    features: tuple[str, ...] = ()
    firewall: Firewall | None = None
    previews: str | None = None
    ports: PortOptions = NO_OPTIONS
    token_generation: str = ""
    mirrors: str | None = None
    """In a member: the hub's namespace that its own mirrors, if that has another name."""
    timed_at: float | None = None
    """When its owner last set its times."""
    pause_asked: bool = False
    has_volumes: bool = False
    accepts_loss_on: str | None = None
    kept_until: float | None = None
    """Set once its pause has a retention."""
    run_ends_at: float | None = None
    keep_seconds: str | None = None
    scheduled_mode: str | None = None
    postponed: str = ""
    resume_failure: str | None = None
    asked_mode: PauseMode | None = None
    """For pauses that name none."""
    can_keep: PauseMode = PauseMode.VOLUMES
    """Once it has been handed out."""
    has_criu: bool = False
    generation: int = 0
    pause_failure: str | None = None
    paused_at: float | None = None
    retention_seconds: int | None = None
    pause: Pause | None = None
    saved: SavedState | None = None
    loss: LossNote | None = None
    restarts: int = 0
    restarted_at: float | None = None
    auto_resume: bool = False
    idle_seconds: int = 0
    """After which it pauses. 0 is never."""
    preparation: PreparationPlan | None = None
    prepared: PreparationOutcome | None = None
    is_for_snapshot: bool = False
    """Its claim restores a snapshot into it."""
    built_from: str = ""
    """Its template's name and its build's id, with a colon between."""
    trace: str | None = None

    @classmethod
    def read(cls, cluster: str, obj: Json) -> Self:
        return cls(**cls.common_fields(cluster, obj))

    @staticmethod
    def common_fields(cluster: str, obj: Json) -> Json:
        meta, status = obj["metadata"], obj.get("status", {})
        labels, pod = meta.get("labels", {}), status.get("podInfo", {})
        key, set_uid = Key.of(cluster, obj), controller_uid(obj, "SandboxSet")
        spec, annotations = obj.get("spec", {}), meta.get("annotations", {})
        ready, images = conditions.find(status, "Ready"), images_of(spec.get("template"))
        has_volumes, pause_asked = bool(spec.get("volumeClaimTemplates")), spec.get("paused", False)
        accepted = annotations.get(names.ACCEPT_LOSS_ANNOTATION)
        asked, agent, pause = asked_mode(spec, annotations), agent_of(spec), Pause.read(annotations)
        # A claim that pauses on expiry has accepted the loss, unless it noted that its pauses keep files.
        wants_files = names.PAUSE_MODE_ANNOTATION in annotations and asked is not PauseMode.VOLUMES
        if not has_volumes and names.RUN_SECONDS_ANNOTATION in annotations and not wants_files:
            accepted = ON_PAUSE
        is_begun = pause is not None and pause.step is not PauseStep.THAWING
        container = None if agent is None else agent_container(spec.get("template"), agent) or {}
        can_keep = most_kept(container, annotations)
        is_refused = pause_asked and conditions.find(status, "SandboxPaused").get("reason") == NOTHING_TO_KEEP
        claimed_at = parse_time(annotations.get(names.CLAIMED_AT_ANNOTATION))
        fields: Json = {
            "key": key,
            "uid": meta["uid"],
            "version": int(meta["resourceVersion"]),
            "id": sandbox_id(cluster, meta["uid"]),
            "pool": labels.get(names.POOL_LABEL, ""),
            "warm_pool_id": set_uid and pool_id(key, set_uid),
            "revision": labels.get(names.REVISION_LABEL, ""),
            "locked": names.LOCK_ANNOTATION in annotations or labels.get(names.CLAIMED_LABEL) == "true",
            "owner": labels.get(names.OWNER_LABEL),
            "claim": labels.get(names.CLAIM_LABEL),
            "created_at": parse_time(meta["creationTimestamp"]),
            "batch": labels.get(names.BATCH_LABEL),
            "claimed_at": claimed_at,
            "timed_at": parse_time(annotations.get(names.TIMED_AT_ANNOTATION)) or claimed_at,
            "ready_by": parse_time(annotations.get(names.READY_BY_ANNOTATION)),
            "shutdown_at": parse_time(spec.get("shutdownTime")),
            "pause_at": parse_time(spec.get("pauseTime")),
            "paused": pause_asked and (not is_refused or accepted == ON_PAUSE or is_begun),
            "pause_asked": pause_asked,
            "has_volumes": has_volumes,
            "accepts_loss_on": accepted,
            "asked_mode": asked,
            "can_keep": can_keep,
            "has_criu": uses_criu(agent),
            "generation": meta.get("generation", 0),
            "paused_at": pause.at if pause else parse_time(status.get("pausedAt")),
            "pause": pause,
            "restarts": pod.get("restarts") or 0,
            "restarted_at": parse_time(pod.get("restartedAt")),
            "preparation": PreparationPlan.read(spec),
            "images": images,
            "outdated": not _same_images(images, pod.get("images", ())),
            "deleting": "deletionTimestamp" in meta,
            "phase": status.get("phase", "Pending"),
            "ready": ready.get("status") == "True",
            "ready_changed_at": parse_time(ready.get("lastTransitionTime")),
            "reason": ready.get("reason", ""),
            "message": status.get("message", ""),
            "ip": pod.get("podIP"),
            "pod_uid": pod.get("podUID"),
            "pod_name": status.get("podName"),
            "node": pod.get("nodeName"),
            "features": features_of(spec),
            "firewall": Firewall.read(spec, status),
            "mirrors": None if cluster == HUB else annotations.get(names.HOME_ANNOTATION),
        }
        if _OUR_PREFIX in "".join(annotations):
            fields |= _annotated_fields(annotations)
        if pause_asked and asked and Sandbox(**fields).pause_refusal:
            fields["paused"] = False
        return fields

    @property
    def pod_key(self) -> Key:
        """Where its Pod is, or will be. Only the UID shows that a Pod there is its own."""
        return self.key._replace(name=self.pod_name) if self.pod_name else self.key

    @property
    def home_namespace(self) -> str:
        """The one that its claim names."""
        return self.mirrors or self.key.namespace

    @property
    def runs_agent(self) -> bool:
        return Feature.AGENT in self.features

    @property
    def handed_out(self) -> bool:
        return self.locked and self.owner is not None and self.ready_by is None

    @property
    def is_resuming(self) -> bool:
        return not self.paused and self.phase in ("Paused", "Resuming") and not self.is_frozen

    @property
    def is_frozen(self) -> bool:
        """By its status, which follows a thaw a moment later."""
        return self.reason in (FROZEN, FROZEN_NOT_READY)

    @property
    def has_run(self) -> bool:
        """Its present Pod may hold work that no pause has kept."""
        is_restored = self.saved is not None and not self.awaits_restore
        return self.pod_uid is not None and (self.phase == "Running" or self.is_frozen or is_restored)

    @property
    def active_pause(self) -> Pause | None:
        return self.pause if self.pause and self.pause.step is not PauseStep.THAWING else None

    @property
    def pause_mode(self) -> PauseMode:
        """Of a pause that names none."""
        return self.asked_mode or (self.can_keep if self.locked else PauseMode.VOLUMES)

    @property
    def pause_refusal(self) -> str | None:
        """Why its spec asks a new pause to keep more than it can."""
        if self.active_pause or not self.has_run or self.warm_pool_id:
            return None
        return why_not_kept(self.asked_mode, self.can_keep if self.handed_out else PauseMode.VOLUMES)

    @property
    def saves_on_pause(self) -> bool:
        """A claimer begins its pauses, and the pod keeper waits for that."""
        keeps_files = self.pause_mode is not PauseMode.VOLUMES and not self.pause_refusal
        return self.handed_out and self.has_run and keeps_files

    @property
    def awaits_restore(self) -> bool:
        """Its next Pod must get the saved state before anybody may reach it."""
        return self.pause is not None and self.pause.frees_pod and self.saved is not None

    @property
    def is_prepared_by_restorer(self) -> bool:
        """A claim or a resume restores other files than its pool's, and has it prepared after that."""
        return self.awaits_restore or (self.is_for_snapshot and not self.handed_out)

    def prepared_in(self, pod_uid: str | None, restarts: int) -> PreparationOutcome | None:
        """How its preparation ended in that start of the agent's container, if it has."""
        outcome = self.prepared
        return outcome if outcome and (outcome.pod_uid, outcome.restarts) == (pod_uid, restarts) else None

    @property
    def would_roll_back(self) -> bool:
        """It lost its Pod while it ran, so a resume goes back to an older state."""
        is_behind = self.loss is not None and self.loss.what == Lost.CHANGES
        return self.paused and self.awaits_restore and is_behind

    @property
    def explanation(self) -> str | None:
        """What its pause is doing or has lost, in words."""
        pause, loss, saved = self.active_pause, self.loss, self.saved
        if self.paused and self.resume_failure:
            return self.resume_failure
        if pause and pause.problem:
            return f"its files are not saved, and that is tried again: {pause.problem}"
        if pause and pause.step is PauseStep.SAVING:
            return "saving its files"
        if pause and pause.why_not_dumped and not pause.frees_pod:
            return f"it keeps its Pod, since CRIU cannot save its processes: {pause.why_not_dumped}"
        if self.awaits_restore and self.reason == RESTORING:
            return "restoring its files"
        if self.paused and self.awaits_restore and loss and saved:
            what = "all that it did since" if loss.what == Lost.CHANGES else "its memory"
            return (
                f"it resumes with its files of {format_time(saved.at)}, and has lost {what} ({loss.reason})"
            )
        if saved and self.restarted_at and self.restarted_at > saved.at and not self.message:
            return f"its container restarted at {format_time(self.restarted_at)}, and lost its own files"
        if self.pause_failure and not (self.paused or self.message):  # Its caller may not have waited.
            return f"its last pause failed: {self.pause_failure.partition(': ')[2]}"
        if (outcome := self.prepared_in(self.pod_uid, self.restarts)) and not (self.paused or self.message):
            return outcome.problem
        return None

    @property
    def awaits_retention(self) -> bool:
        """It is paused, but its shutdownTime is still the end of its run, until a claimer moves that."""
        is_unkept = self.shutdown_at is not None and self.kept_until is None
        return self.paused and self.handed_out and is_unkept and self.phase not in FINAL_PHASES

    def about(self) -> dict[str, str | None]:
        """The fields by which an event about this sandbox is found."""
        where = {"cluster": self.key.cluster, "namespace": self.home_namespace, "pool": self.pool or None}
        return where | {"sandbox": self.id, "owner": self.owner, "claim": self.claim}

    def expired(self, now: float) -> bool:
        return self.shutdown_at is not None and self.shutdown_at <= now

    def state(self, now: float) -> State:
        """Returns the state. Only the pod keeper, which knows of outages, expires a handed-out sandbox."""
        if self.deleting or self.phase in FINAL_PHASES or (self.expired(now) and not self.handed_out):
            return State.ENDED
        if self.paused:
            return State.PAUSED
        if self.active_pause:
            return State.STARTING
        # A resume in place does not wait for the pod keeper.
        is_up = (self.phase == "Running" and self.ready) or self.reason == FROZEN
        if is_up and self.ip and not self.outdated:
            return State.RUNNING
        # One that was handed out was ready once. A failing probe may pass again, so it has not ended.
        was_ready = self.locked and self.ready_by is None and self.phase == "Running"
        return State.UNREACHABLE if was_ready else State.STARTING

    def available(self, now: float) -> bool:
        return not self.locked and self.state(now) is State.RUNNING

    def end_reason(self, now: float) -> str | None:
        if self.phase in FINAL_PHASES:
            return end_reason_for(self.reason)
        if self.state(now) is not State.ENDED:
            return None
        return "expired" if self.expired(now) else "deleted"

    def summary(self, now: float) -> SandboxInfo:
        """Returns what an owner sees, without the token, the labels and the annotations."""
        state, loss, pause = self.state(now), self.loss, self.active_pause
        is_stopped = self.paused and not self.has_run
        template, _, build = self.built_from.partition(":")
        return SandboxInfo(
            id=self.id,
            cluster=self.key.cluster,
            namespace=self.home_namespace,
            remote_namespace=self.key.namespace if self.mirrors else None,
            name=self.key.name,
            pool=self.pool,
            template=template or None,
            build=build or None,
            owner=self.owner or "",
            claim=self.claim or "",
            batch=self.batch,
            state=state,
            reason=self.end_reason(now),
            message=(None if state is State.ENDED else self.explanation) or self.message or None,
            image=self.images[0] if self.images else None,
            ip=None if state is State.PAUSED else self.ip,
            claimed_at=moment(self.claimed_at),
            expires_at=moment(self.shutdown_at),
            pauses_at=moment(self.pause_at),
            pause_mode=pause.mode if pause else PauseMode.VOLUMES if is_stopped else self.pause_mode,
            paused_at=moment(self.paused_at) if state is State.PAUSED else None,
            saved_at=moment(self.saved.at) if self.saved else None,
            paused_retention_seconds=self.retention_seconds,
            lost=Loss(what=loss.what, reason=loss.reason, at=moment(loss.at)) if loss else None,
            restarted_at=moment(
                self.restarted_at if (self.restarted_at or 0) > (self.claimed_at or 0) else None
            ),
            auto_resume=self.auto_resume or None,
            pause_when_idle_seconds=self.idle_seconds or None,
            previews=self.previews,
            expose_localhost_ports=self.ports.expose_localhost_ports,
            mask_request_host=self.ports.mask_request_host,
            https_ports=self.ports.https_ports,
            features=list(self.features) or None,
        )

    def ending(self, now: float, reason: str, message: str | None = None) -> SandboxInfo:
        """`reason` and `message` count only if it had not ended already."""
        summary = self.summary(now)
        if self.phase in FINAL_PHASES:
            return as_ended(summary, end_reason_for(self.reason), self.ready_changed_at, summary.message)
        has_expired = self.expired(now) and not self.handed_out
        # The pod keeper's time may be a little ahead of ours.
        if has_expired or (reason in ("expired", "deleted") and self.expired(now + PRECISION_SECONDS)):
            return as_ended(summary, "expired", self.shutdown_at)
        return as_ended(summary, reason, now, message)
