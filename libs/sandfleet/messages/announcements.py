"""The requests and replies of the verbs expect, announcement, announcements and cancel-announcement."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated, Self

from pydantic import Field, model_validator

from sandfleet.messages.base import Model
from sandfleet.messages.replies import Reply
from sandfleet.messages.requests import Identifier, ObjectName, Request

MAX_COUNT = 100_000
MAX_AHEAD_SECONDS = 86400
DEFAULT_HOLD_SECONDS = 600
MAX_HOLD_SECONDS = 3600


class ExpectRequest(Request):
    """Announces that the owner will claim `count` sandboxes, so that they are warm by then."""

    id: Identifier
    """Chosen by the caller. However often it is sent, it makes one announcement."""
    pool: ObjectName | None = None
    """The name of a SandboxSet."""
    template: Annotated[str, Field(min_length=1, max_length=256)] | None = None
    """A built template of the owner's, as name, name:tag or name:buildID, in place of a pool."""
    namespace: Annotated[ObjectName, Field(max_length=63)] = "default"
    count: int = Field(ge=1, le=MAX_COUNT)
    in_seconds: float = Field(default=0, ge=0, le=MAX_AHEAD_SECONDS)
    """How long from now the claims will begin."""
    hold_seconds: float = Field(default=DEFAULT_HOLD_SECONDS, ge=1, le=MAX_HOLD_SECONDS)
    """For how long after that the unclaimed ones are kept."""
    any_owner: bool = False
    """Every owner's claims use it up, and not only this owner's."""

    @model_validator(mode="after")
    def _has_one_target(self) -> Self:
        if (self.pool is None) == (self.template is None):
            raise ValueError("give exactly one of pool and template")
        return self


class AnnouncementsRequest(Request):
    """Asks for one page of the owner's announcements, in order of id."""

    page_token: Annotated[str, Field(max_length=63)] = ""
    """The `nextPageToken` of the page before."""


class AnnouncementRequest(Request):
    """Names one of the owner's announcements."""

    id: Identifier


class AnnouncementState(StrEnum):
    """How far an announcement has come."""

    PENDING = "pending"
    SCHEDULED = "scheduled"
    WARMING = "warming"
    BLOCKED = "blocked"
    READY = "ready"
    USED = "used"
    LAPSED = "lapsed"
    CANCELLED = "cancelled"
    REFUSED = "refused"


ENDED_STATES = frozenset(
    {AnnouncementState.USED, AnnouncementState.LAPSED, AnnouncementState.CANCELLED, AnnouncementState.REFUSED}
)


class ClusterShare(Model):
    """What one cluster keeps for all of a pool's announcements together."""

    name: str
    """The cluster. The hub is named hub."""
    share: int
    """How many it is to have warm."""
    ready: int
    """How many of those can be claimed."""
    problem: str | None = None
    """Why it takes no more."""


class AnnouncementInfo(Model):
    """An announcement as its owner sees it."""

    id: str
    namespace: str
    pool: str
    template: str | None = None
    state: str
    """pending, scheduled, warming, blocked or ready. At its end used, lapsed, cancelled or refused."""
    message: str = ""
    """The state in words: where they are warmed, or why they cannot be."""
    count: int
    ready: int = 0
    """How many are warm for it now."""
    used: int = 0
    """How many have been claimed."""
    due_at: datetime
    ends_at: datetime
    """When the unclaimed ones are let go."""
    clusters: list[ClusterShare] = Field(default_factory=list)


class AnnouncementReply(Reply):
    """The reply to expect, announcement and cancel-announcement."""

    announcement: AnnouncementInfo


class AnnouncementsReply(Reply):
    announcements: list[AnnouncementInfo]
    next_page_token: str | None = None
