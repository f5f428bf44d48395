"""Results of claims and replies to the other verbs."""

from datetime import datetime
from enum import StrEnum
from typing import Any

from pydantic import Field

from sandfleet.messages.actors import Actor
from sandfleet.messages.base import Model
from sandfleet.messages.errors import ErrorInfo
from sandfleet.messages.network import NetworkRules


class State(StrEnum):
    """What a claimed sandbox is doing."""

    STARTING = "starting"
    RUNNING = "running"
    PAUSED = "paused"
    UNREACHABLE = "unreachable"
    ENDED = "ended"


class PauseMode(StrEnum):
    """What a pause keeps. Each keeps all that the next one does."""

    MEMORY = "memory"
    FILES = "files"
    VOLUMES = "volumes"


class Lost(StrEnum):
    """What a sandbox has lost."""

    MEMORY = "memory"
    CHANGES = "changes"
    FILES = "files"


class Step(StrEnum):
    """What a claim is doing, as `explain` reports it."""

    WAITING_FOR_STOCK = "waiting_for_stock"
    WAITING_TO_CREATE = "waiting_to_create"
    CREATING = "creating"
    LOCKING = "locking"
    WAITING_READY = "waiting_ready"
    DONE = "done"


class Feature(StrEnum):
    """Something that a pool offers, and that a claim can require."""

    AGENT = "agent"
    FIREWALL = "firewall"


class Size(Model):
    """What the agent's container is limited to, or else requests. 0 where it says neither."""

    cpus: float = 0
    memory_bytes: int = 0
    disk_bytes: int = 0
    """The total size of its volumeClaimTemplates."""


class Kept(Model):
    """What a snapshot or a fork carries over from its source."""

    files: bool = True
    processes: bool = False
    """Running programs and their memory."""


class Loss(Model):
    """What a sandbox has lost, although no pause was to drop it."""

    what: str
    """memory; changes, which is that and what it wrote outside volumes since savedAt; or all such files."""
    reason: str
    """pod_lost, evicted, node_lost, restarted, exited, out_of_memory, failed or not_restored."""
    at: datetime


class SandboxInfo(Model):
    """A sandbox as its owner sees it."""

    id: str
    cluster: str
    namespace: str
    """The hub's namespace that its claim named."""
    remote_namespace: str | None = None
    """Where its object is in a member, if that has another name."""
    name: str
    pool: str = ""
    template: str | None = None
    """The name of the built template that it is of."""
    build: str | None = None
    """The id of that template's build."""
    owner: str = ""
    claim: str = ""
    """The id of the claim that it was handed to."""
    batch: str | None = None
    state: str
    """starting, running, paused, unreachable or ended. Later releases may add states."""
    reason: str | None = None
    """Why it ended."""
    message: str | None = None
    """Why it is not ready or has ended, in its Pod's words."""
    image: str | None = None
    """The image of its first container."""
    ip: str | None = None
    claimed_at: datetime | None = None
    expires_at: datetime | None = None
    """When it is deleted, paused or not."""
    pauses_at: datetime | None = None
    pause_mode: str | None = None
    """memory, files or volumes: what its pause has kept, or if it is not paused, what the next would."""
    paused_at: datetime | None = None
    saved_at: datetime | None = None
    """When its files were last saved by a pause. It goes back to those if it loses its Pod."""
    paused_retention_seconds: int | None = None
    """How long it is kept after a pause, if that was set. Otherwise 30 days."""
    lost: Loss | None = None
    """It stays through the resume, until the next pause."""
    restarted_at: datetime | None = None
    """When its container last restarted, which cost its processes and the container's own files."""
    auto_resume: bool | None = None
    """True if a request through the gateway resumes it."""
    pause_when_idle_seconds: int | None = None
    """It pauses after this long without a request or a running command."""
    ended_at: datetime | None = None
    ended_by: Actor | None = None
    """Who released it."""
    url: str | None = None
    """The sandbox's address at the gateway. Append /<port>/<path>."""
    token: str | None = Field(default=None, repr=False)
    """Send it to the gateway in X-Access-Token. One that has ended or is yet to be handed out has none."""
    previews: str | None = None
    """public or private, if its claim asked for either."""
    preview_token: str | None = Field(default=None, repr=False)
    """Send it to the gateway in E2B-Traffic-Access-Token. It runs no commands."""
    preview_domain: str | None = None
    """With previews, a port's host is <port>-<id>.<previewDomain>. Missing if the claimer knows no domain."""
    expose_localhost_ports: bool | None = None
    """Whether the gateway reaches servers that listen only on loopback. With the agent, true if missing."""
    mask_request_host: str | None = None
    https_ports: list[int] | None = None
    network: NetworkRules | None = None
    """Its own rules, or else its pool's defaults. Missing if it has neither."""
    features: list[str] | None = None
    """agent, if it runs the agent. More may come."""
    size: Size | None = None
    """Given if it runs the agent."""
    snapshot: str | None = None
    """The id of the snapshot from which it was claimed."""
    forked_from: str | None = None
    """The id of the sandbox of which it is a fork."""
    kept: Kept | None = None
    """What it got from that snapshot or sandbox."""
    labels: dict[str, str] = Field(default_factory=dict)
    annotations: dict[str, str] = Field(default_factory=dict)


class ClaimMetrics(Model):
    """Where a claim's time went."""

    retries: int = 0
    """Attempts that ended in no lock, or in a sandbox that did not get ready."""
    wait_seconds: float = 0
    """Waiting for stock and for a turn."""
    pick_and_lock_seconds: float = 0
    wait_ready_seconds: float = 0
    """Waiting for a locked sandbox to start, or to run its new image."""
    init_runtime_seconds: float = 0
    """Giving its agent the token and envVars."""
    volume_mount_seconds: float = 0
    restore_seconds: float | None = None
    """Restoring its snapshot, if it names one."""
    retry_cost_seconds: float = 0
    """The part of those times that failed attempts took."""
    total_seconds: float = 0
    """Wall-clock time from submission to the outcome."""
    lock_type: str | None = None
    """update for a warm sandbox, speculate for one that was starting, create for one made for this claim."""


class Reply(Model):
    """The base of every reply. A request that failed gets only `error`."""

    error: ErrorInfo | None = None


class ClaimResult(Reply):
    id: str | None = None
    """Missing only if the request had no usable id."""
    status: str
    """claimed or failed."""
    sandbox: SandboxInfo | None = None
    """A failed claim has one only if it asked to reserve it."""
    metrics: ClaimMetrics | None = None


class GetReply(Reply):
    """The reply to get, extend, retain, pause, resume, update and update-network."""

    sandbox: SandboxInfo


class Explanation(Reply):
    """What a claim is doing, or how it ended."""

    claim: str
    status: str
    """waiting, claimed or failed."""
    step: str
    """waiting_for_stock, waiting_to_create, creating, locking, waiting_ready or done. More may come."""
    message: str
    """What it waits for, or how it ended."""
    cause: str | None = None
    """What holds it up, in the words of the Pod or the pool."""
    namespace: str | None = None
    pool: str | None = None
    deadline: datetime | None = None
    failures: list[str] = Field(default_factory=list)
    """Why each sandbox that it has given up did not get ready."""
    sandbox: SandboxInfo | None = None
    """Never with its token."""


class ListReply(Reply):
    sandboxes: list[SandboxInfo]
    next_page_token: str | None = None


class HistoryReply(Reply):
    events: list[dict[str, Any]]
    """The owner's, as CloudEvents, oldest first."""
    next_page_token: str
    """Also after the last page: it then leads to the events that come later."""
    more: bool = False


class ReleaseReply(Reply):
    released: list[str] = Field(default_factory=list)
    """Ids of the sandboxes that this request ended. Empty for a repeat."""
    cancelled: list[str] = Field(default_factory=list)
    """Ids of the claims that this request cancelled."""
    more: bool = False
    """The selector or batch matched more than one request releases: send it again."""


class PoolInfo(Model):
    """A pool's stock in one cluster."""

    cluster: str
    namespace: str
    name: str
    owner: str | None = None
    """The only owner who may claim from it, as for the pool of a built template."""
    desired: int
    available: int
    updated: int = 0
    """How many of the available sandboxes have the current template."""
    revision: str | None = None
    """The revision of the current template."""
    last_good_revision: str | None = None
    """Refills come from it while `revision` is on trial or stuck."""
    starting: int
    claimed: int
    waiting: int
    """Claims that wait on the claimer that answered."""
    problem: str | None = None
    """Why the pool is short there, or why claims avoid that cluster."""


class PoolsReply(Reply):
    pools: list[PoolInfo]
    next_page_token: str | None = None
