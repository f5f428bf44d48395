"""What a Sandbox's annotations record of its pause and its saved state, and what a pause can keep. Pure."""

from enum import StrEnum
from typing import ClassVar, Self

from pydantic import ConfigDict, ValidationError

from sandfleet.kube import Json
from sandfleet.messages.base import Model
from sandfleet.messages.replies import PauseMode
from sandfleet.resources import names

# In the annotation of the mode: its claim named none, and accepted no loss.
DEFAULT_MODE = "default"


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
    was_due_at: float | None = None
    """The pauseTime to put back if it is undone."""
    failures: int = 0
    failed_at: float | None = None
    problem: str | None = None
    """Why the last save failed: an error's code, a colon and its message."""
    needs_exact_image: bool = False
    """The image's tag has moved, so the new Pod names it by its digest."""

    @property
    def checkpoint_name(self) -> str:
        return f"pause-{self.id}-{self.failures}"

    @property
    def frees_pod(self) -> bool:
        return self.step is PauseStep.KEPT and self.mode is not PauseMode.MEMORY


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
    """For pauses that name none."""
    contents = spec.get("persistentContents") or ()
    if "memory" in contents or "filesystem" in contents:
        return PauseMode.MEMORY if "memory" in contents else PauseMode.FILES
    named = annotations.get(names.PAUSE_MODE_ANNOTATION)
    return PauseMode(named) if named and named in tuple(PauseMode) else None
