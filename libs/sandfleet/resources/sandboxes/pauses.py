"""What a Sandbox's annotations record of its pause and its saved state, and what a pause can keep. Pure."""

import secrets
from collections.abc import Mapping
from enum import StrEnum
from typing import ClassVar, Self

from pydantic import ConfigDict, ValidationError

from sandfleet.envd.pod import AGENT_PORT
from sandfleet.kube import Json
from sandfleet.messages.base import Model
from sandfleet.messages.replies import PauseMode
from sandfleet.resources import conditions, names

# In the annotation of the mode: its claim named none, and accepted no loss.
DEFAULT_MODE = "default"
_MOST_FIRST = tuple(PauseMode)


class Note(Model):
    """The JSON in one annotation."""

    model_config = ConfigDict(frozen=True, extra="allow")
    key: ClassVar[str]

    @classmethod
    def read(cls, annotations: Json) -> Self | None:
        try:
            return cls.model_validate_json(annotations[cls.key]) if cls.key in annotations else None
        except ValidationError:
            return None

    def annotation(self, **changes: object) -> dict[str, str | None]:
        return {self.key: self.model_copy(update=changes).model_dump_json(exclude_defaults=True)}


class PauseStep(StrEnum):
    SAVING = "saving"
    """Its processes are frozen, or about to be, and its files are not saved yet."""
    KEPT = "kept"
    """All that the mode keeps is safe. Without its Pod, it stays so until a resume has restored it."""
    THAWING = "thawing"
    """It is over, but the agent may not have been told."""


class Pause(Note):
    """One pause, from its beginning to the end of its resume."""

    key = names.PAUSE_ANNOTATION

    id: str
    mode: PauseMode
    step: PauseStep
    at: float
    pod_uid: str | None = None
    """The Pod that is frozen, or that must go."""
    restarts: int = 0
    """Of the agent's container in that Pod, when the pause began."""
    is_mode_chosen: bool = False
    is_requested: bool = False
    """A caller is told if it fails, and it is undone. Any other pause stays frozen and is tried again."""
    idle_seconds: int = 0
    """It is called off unless the agent has been idle for this long when it is to freeze."""
    was_due_at: float | None = None
    """The pauseTime to put back if it is undone."""
    failures: int = 0
    failed_at: float | None = None
    problem: str | None = None
    """Why the last save failed: an error's code, a colon and its message."""
    needs_exact_image: bool = False
    """The image's tag has moved, so the new Pod names it by its digest."""
    is_dumped: bool = False
    """CRIU has put its processes into the saved state."""
    why_not_dumped: str | None = None

    @property
    def checkpoint_name(self) -> str:
        return f"pause-{self.id}-{self.failures}"

    @property
    def restores_processes(self) -> bool:
        return self.is_dumped and self.mode is PauseMode.MEMORY

    @property
    def frees_pod(self) -> bool:
        return self.step is PauseStep.KEPT and (self.mode is not PauseMode.MEMORY or self.is_dumped)


class SavedState(Note):
    """The private Checkpoint with a sandbox's files, which is kept for as long as this names it."""

    key = names.SAVED_STATE_ANNOTATION

    name: str
    uid: str
    at: float
    images: tuple[str, ...]
    """Those that the Sandbox's spec named."""
    digest: str = ""
    """Of the image in the agent's container."""
    exact_image: str | None = None


class LossNote(Note):
    """What was lost since the last pause began. `Loss` has the meaning of each field."""

    key = names.LOSS_ANNOTATION

    what: str
    reason: str
    at: float


def asked_mode(spec: Json, annotations: Json) -> PauseMode | None:
    """For pauses that name none, unless a scheduled one that named a mode has come due."""
    scheduled = annotations.get(names.SCHEDULED_MODE_ANNOTATION)
    if scheduled and scheduled in _MOST_FIRST and spec.get("paused") and not spec.get("pauseTime"):
        return PauseMode(scheduled)
    contents = spec.get("persistentContents") or ()
    if "memory" in contents or "filesystem" in contents:
        return PauseMode.MEMORY if "memory" in contents else PauseMode.FILES
    named = annotations.get(names.PAUSE_MODE_ANNOTATION)
    return PauseMode(named) if named and named in _MOST_FIRST else None


def most_kept(agent_container: Json | None, annotations: Json) -> PauseMode:
    """The most that a pause of a claimed sandbox can keep."""
    if agent_container is None or '"skip":true' in annotations.get(names.AGENT_SETUP_ANNOTATION, ""):
        return PauseMode.VOLUMES
    return PauseMode.MEMORY if _outlasts_a_freeze(agent_container) else PauseMode.FILES


def keeps_more(mode: PauseMode, than: PauseMode) -> bool:
    return _MOST_FIRST.index(mode) < _MOST_FIRST.index(than)


def why_not_kept(mode: PauseMode | None, most: PauseMode) -> str | None:
    """To follow the name of a sandbox or a pool."""
    if mode is None or not keeps_more(mode, most):
        return None
    if most is PauseMode.VOLUMES:
        return f"cannot keep its {mode}: that needs an agent (spec.agent) that a claim has initialised"
    return (
        "cannot keep its memory: its livenessProbe would restart it while it is frozen; "
        f"probe the agent's port, {AGENT_PORT}, or keep files"
    )


def annotating(*changes: Mapping[str, str | None]) -> Json:
    return {"metadata": {"annotations": {key: value for each in changes for key, value in each.items()}}}


def back_to_paused(reason: str, message: str) -> Json:
    """One write, so that whoever sees it paused again also sees why."""
    why = f"{reason}: {message}"[: conditions.MAX_MESSAGE_CHARS]
    noted = annotating({names.RESUME_FAILED_ANNOTATION: why, names.ACCEPT_LOSS_ANNOTATION: None})
    return noted | {"spec": {"paused": True, "pauseTime": None}}


def _outlasts_a_freeze(container: Json) -> bool:
    """A Pod's probes cannot be changed, and only the agent is sure to answer. The template is schemaless."""
    if not (probe := container.get("livenessProbe")):
        return True
    try:
        port = (probe.get("httpGet") or probe.get("tcpSocket") or {}).get("port")
        named = (each["containerPort"] for each in container.get("ports") or () if each.get("name") == port)
        return port is not None and next(named, port) == AGENT_PORT
    except (AttributeError, KeyError, TypeError):
        return False


def new_pause_id() -> str:
    return secrets.token_hex(10)
