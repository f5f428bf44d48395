"""What the sharder and the replicas of a shard tell each other. Not part of the contract."""

from pydantic import Field

from sandfleet.messages.base import Model
from sandfleet.messages.subjects import INTERNAL, token

REPORTS = f"{INTERNAL}.shards.report"
WAKES = f"{INTERNAL}.shards.wake"
REPLICA_PUBLISHES = (f"{REPORTS}.>",)
REPLICA_SUBSCRIBES = (f"{WAKES}.>",)
REPORT_SECONDS = 2


class RelatedResources(Model):
    api_groups: list[str] = Field(default_factory=list)
    """Empty text is the core group. * is every group."""
    resources: list[str] = Field(default_factory=list)
    """Plurals. * is every resource."""


class Limit(Model):
    """Restricts a shard to the objects that match a selector."""

    resources: list[RelatedResources] = Field(default_factory=list)
    """With none, the limit is on every resource."""
    selector: str = ""
    """In kubectl's syntax."""


class ShardSpec(Model):
    """The objects that one shard sees, and its leader lock."""

    shard: str
    """The name of the ShardingConfig that it comes from."""
    hash: str
    """Covers every other field."""
    limits: list[Limit] = Field(default_factory=list)
    lock: str | None = None
    """The operator's leader lock, which each shard has its own copy of."""


class Report(Model):
    """A replica's regular request to the sharder. The reply is an `Order`."""

    namespace: str
    """Where its ShardingConfig is."""
    member: str
    """The replica's name: that of its Pod, or `<config>-<ordinal>`."""
    incarnation: str
    """Changes whenever the replica has forgotten its spec."""
    pod_uid: str | None = None
    config: str | None = None
    """With `ordinal`, this places a replica that has no Pod."""
    ordinal: int | None = None
    service: str | None = None
    """Set by our own services, which change their spec as they run."""
    expected_hash: str | None = None
    """Of the last spec that it received."""
    current: ShardSpec | None = None
    """The spec that it enforces."""
    unload_reason: str | None = None
    """Why the two differ."""
    identity: str | None = None
    """The name under which it competes for the shard's lock."""
    all_active: bool | None = None
    """Its service has no leader, and lets shards overlap."""
    leaving: bool = False
    """It has stopped all work, and is about to exit."""


class Order(Model):
    """The sharder's reply to a `Report`: the spec that the replica must enforce."""

    spec: ShardSpec | None = None
    """Without one, the replica stays as it is."""
    reason: str | None = None
    """Why it has none to give."""
    refused: bool = False
    """The report was not taken in, so waiting will not help."""


def replica_tokens(namespace: str, replica: str) -> str:
    return f"{token(namespace)}.{token(replica)}"


def shard_lock(lock: str, shard: str) -> str:
    return f"{lock}---{shard}"


def service_lock(service: str) -> str:
    return f"sandfleet-{service}"
