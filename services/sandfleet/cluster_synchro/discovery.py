"""What a cluster serves."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from sandfleet.inventory.model import ResourceType
from sandfleet.kube import Denied, Json, Kube, Resource, Unavailable
from sandfleet.kube.client import LIST_TIMEOUT, PAGE_SIZE
from sandfleet.kube.resource import CRDS
from sandfleet.runtime.tasks import for_each

# A change to a CRD's columns does not show in discovery.
CRD_CHECK_SECONDS = 60
CRDS_AT_ONCE = 8

_AGGREGATED = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"
_METADATA = "application/json;g=meta.k8s.io;v=v1;as=PartialObjectMetadataList"


@dataclass(frozen=True)
class Definition:
    """Of a CRD."""

    revision: tuple[str, int]
    columns: dict[str, tuple[Json, ...]] = field(default_factory=dict)
    """For each version that it serves. Empty for a CRD that is of no interest."""


@dataclass
class Offer:
    """One resource, in all of its versions."""

    versions: list[ResourceType] = field(default_factory=list)
    """The preferred one first."""
    unwatchable: list[ResourceType] = field(default_factory=list)
    has_crd: bool = False


@dataclass
class Discovery:
    """A cluster's API groups, resources and CRDs at one moment."""

    groups: dict[str, dict[str, Offer]]
    stale_groups: set[str]
    """Their aggregated server does not answer, so they may have more than is shown."""
    definitions: dict[str, Definition] | None
    """None if we may not read CRDs."""

    def type_of(self, resource: Resource) -> ResourceType | None:
        offer = self.groups.get(resource.group, {}).get(resource.plural, Offer())
        return next((type_ for type_ in offer.versions if type_.resource == resource), None)

    def may_be_hiding(self, resource: Resource) -> bool:
        """A server that has just started lists its CRDs' resources late."""
        definition = (self.definitions or {}).get(str(resource))
        is_defined = definition is not None and resource.version in definition.columns
        return self.type_of(resource) is None and (is_defined or resource.group in self.stale_groups)


def read_discovery(groups: list[Json], definitions: dict[str, Definition] | None) -> Discovery:
    """From the items of aggregated discovery."""
    found = Discovery({}, set(), definitions)
    for group in groups:
        name = group.get("metadata", {}).get("name", "")
        offers = found.groups.setdefault(name, {})
        for version in group.get("versions", ()):
            if version.get("freshness") == "Stale":
                found.stale_groups.add(name)
            for served in version.get("resources", ()):
                if not (kind := served.get("responseKind", {}).get("kind")):
                    continue  # It stands only for its subresources.
                resource = Resource(name, version["version"], served["resource"])
                definition = (definitions or {}).get(str(resource))
                type_ = ResourceType(
                    resource=resource,
                    kind=kind,
                    singular=served.get("singularResource") or kind.lower(),
                    namespaced=served.get("scope") == "Namespaced",
                    short_names=tuple(served.get("shortNames", ())),
                    categories=tuple(served.get("categories", ())),
                    custom=definition is not None or ("." in name and not name.endswith(".k8s.io")),
                    columns=definition.columns.get(resource.version, ()) if definition else (),
                )
                offer = offers.setdefault(resource.plural, Offer(has_crd=definition is not None))
                is_watchable = {"list", "watch"} <= set(served.get("verbs", ()))
                (offer.versions if is_watchable else offer.unwatchable).append(type_)
    return found


class Discoverer:
    """Reads a cluster's `Discovery`."""

    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._groups: list[Json] = []
        self._definitions: dict[str, Definition] | None = None
        self._checked_at = 0.0
        self._latest = read_discovery([], None)

    def invalidate(self) -> None:
        """Makes the next look a thorough one."""
        self._groups = []

    async def look(self, is_of_interest: Callable[[str], bool]) -> Discovery:
        """Only the CRDs of groups that are of interest are read whole."""
        groups: list[Json] = []
        for path in ("/api", "/apis"):
            answer = await self._kube.call("GET", path, accept=_AGGREGATED)
            if answer.get("kind") != "APIGroupDiscoveryList":
                raise Unavailable("it has no aggregated discovery, which needs Kubernetes 1.30 or newer", 406)
            groups += answer.get("items") or []
        if groups != self._groups or time.monotonic() - self._checked_at > CRD_CHECK_SECONDS:
            try:
                self._definitions = await self._read_definitions(is_of_interest)
            except Denied:
                self._definitions = None
            self._latest = read_discovery(groups, self._definitions)
            self._groups, self._checked_at = groups, time.monotonic()
        return self._latest

    async def _read_definitions(self, is_of_interest: Callable[[str], bool]) -> dict[str, Definition]:
        definitions: dict[str, Definition] = {}
        query = {"limit": str(PAGE_SIZE), "continue": ""}
        while True:
            page = await self._kube.call(
                "GET", CRDS.path(), query=query, accept=_METADATA, timeout=LIST_TIMEOUT
            )
            for meta in (item["metadata"] for item in page.get("items") or ()):
                definitions[meta["name"]] = Definition((meta["uid"], meta.get("generation", 0)))
            query["continue"] = page["metadata"].get("continue", "")
            if not query["continue"]:
                break

        async def fill_in(name: str) -> None:
            known = (self._definitions or {}).get(name)
            if known and known.columns and known.revision == definitions[name].revision:
                definitions[name] = known
            elif crd := await self._kube.get(CRDS, "", name):
                served = (version for version in crd["spec"]["versions"] if version["served"])
                columns = {v["name"]: tuple(v.get("additionalPrinterColumns", ())) for v in served}
                definitions[name] = Definition(definitions[name].revision, columns)

        wanted = [name for name in definitions if is_of_interest(name.partition(".")[2])]
        await for_each(wanted, fill_in, at_once=CRDS_AT_ONCE)
        return definitions
