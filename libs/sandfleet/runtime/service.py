"""How a service declares itself: its settings, its work, and the rights that it needs."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from importlib.metadata import entry_points
from operator import attrgetter
from typing import Any, Literal

from sandfleet.bus.permissions import owning, reading
from sandfleet.kube import Json, Resource
from sandfleet.kube.resource import CONFIG_MAPS, LEASES, SECRETS
from sandfleet.messages import shards, subjects
from sandfleet.resources.keys.secret_access import MEMBER_SECRETS_ROLE
from sandfleet.resources.names import PEDIA_CLUSTERS
from sandfleet.resources.sharding.ledger import NAME as LEDGER_NAME
from sandfleet.runtime.rbac import Rule, binding_secrets_role
from sandfleet.runtime.settings import Settings

ENTRY_POINT_GROUP = "sandfleet.services"


@dataclass(frozen=True, kw_only=True)
class Service:
    """A service's declaration, from which its rights in Kubernetes and in NATS follow."""

    name: str
    summary: str
    settings: type[Settings]
    run: Callable[[Any], Awaitable[None]]
    """Takes a `Runtime` with these settings and runs until cancelled."""
    rules: tuple[Rule, ...] = ()
    """With none, the service gets no Kubernetes credentials."""
    system_rights: tuple[Rule, ...] = ()
    """In the system namespace alone."""
    secret_verbs: tuple[str, ...] = ()
    """On Secrets, in each namespace where `NamespacedSecrets` asks for them."""
    secret_roles: tuple[str, ...] = ()
    """The Roles of `NamedSecrets` to which it is bound."""
    elected: bool = False
    sharded_by: Literal["namespace", "cluster"] | None = None
    """Its settings are then `ShardSettings` or `ClusterShardSettings`."""
    serves_hosts: bool = False
    """Its caches and reconcilers also cover the members that host sandboxes. See `Runtime.hosts`."""
    host_probe_seconds: float = 2
    probes_idle_hosts: bool = True
    """False if a member's health matters only to its calls. It then seldom probes an idle one."""
    event_source: str = ""
    """The component that its Kubernetes Events name. By default `sandfleet-` and the service's name."""
    caches: tuple[Resource, ...] = ()
    watcher_needs: tuple[Resource, ...] = ()
    """Those of its caches that the watcher may read only where this service is deployed."""
    reconciles: bool = False
    publishes: tuple[str, ...] = ()
    subscribes: tuple[str, ...] = ()

    @property
    def module(self) -> str:
        return f"sandfleet.{self.name.replace('-', '_')}"

    @property
    def inbox_prefix(self) -> str:
        return f"_INBOX.{self.name}"

    @property
    def all_caches(self) -> tuple[Resource, ...]:
        return (*self.caches, PEDIA_CLUSTERS) if self.serves_hosts else self.caches

    @property
    def lock(self) -> str:
        return shards.service_lock(self.name)

    @property
    def retry_stream(self) -> str:
        return f"SANDFLEET_RETRIES_{self.name}"

    @property
    def retry_subjects(self) -> str:
        return f"{subjects.INTERNAL}.retry.{self.name}"

    def cluster_rules(self) -> list[Json]:
        of_hosts = [Rule(PEDIA_CLUSTERS, ("get",))] if self.serves_hosts else []
        binding = binding_secrets_role(self.name) if self.secret_verbs else ()
        return [rule.rbac() for rule in (*self.rules, *of_hosts, *binding)]

    def secret_rules(self) -> list[Json]:
        """Of the ClusterRole that it binds by itself."""
        return [Rule(SECRETS, self.secret_verbs).rbac()] if self.secret_verbs else []

    def system_roles(self) -> list[str]:
        return [*self.secret_roles, *([MEMBER_SECRETS_ROLE] if self.serves_hosts else [])]

    def watcher_rules(self) -> list[Json]:
        """What the watcher must be granted in the hub, on top of its own rules, to serve this service."""
        return [Rule(resource, ("list", "watch")).rbac() for resource in self.watcher_needs]

    def system_rules(self) -> list[Json]:
        """Rights in the system namespace alone."""
        declared = [rule.rbac() for rule in self.system_rights]
        if not self.elected:
            return declared
        # Shards' Leases are named for ShardingConfigs, which no rule can foresee.
        own = {} if self.sharded_by else {"resourceNames": [self.lock]}
        declared += [Rule(LEASES, ("get", "patch")).rbac() | own, Rule(LEASES, ("create",)).rbac()]
        if self.sharded_by == "namespace":
            declared.append(Rule(CONFIG_MAPS, ("get",)).rbac() | {"resourceNames": [LEDGER_NAME]})
        return declared

    def nats_permissions(self) -> Json:
        publish = ["_INBOX.>", f"{subjects.EVENTS}.*.{self.name}.*", *self.publishes]
        subscribe = [f"{self.inbox_prefix}.>", subjects.STATUS, *self.subscribes]
        for resource in self.all_caches:
            # Streams are named for clusters, and a wildcard cannot stand for part of a token.
            kind = subjects.resource_tokens(resource.group, resource.version, resource.plural)
            publish += [f"{subjects.WATCH}.*.{kind}", *reading("*", f"{subjects.OBJECTS}.*.{kind}.>")]
        if self.all_caches:
            publish.append(subjects.HEARTBEATS)
        if self.reconciles:
            publish += [f"{self.retry_subjects}.>", self.retry_subjects, *owning(self.retry_stream)]
            subscribe.append(self.retry_subjects)
        if self.sharded_by == "namespace":
            publish += shards.REPLICA_PUBLISHES
            subscribe += shards.REPLICA_SUBSCRIBES
        return {
            "publish": {"allow": sorted(set(publish))},
            "subscribe": {"allow": subscribe},
        }


class Sidecar(Service):
    """A service in someone else's pod. It starts without NATS, and takes no part in `sandfleet status`."""

    def nats_permissions(self) -> Json:
        return {
            "publish": {"allow": list(self.publishes)},
            "subscribe": {"allow": [f"{self.inbox_prefix}.>", *self.subscribes]},
        }


def load_services() -> dict[str, Service]:
    """Every installed service, by name."""
    return {
        point.name: point.load()
        for point in sorted(entry_points(group=ENTRY_POINT_GROUP), key=attrgetter("name"))
    }
