"""How a service declares itself: its settings, its work, and the rights that it needs."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

from sandfleet.kube import Json, Resource
from sandfleet.kube.resource import LEASES
from sandfleet.messages import subjects

if TYPE_CHECKING:
    from sandfleet.runtime.settings import Settings

ENTRY_POINT_GROUP = "sandfleet.services"


@dataclass(frozen=True)
class Rule:
    resource: Resource
    verbs: tuple[str, ...]
    subresource: str = ""
    names: tuple[str, ...] = ()

    def rbac(self) -> Json:
        name = f"{self.resource.plural}/{self.subresource}".rstrip("/")
        rule = {"apiGroups": [self.resource.group], "resources": [name], "verbs": list(self.verbs)}
        return rule | ({"resourceNames": list(self.names)} if self.names else {})


@dataclass(frozen=True, kw_only=True)
class Service:
    name: str
    summary: str
    settings: "type[Settings]"
    run: Callable[[Any], Awaitable[None]]
    """Takes a `Runtime` with these settings and runs until cancelled."""
    rules: tuple[Rule, ...] = ()
    """With none, the service gets no Kubernetes credentials."""
    system_rights: tuple[Rule, ...] = ()
    """In the system namespace alone."""
    elected: bool = False
    caches: tuple[Resource, ...] = ()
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
    def retry_stream(self) -> str:
        return f"SANDFLEET_RETRIES_{self.name}"

    @property
    def retry_subjects(self) -> str:
        return f"{subjects.INTERNAL}.retry.{self.name}"

    def cluster_rules(self) -> list[Json]:
        return [rule.rbac() for rule in self.rules]

    def system_rules(self) -> list[Json]:
        """Rights in the system namespace alone."""
        declared = [rule.rbac() for rule in self.system_rights]
        if not self.elected:
            return declared
        own_lease = Rule(LEASES, ("get", "patch")).rbac() | {"resourceNames": [f"sandfleet-{self.name}"]}
        return [*declared, own_lease, Rule(LEASES, ("create",)).rbac()]

    def nats_permissions(self) -> Json:
        publish = ["_INBOX.>", f"{subjects.EVENTS}.*.{self.name}.*", *self.publishes]
        for resource in self.caches:
            # Streams are named for clusters, and a wildcard cannot stand for part of a token.
            kind = subjects.resource_tokens(resource.group, resource.version, resource.plural)
            publish += [f"{subjects.WATCH}.*.{kind}", *reading("*", f"{subjects.OBJECTS}.*.{kind}.>")]
        if self.reconciles:
            publish += [f"{self.retry_subjects}.>", *owning(self.retry_stream)]
        # Not allow_responses: with it, NATS 2.9 scans all reply subjects so far on each delivery.
        return {
            "publish": {"allow": sorted(set(publish))},
            "subscribe": {"allow": [f"{self.inbox_prefix}.>", subjects.STATUS, *self.subscribes]},
        }


def reading(stream: str, subject_filter: str) -> tuple[str, ...]:
    """What a `Feed` of that filter publishes to."""
    return (
        f"$JS.API.STREAM.INFO.{stream}",
        f"$JS.API.CONSUMER.CREATE.{stream}.*.{subject_filter}",
        *(f"$JS.API.CONSUMER.{verb}.{stream}.*" for verb in ("INFO", "MSG.NEXT", "DELETE")),
    )


def owning(stream: str) -> tuple[str, ...]:
    """What the service that creates, reads and prunes a stream publishes to."""
    return (
        *reading(stream, ">"),
        *(f"$JS.API.STREAM.{verb}.{stream}" for verb in ("CREATE", "UPDATE", "PURGE", "MSG.GET")),
        f"$JS.API.CONSUMER.DURABLE.CREATE.{stream}.*",
        f"$JS.API.CONSUMER.NAMES.{stream}",
        f"$JS.ACK.{stream}.>",
        f"$JS.ACK.*.*.{stream}.>",
    )


def service_names() -> list[str]:
    return sorted(entry_points(group=ENTRY_POINT_GROUP).names)


def load_service(name: str) -> Service:
    service: Service = entry_points(group=ENTRY_POINT_GROUP)[name].load()
    return service


def load_services() -> dict[str, Service]:
    return {name: load_service(name) for name in service_names()}
