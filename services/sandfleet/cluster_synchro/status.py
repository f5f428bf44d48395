"""A PediaCluster's status. Pure."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from sandfleet.cluster_synchro.negotiation import Unmet
from sandfleet.inventory.model import ResourceType
from sandfleet.kube import Json, Resource
from sandfleet.messages.base import format_time
from sandfleet.resources import conditions
from sandfleet.resources.declared import Declared
from sandfleet.resources.fleet.members import ABANDON_ANNOTATION, LINKED_CONDITION
from sandfleet.runtime.clusters.link_watch import NO_LINK

LAG_STEP_SECONDS = 5
MAX_UNMET = 100
# With a thousand failing resources, the object still fits.
MAX_RESOURCE_MESSAGE_CHARS = 300


class Verdict(NamedTuple):
    """The status, reason and message of one condition."""

    holds: bool | None
    reason: str
    message: str = ""


VALIDATED = Verdict(True, "Validated")
RUNNING = Verdict(True, "Running")
HEALTHY = Verdict(True, "Healthy")
WAIT_INIT = Verdict(False, "WaitInit", "the first probe has not ended yet")
SHUT_DOWN = Verdict(False, "Shutdown", "cluster-synchro has stopped")
LINKS_UNKNOWN = Verdict(None, "WaitInit", "the connector-servers have yet to report")
NOT_MONITORED = Verdict(None, "MonitorStop", "it is not being probed")


@dataclass(frozen=True)
class ResourceState:
    """How far one resource is synced."""

    type: ResourceType
    status: str
    reason: str | None = None
    message: str | None = None
    initial: bool = False
    lag_seconds: float | None = None


@dataclass(kw_only=True)
class Findings:
    """All that a PediaCluster's status is made from."""

    validated: Verdict = VALIDATED
    running: Verdict = WAIT_INIT
    healthy: Verdict = NOT_MONITORED
    apiserver: str | None = None
    version: str | None = None
    connection_revision: str | None = None
    sharding_name: str | None = None
    resources: list[ResourceState] = field(default_factory=list)
    unmet: list[Unmet] = field(default_factory=list)
    ignored: tuple[str, ...] = ()
    draining: str | None = None
    """What it is still served for."""
    links: list[str] | None = None
    """The certificate's fingerprint for each link. None without a connector."""
    working_links: int = 0
    """How many of those take new connections."""
    are_links_known: bool = True

    @property
    def linked(self) -> Verdict | None:
        if self.links is None:
            return None
        if count := self.working_links:
            return Verdict(True, "Linked", f"its connector has {count} link{'s' * (count > 1)} to the hub")
        return Verdict(False, "NoLink", NO_LINK) if self.are_links_known else LINKS_UNKNOWN

    @property
    def verdicts(self) -> dict[str, Verdict]:
        """Those of which Ready is made, each before those that it causes."""
        linked = {LINKED_CONDITION: self.linked} if self.linked else {}
        return {
            "Validated": self.validated,
            **linked,
            "SynchroRunning": self.running,
            "ClusterHealthy": self.healthy,
        }

    @property
    def ready(self) -> Verdict:
        for type_, verdict in self.verdicts.items():
            if not verdict.holds:
                return Verdict(False, "NotReady", f"{type_} is {verdict.reason}: {verdict.message}")
        return Verdict(True, "Ready")

    @property
    def synced(self) -> Verdict:
        if not self.ready.holds:
            return self.ready
        if self.unmet:
            return Verdict(False, "UnknownResources", "; ".join(unmet.message for unmet in self.unmet))
        if failing := [state for state in self.resources if state.status == "Error"]:
            by_cause: dict[str | None, list[str]] = {}
            for state in failing:
                by_cause.setdefault(state.message, []).append(str(state.type.resource))
            causes = (f"{_some(resources)}: {cause}" for cause, resources in by_cause.items())
            return Verdict(False, "SyncFailed", "; ".join(causes))
        if behind := [state for state in self.resources if state.status != "Syncing" or state.initial]:
            return Verdict(False, "Listing", f"waiting for {_some([str(s.type.resource) for s in behind])}")
        return Verdict(True, "Synced")


def status_patch(cluster: Declared, found: Findings, now: float) -> Json | None:
    """None if the status already says this."""
    old, verdicts = cluster.status, found.verdicts | {"Ready": found.ready, "ResourcesSynced": found.synced}
    listed = [conditions.condition(old, type_, *verdict, now) for type_, verdict in verdicts.items()]
    if found.draining:
        advice = f"to stop waiting, annotate the PediaCluster {ABANDON_ANNOTATION}=true"
        message = f"waiting for {found.draining}; {advice}"
        listed.append(conditions.condition(old, "Draining", True, "InUse", message, now))
    listed += conditions.ignored_fields_conditions(old, found.ignored, now)
    patch = {
        "observedGeneration": cluster.generation,
        "apiserver": found.apiserver,
        "version": found.version,
        "connectionRevision": found.connection_revision,
        "shardingName": found.sharding_name,
        "connector": None
        if found.links is None
        else {"links": found.working_links, "certificates": sorted(set(found.links))},
        "conditions": [condition | {"observedGeneration": cluster.generation} for condition in listed],
        "syncResources": _groups(old, found, now) or None,
    }
    return None if all(old.get(name) == value for name, value in patch.items()) else patch


def types_in(status: Json) -> dict[Resource, ResourceType]:
    """As far as a status tells them, for when the database has lost them."""
    types = (
        ResourceType(
            resource=Resource(group, condition["version"], resource["name"]),
            kind=resource["kind"],
            singular=resource["kind"].lower(),
            namespaced=resource["namespaced"],
        )
        for group, resource, condition in _entries(status)
        if condition["version"]
    )
    return {type_.resource: type_ for type_ in types}


def lag_step(seconds: float) -> int:
    """Coarse, so that a cluster that is away costs ever fewer writes."""
    if seconds < LAG_STEP_SECONDS:
        return 0
    return LAG_STEP_SECONDS << int(math.log2(seconds / LAG_STEP_SECONDS))


def _some(resources: list[str]) -> str:
    return resources[0] + (f" and {len(resources) - 1} more" if len(resources) > 1 else "")


def _entries(status: Json) -> Iterator[tuple[str, Json, Json]]:
    for group in status.get("syncResources", ()):
        for resource in group["resources"]:
            for condition in resource["syncConditions"]:
                yield group["group"], resource, condition


def _groups(old: Json, found: Findings, now: float) -> list[Json]:
    before = {(group, r["name"], condition["version"]): condition for group, r, condition in _entries(old)}
    groups: dict[str, dict[str, Json]] = {}

    def add(place: tuple[str, str, str], kind: str, namespaced: bool, **fields: object) -> None:
        (group, name, version), earlier = place, before.get(place, {})
        since = (
            earlier["lastTransitionTime"] if earlier.get("status") == fields["status"] else format_time(now)
        )
        entry = {"name": name, "kind": kind, "namespaced": namespaced, "syncConditions": []}
        condition = {"version": version, **fields, "lastTransitionTime": since}
        groups.setdefault(group, {}).setdefault(name, entry)["syncConditions"].append(
            {name: value for name, value in condition.items() if value is not None}
        )

    for state in sorted(found.resources, key=lambda state: state.type.resource.version):
        resource = state.type.resource
        add(
            (resource.group, resource.plural, resource.version),
            state.type.kind,
            state.type.namespaced,
            status=state.status,
            reason=state.reason,
            message=state.message and state.message[:MAX_RESOURCE_MESSAGE_CHARS],
            initialListPhase=state.initial,
            lagSeconds=None if state.lag_seconds is None else lag_step(state.lag_seconds),
        )
    for unmet in found.unmet[:MAX_UNMET]:
        add(
            (unmet.group, unmet.name, ""),
            "",
            False,
            status="Error",
            reason=unmet.reason,
            message=unmet.message,
        )
    return [
        {"group": group, "resources": [resources[name] for name in sorted(resources)]}
        for group, resources in sorted(groups.items())
    ]
