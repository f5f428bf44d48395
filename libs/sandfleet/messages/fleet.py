"""What the administrator's client makes of the fleet's state."""

from sandfleet.messages.base import Model


class ClusterInfo(Model):
    """The hub, or a member as `sandfleet clusters list` shows it."""

    name: str
    ready: bool
    version: str | None = None
    links: int | None = None
    """Of its connector, if it has one."""
    resources: int | None = None
    resources_synced: int | None = None
    lag_seconds: int | None = None
    problem: str | None = None


class ReplicaInfo(Model):
    """One replica of a service."""

    service: str
    instance: str
    version: str
    role: str
    """leader, standby or active."""
    shard: str | None = None
    ready: bool
    cached_objects: int
    queued: int
    retries: int
    problems: list[str]


class OffloadingInfo(Model):
    """A namespace that is offloaded to members."""

    namespace: str
    phase: str
    strategy: str
    remote_namespace: str | None = None
    clusters: list[str]
    problems: list[str]


class FleetStatus(Model):
    """The clusters, the replicas that answer, and the offloaded namespaces."""

    clusters: list[ClusterInfo]
    replicas: list[ReplicaInfo]
    absent: list[str]
    """The services that claims need, and of which no replica answers."""
    offloadings: list[OffloadingInfo]
