"""An Announcement as the services see it."""

import hashlib
from dataclasses import dataclass
from typing import Self

from sandfleet.kube import Json, Key
from sandfleet.messages.announcements import ENDED_STATES, AnnouncementState
from sandfleet.messages.base import parse_time
from sandfleet.resources.schemas.announcement_models import AnnouncementSpec, AnnouncementStatus

# How long after its end one that `expect` made can be seen, and its id repeated.
KEPT_SECONDS = 3600


def announcement_name(owner: str, announcement_id: str) -> str:
    """Owners and ids may have capitals and underscores, which an object's name may not."""
    digest = hashlib.sha256(f"{owner}/{announcement_id}".encode()).hexdigest()[:16]
    return f"{announcement_id.lower().replace('_', '-')}-{digest}"


@dataclass(slots=True)
class Announcement:
    key: Key
    uid: str
    version: int
    created_at: float
    spec: AnnouncementSpec
    status: AnnouncementStatus

    @classmethod
    def read(cls, cluster: str, obj: Json) -> Self:
        meta = obj["metadata"]
        return cls(
            Key.of(cluster, obj),
            meta["uid"],
            int(meta["resourceVersion"]),
            parse_time(meta["creationTimestamp"]) or 0,
            AnnouncementSpec.model_validate(obj["spec"]),
            AnnouncementStatus.model_validate(obj.get("status", {})),
        )

    @property
    def pool_key(self) -> Key:
        return self.key._replace(name=self.spec.pool)

    @property
    def due_at(self) -> float:
        return self.created_at + self.spec.in_seconds

    @property
    def ends_at(self) -> float:
        return self.due_at + self.spec.hold_seconds

    @property
    def state(self) -> AnnouncementState:
        return AnnouncementState(self.status.phase.lower())

    def ending(self, now: float) -> AnnouncementState | None:
        """How it has ended, also if its status does not say so yet."""
        if self.state in ENDED_STATES:
            return self.state
        if self.spec.cancelled:
            return AnnouncementState.CANCELLED
        return AnnouncementState.LAPSED if now >= self.ends_at else None
