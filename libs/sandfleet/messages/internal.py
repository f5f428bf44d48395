"""Bodies that services exchange among themselves. Not part of the contract."""

from typing import Literal, NamedTuple

from pydantic import Field

from sandfleet.messages.base import Model
from sandfleet.messages.replies import Reply
from sandfleet.messages.subjects import ROUTES

# Follows the routes of a refilled stream, or with a suffix a member's or a shard's.
# No sandbox id has an underscore.
ROUTES_COMPLETE = f"{ROUTES}._complete"
WAKE_ROUND_SECONDS = 3
LINK_REPORT_SECONDS = 1
# A connector-server that has been silent for this long counts as gone.
LINK_REPORT_LIFE_SECONDS = 5


class WatchNeed(Model):
    """A cache's request for a watch. Repeating it renews the watch and fetches a `WatchReport`."""

    cluster: str
    group: str
    version: str
    plural: str
    labels: str = ""
    by: str = ""
    """A name under which the need can be withdrawn."""
    withdrawn: bool = False
    """If nobody else needs the resource, its watch stops and its messages are purged."""


class WatchReport(Model):
    """The watcher's answer to a `WatchNeed`: how current its stream of that resource is."""

    epoch: str = ""
    """Changes whenever the watcher has had to rebuild its picture of the stream."""
    stream_created: str = ""
    listed: bool = False
    sequence: int = 0
    """Everything that the watcher has heard is in the stream at or before this sequence."""
    listed_seconds_ago: float = 0
    """When the last complete list began."""
    heard_seconds_ago: float = 0
    error: str | None = None


WatchKey = tuple[str, ...]
"""A `WatchNeed`'s cluster, group, version, plural, labels and `by`. A request for heartbeats lists these."""


class Beat(NamedTuple):
    """The part of a `WatchReport` that matters while a watch is listed and has no error.

    The reply to a request for heartbeats pairs places in that request with beats, or with null for "ask".
    """

    epoch: str
    sequence: int
    listed_seconds_ago: float
    heard_seconds_ago: float


class Route(Model):
    """Where the gateway finds one sandbox."""

    id: str
    state: str
    version: int = 0
    """The resourceVersion of the Sandbox when the route last changed."""
    cluster: str = ""
    namespace: str = ""
    name: str = ""
    ip: str | None = None
    connector: bool | None = None
    """Whether that address holds only inside its cluster, which is reached through a connector."""
    pod_uid: str | None = None
    owner: str | None = None
    complete_for: str | None = None
    """On a shard's marker: the selector of the namespaces whose routes it follows."""
    agent: bool | None = None
    """Whether its Pod runs the agent, which can say whose address this is."""
    firewall: bool | None = None
    """Whether its Pod runs the firewall, whose ports are not the sandbox's."""
    previews: str | None = None
    expose_localhost_ports: bool | None = None
    mask_request_host: str | None = None
    https_ports: list[int] | None = None
    token_generation: str | None = None
    """Set once its first tokens have been revoked."""
    auto_resume: bool | None = None
    pauses_when_idle: bool | None = None


class InitNeed(Model):
    """A gateway's request that a claimer initialise a restarted agent again. An `InitReply` follows."""

    sandbox: str
    ticket_for: str | None = None
    """Asks instead for a ticket to the tunnel of the agent that has this boot."""


class InitReply(Reply):
    ticket: str | None = Field(default=None, repr=False)


class WakeNeed(Model):
    """A gateway's request that a claimer resume a sandbox. A `WakeReply` follows within a round."""

    sandbox: str
    token_generation: str = ""
    """Of the tokens by which the gateway has admitted its callers."""
    is_sent: bool = False
    """A request is in the Pod already, and would be lost with it."""
    has_begun: bool = False
    """An earlier round has seen the resume, so a failure since is its outcome."""


class WakeReply(Reply):
    """With neither an error nor `waits_for`, the sandbox runs."""

    waits_for: str | None = None
    has_begun: bool = False


class FailedRequest(Model):
    """A gateway's word that it could not take an owner's request to its sandbox."""

    sandbox: str
    problem: str
    lacks_route: bool = False


class UptimeQuestion(Model):
    """Answered by each gateway that has served for this long without a break."""

    seconds: float


class ReportedLink(Model):
    cluster: str
    certificate: str
    """The fingerprint of the connector's certificate."""
    draining: bool = False
    """It has been replaced, and only finishes its streams."""


class LinkReport(Model):
    """All the links that one connector-server offers. It replaces that instance's last report.

    One goes out every `LINK_REPORT_SECONDS` and after each change. The last, when the server stops, is empty.
    """

    instance: str
    address: str = ""
    """Where the other replicas reach its proxy port."""
    draining: bool = False
    links: list[ReportedLink] = Field(default_factory=list)
    """A link that drains is listed only while its member has another."""


class CacheStatus(Model):
    cluster: str
    resource: str
    fresh: bool
    objects: int
    heartbeat_seconds_ago: float | None = None
    heard_seconds_ago: float | None = None
    problem: str | None = None


class Retry(Model):
    """A key whose reconcile failed."""

    controller: str | None = None
    """None for a service's unnamed reconciler."""
    key: tuple[str, str, str]
    attempts: int
    error: str
    due: float


NetworkState = Literal["enforced", "overdue", "pending", "unconfined", "unverified", "accepted"]


class NetworkStatus(Model):
    """The namespaces of one cluster about whose NetworkPolicy the canary knows the same."""

    cluster: str
    state: NetworkState
    count: int = 0
    namespaces: list[str] = Field(default_factory=list)
    """The first few."""
    message: str = ""
    """About the first."""


class ServiceStatus(Model):
    """One replica's answer to `sandfleet status`."""

    service: str
    instance: str
    version: str
    waiting_for: list[str] = Field(default_factory=list)
    """Empty when the instance is ready."""
    leader: bool | None = None
    """Missing for a service whose replicas are all active."""
    shard: str | None = None
    caches: list[CacheStatus] = Field(default_factory=list)
    queued: int = 0
    """Keys to reconcile, or claims that wait."""
    retry_backlog: int = 0
    retries: list[Retry] = Field(default_factory=list)
    """The first few of the backlog."""
    signing_keys: dict[str, str] = Field(default_factory=dict)
    """A fingerprint for each key's id."""
    failing_writes: list[str] = Field(default_factory=list)
    """The last error of each stream that has taken none of its latest writes."""
    networks: list[NetworkStatus] = Field(default_factory=list)
    """Only from a pod keeper."""
