"""What is stored about a batch. Verdicts are not, so a fact that comes late can still change one.

Each fact has the subject <REPORTS>.<owner>.<batch>.<claim>.<kind>[-<which>], and times are the hub's.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import NamedTuple, Self

from sandfleet.messages import subjects
from sandfleet.messages.base import Model
from sandfleet.messages.replies import SandboxInfo
from sandfleet.messages.reports import MAX_MESSAGE_CHARS

# In place of a claim's id, for the facts about the whole batch.
WHOLE = subjects.NOBODY


class Kind(StrEnum):
    WAITING = "waiting"
    SERVED = "served"
    FAILED = "failed"
    REFUSED = "refused"
    """A request that was not taken for the claim, which another body may be."""
    ENDING = "ending"
    INCIDENT = "incident"
    USE = "use"
    BEGIN = "begin"
    """A batch's oldest message. Streams drop their oldest first, so none has gone while it is there."""
    HEAD = "head"
    PLAN = "plan"
    STOP = "stop"
    FORCED = "forced"


class BatchKey(NamedTuple):
    owner: str
    name: str

    def subject(self, claim: str, part: str) -> str:
        return f"{subjects.REPORTS}.{self.owner}.{self.name}.{claim}.{part}"


class Attempt(Model):
    """A request for a claim, and what had come of it by `at`."""

    submitted_at: float
    at: float
    timeout: float = 0
    namespace: str | None = None
    pool: str | None = None
    cluster: str | None = None
    sandbox: str | None = None
    warm: bool | None = None
    code: str | None = None
    message: str | None = None
    in_outage: bool | None = None
    """No claimer read it in time, or Kubernetes failed it."""
    asks_for_setup: bool | None = None
    """It names an image or a volume, which may be why no sandbox got ready."""
    has_snapshot: bool | None = None


class Incident(Model):
    """Something that happened to a sandbox after it was handed out."""

    sandbox: str
    what: str
    at: float
    message: str | None = None
    is_restart: bool | None = None


class Sighting(Model):
    """A sandbox as it is now, or as it ended."""

    sandbox: str
    claim: str
    cluster: str
    namespace: str
    pool: str
    state: str
    claimed_at: float | None = None
    ended_at: float | None = None
    reason: str | None = None
    message: str | None = None
    has_agent: bool | None = None
    restarted_at: float | None = None
    loss: Incident | None = None

    @classmethod
    def of(cls, info: SandboxInfo) -> Self:
        lost = info.lost
        return cls(
            sandbox=info.id,
            claim=info.claim,
            cluster=info.cluster,
            namespace=info.namespace,
            pool=info.pool,
            state=info.state,
            claimed_at=_seconds(info.claimed_at),
            ended_at=_seconds(info.ended_at),
            reason=info.reason,
            message=shortened(info.message),
            has_agent="agent" in (info.features or ()) or None,
            restarted_at=_seconds(info.restarted_at),
            loss=loss_of(info.id, lost.what, lost.reason, lost.at.timestamp()) if lost else None,
        )


class Use(Model):
    """The most that a sandbox has used, in one start of its agent."""

    sandbox: str
    at: float
    memory_bytes: int
    cpus: float
    cpu_seconds: float


class Head(Model):
    """Follows each change of a batch, and so outlasts its other facts."""

    begin: int
    """The sequence of the batch's first `BEGIN`."""
    started_at: float
    updated_at: float
    namespaces: list[str]
    has_dropped: bool = False
    """A claimer has had no room for a fact."""


class Plan(Model):
    """The claims <stem>-0 to <stem>-<count - 1> are to be sent."""

    stem: str
    count: int


class Stop(Model):
    """The sender of the claims <stem>-0 to <stem>-<count - 1> has given up."""

    stem: str
    count: int
    namespace: str
    at: float
    code: str
    message: str | None = None


class Forced(Model):
    """An administrator has released the batch."""

    at: float


@dataclass
class Facts:
    """All that is stored about one claim."""

    attempts: list[tuple[str, Attempt]] = field(default_factory=list)
    endings: list[Sighting] = field(default_factory=list)
    incidents: list[Incident] = field(default_factory=list)
    uses: list[Use] = field(default_factory=list)

    @classmethod
    def read(cls, parts: Mapping[str, bytes]) -> Self:
        facts = cls()
        for part, body in parts.items():
            match kind := part.partition("-")[0]:
                case Kind.WAITING | Kind.SERVED | Kind.FAILED | Kind.REFUSED:
                    facts.attempts.append((kind, Attempt.model_validate_json(body)))
                case Kind.ENDING:
                    facts.endings.append(Sighting.model_validate_json(body))
                case Kind.INCIDENT:
                    facts.incidents.append(Incident.model_validate_json(body))
                case Kind.USE:
                    facts.uses.append(Use.model_validate_json(body))
        return facts


def loss_of(sandbox_id: str, what: str, reason: str, at: float) -> Incident:
    """For a sandbox that has outlived its Pod or its container. Only the Pod shows why a container ended."""
    known = {"out_of_memory": "killed_for_memory", "exited": "restarted", "not_restored": "resume_failed"}
    return Incident(
        sandbox=sandbox_id, what=known.get(reason, reason), at=at, message=f"it lost its {what} ({reason})"
    )


def shortened(message: str | None) -> str | None:
    if message is None or len(message) <= MAX_MESSAGE_CHARS:
        return message
    return f"{message[: MAX_MESSAGE_CHARS - 3]}..."


def _seconds(time: datetime | None) -> float | None:
    return time.timestamp() if time else None
