"""Results of claims and replies to the other verbs."""

from datetime import datetime
from enum import StrEnum

from pydantic import Field

from sandfleet.messages.base import Model
from sandfleet.messages.errors import ErrorInfo


class State(StrEnum):
    STARTING = "starting"
    RUNNING = "running"
    PAUSED = "paused"
    UNREACHABLE = "unreachable"
    ENDED = "ended"


class SandboxInfo(Model):
    id: str
    cluster: str
    namespace: str
    name: str
    pool: str = ""
    claim: str = ""
    """The id of the claim that it was handed to."""
    state: str
    """starting, running, paused, unreachable or ended. Later releases may add states."""
    reason: str | None = None
    """Why it ended."""
    ip: str | None = None
    claimed_at: datetime | None = None
    expires_at: datetime | None = None
    ended_at: datetime | None = None
    url: str | None = None
    """Append /<port>/<path>."""
    token: str | None = Field(default=None, repr=False)
    """Send it to the gateway in X-Access-Token. An ended sandbox has none."""
    labels: dict[str, str] = Field(default_factory=dict)
    annotations: dict[str, str] = Field(default_factory=dict)


class ClaimMetrics(Model):
    retries: int = 0
    """Attempts that did not end in a lock."""
    wait_seconds: float = 0
    """Waiting for stock and for a turn."""
    pick_and_lock_seconds: float = 0
    wait_ready_seconds: float = 0
    """Waiting for a sandbox that was created for this claim."""
    retry_cost_seconds: float = 0
    """The part of pickAndLockSeconds that failed attempts took."""
    total_seconds: float = 0
    """Wall-clock time from submission to the outcome."""
    lock_type: str | None = None
    """update for a warm sandbox, create for one started for this claim."""


class Reply(Model):
    error: ErrorInfo | None = None


class ClaimResult(Reply):
    id: str | None = None
    """Missing only if the request had no usable id."""
    status: str
    """claimed or failed."""
    sandbox: SandboxInfo | None = None
    metrics: ClaimMetrics | None = None


class GetReply(Reply):
    sandbox: SandboxInfo


class ListReply(Reply):
    sandboxes: list[SandboxInfo]
    next_page_token: str | None = None


class ReleaseReply(Reply):
    released: list[str] = Field(default_factory=list)
    """Ids of the sandboxes that this request ended. Empty for a repeat."""
    cancelled: list[str] = Field(default_factory=list)
    """Ids of the claims that this request cancelled."""
    more: bool = False
    """The selector matched more than one request releases: send it again."""


class PoolInfo(Model):
    cluster: str
    namespace: str
    name: str
    desired: int
    available: int
    starting: int
    claimed: int
    waiting: int
    """Claims that wait on the claimer that answered."""
    problem: str | None = None
    """Why the pool is short, from its conditions."""


class PoolsReply(Reply):
    pools: list[PoolInfo]
    next_page_token: str | None = None
