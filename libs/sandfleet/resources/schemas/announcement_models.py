"""The fields of Announcement."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from sandfleet.messages.announcements import (
    DEFAULT_HOLD_SECONDS,
    MAX_AHEAD_SECONDS,
    MAX_COUNT,
    MAX_HOLD_SECONDS,
    ClusterShare,
)
from sandfleet.messages.base import Model
from sandfleet.messages.subjects import IDENTIFIER_PATTERN


class AnnouncementSpec(Model):
    pool: str = Field(min_length=1, max_length=253)
    """The SandboxSet in this namespace from which the sandboxes will be claimed."""
    count: int = Field(ge=1, le=MAX_COUNT)
    """How many will be claimed."""
    in_seconds: int = Field(default=0, ge=0, le=MAX_AHEAD_SECONDS)
    """How long after this object's creation the claims will begin."""
    hold_seconds: int = Field(default=DEFAULT_HOLD_SECONDS, ge=1, le=MAX_HOLD_SECONDS)
    """For how long after that the unclaimed ones are kept."""
    owner: str | None = Field(default=None, pattern=IDENTIFIER_PATTERN)
    """Whose claims use it up, and whose limits it counts against. Without one, anybody's claims do."""
    any_owner: bool = False
    """Every owner's claims use it up."""
    cancelled: bool = False
    """Ends it for good."""
    id: str | None = Field(default=None, pattern=IDENTIFIER_PATTERN)
    """Set by `expect`. The owner knows it by this, and it is deleted an hour after its end."""
    template: str | None = Field(default=None, max_length=256)
    """Set by `expect`: the template that `pool` follows."""
    max_sandboxes: int | None = Field(default=None, ge=0)
    """Set by `expect`: the owner's limit on sandboxes."""


class AnnouncementStatus(Model):
    phase: Literal[
        "Pending", "Scheduled", "Warming", "Blocked", "Ready", "Used", "Lapsed", "Cancelled", "Refused"
    ] = "Pending"
    """Blocked while not all of them can be warmed. Refused if it was over a limit when it was made."""
    message: str = ""
    """The phase in words."""
    ready: int = 0
    """How many are warm for it."""
    used: int = 0
    """How many have been claimed."""
    clusters: list[ClusterShare] | None = None
    """What each cluster keeps for all of the pool's announcements together."""
    accepted_at: datetime | None = None
    """Where a limit is short, the one that was accepted first is served first."""
    due_at: datetime | None = None
    """When the claims will begin."""
    ready_at: datetime | None = None
    """When it was first Ready."""
    ended_at: datetime | None = None
    """When it was used up, lapsed, or was cancelled or refused."""
