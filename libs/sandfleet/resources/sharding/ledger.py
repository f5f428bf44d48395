"""The sharder's record of one namespace's shards, and of what each replica may be enforcing.

It is a ConfigMap, because a silent replica must still count as an owner after NATS has lost its data.
"""

from pydantic import Field

from sandfleet.kube import Json
from sandfleet.messages.base import Model
from sandfleet.messages.shards import ShardSpec

NAME = "sandfleet-shards"
# On the ConfigMap: the namespace of its ShardingConfigs.
LABEL = "sandfleet.io/shards-of"
KEY = "ledger.json"


def ledger_name(namespace: str, system_namespace: str) -> str:
    return NAME if namespace == system_namespace else f"{NAME}-{namespace}"


class Shard(Model):
    """A shard that the sharder has accepted."""

    spec: ShardSpec
    operator: str
    """Shards of one operator must not overlap."""
    pods: str | None = None
    """Their selector, if it has pods."""
    ordinals: list[int] | None = None
    """Those of a root's replicas that are its own."""


class Entry(Model):
    """What the sharder knows of one replica. `member` is the replica's name."""

    member: str
    operator: str
    pod_uid: str | None = None
    service: str | None = None
    config: str | None = None
    ordinal: int | None = None
    identity: str | None = None
    all_active: bool | None = None
    granted: ShardSpec | None = None
    """The last that it may have been sent."""
    granted_at: float = 0
    former_hash: str | None = None
    """Of the grant before that, until it has let go of it."""
    current: ShardSpec | None = None
    """What it last said that it enforces."""
    revoked: bool = False
    """It has been silent, and may not start to lead."""

    def may_lead_with(self, spec: ShardSpec) -> bool:
        return not self.revoked and spec.hash in (self.granted and self.granted.hash, self.former_hash)


class Ledger(Model):
    accepted: dict[str, list[Shard]] = Field(default_factory=dict)
    """By ShardingConfig: the shards that it gave when it was last valid."""
    entries: dict[str, Entry] = Field(default_factory=dict)
    """By Pod UID, or else by incarnation."""
    sharded_services: list[str] = Field(default_factory=list)
    """A replica of one of these that has no --sharding-config may not start to lead."""

    @classmethod
    def of(cls, config_map: Json | None) -> "Ledger":
        """Raises `ValueError` if somebody has damaged it."""
        return cls.model_validate_json(config_map.get("data", {}).get(KEY, "")) if config_map else cls()
