"""What the pools have been doing, and which claims wait."""

from datetime import datetime
from typing import Annotated

from pydantic import Field

from sandfleet.messages.base import Model
from sandfleet.messages.replies import PoolsReply, Reply
from sandfleet.messages.requests import ObjectName, PoolsRequest, Request
from sandfleet.messages.subjects import INTERNAL

HISTORY_SECONDS = 3600
# On these, a claimer asks the pool autoscaler, and tells the other claimers.
ACTIVITY_SUBJECT = f"{INTERNAL}.pool-activity"
WAITING_SUBJECT = f"{INTERNAL}.waiting"


class PoolActivityRequest(Request):
    namespace: ObjectName | None = None
    """Leave out for all namespaces."""
    pool: ObjectName | None = None
    since_seconds: float = Field(default=900, gt=0, le=HISTORY_SECONDS)
    page_token: Annotated[str, Field(max_length=1024)] = ""


class ActivityNeed(Model):
    """Not part of the contract."""

    owner: str | None = None
    """None for the administrator."""
    request: PoolActivityRequest


class PoolHistory(Model):
    """Each list has an entry for each step, over all clusters. A null is from before the record began."""

    start: datetime
    step_seconds: int
    least_available: list[int | None]
    """The lowest stock that the pool's status showed."""
    desired: list[int | None]
    """At the end of the step."""
    warm: list[int | None]
    """Claims that found a ready sandbox."""
    cold: list[int | None]
    waiting: list[int | None]
    """The most claims that waited for a refill at one time."""


class Resize(Model):
    at: datetime
    before: int
    after: int
    reason: str
    """As in the event pool_resized."""
    message: str


class AutoscalerInfo(Model):
    name: str
    min_replicas: int
    max_replicas: int
    policies: list[str]
    """demand, capacity or cron."""
    problem: str | None = None
    """Why it does not act, or cannot have the size that it wants."""
    ready_seconds: float | None = None
    """How long it has found a sandbox to take to get ready."""
    resizes: list[Resize] = Field(default_factory=list)
    """The latest, newest first."""


class PoolActivity(Model):
    namespace: str
    name: str
    history: PoolHistory
    autoscaler: AutoscalerInfo | None = None


class PoolActivityReply(Reply):
    pools: list[PoolActivity]
    next_page_token: str | None = None


class WaitingClaimsRequest(Request):
    namespace: ObjectName | None = None
    """Leave out for all namespaces."""


class WaitingClaims(Model):
    """One owner's claims on one pool that have waited for over a second, and are at the same step."""

    owner: str
    namespace: str
    pool: str
    step: str
    """As in the reply to explain."""
    count: int
    claims: list[str]
    """The ids of the first few."""
    since: datetime
    """When the first was submitted."""
    message: str
    """What each waits for."""
    cause: str | None = None
    """What holds the first up, in the words of the Pod or the pool."""


class WaitingClaimsReply(Reply):
    waiting: list[WaitingClaims]
    """Up to 200, those that have waited longest first."""


class WaitingReport(Model):
    """Not part of the contract. It replaces the last one with the same `sender`."""

    sender: str
    waiting: list[WaitingClaims]


# Served by the claimer.
ACTIVITY_VERBS: dict[str, tuple[type[Request], type[Reply]]] = {
    "pool-activity": (PoolActivityRequest, PoolActivityReply),
    "waiting": (WaitingClaimsRequest, WaitingClaimsReply),
    "admin.pools": (PoolsRequest, PoolsReply),
    "admin.pool-activity": (PoolActivityRequest, PoolActivityReply),
    "admin.waiting": (WaitingClaimsRequest, WaitingClaimsReply),
}
