"""The catalog, arranged for requests and kept fresh."""

import asyncio
import math
import re
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence

from sandfleet.inventory.model import Catalog, InventoryError, Source
from sandfleet.inventory.query import Operator
from sandfleet.kube import Resource
from sandfleet.search.grants import EVERYTHING, Grant
from sandfleet.search.options import Choice
from sandfleet.search.status import NotInCatalog, quoted

MAX_AGE_SECONDS = 0.25

_VERSION = re.compile(r"v([0-9]{1,9})(?:(alpha|beta)([0-9]{1,9}))?")


class Fleet:
    """One reading of the catalog, indexed by resource."""

    def __init__(self, catalog: Catalog, grant: Grant = EVERYTHING) -> None:
        self.grant = grant
        self.head = catalog.head
        self.clusters = catalog.clusters
        self.sources = catalog.sources
        self._by_resource: dict[Resource, list[Source]] = defaultdict(list)
        self._versions: dict[tuple[str, str], dict[str, list[str]]] = defaultdict(dict)
        for source in catalog.sources:
            resource = source.type.resource
            self._by_resource[resource].append(source)
            self._versions[resource.group, resource.plural].setdefault(source.cluster, []).append(
                resource.version
            )

    def within(self, grant: Grant) -> "Fleet":
        """As if there were no other clusters, and no resources without namespaces where it has only some."""
        if grant.is_everything:
            return self
        clusters = {name: record for name, record in self.clusters.items() if grant.reaches(name)}
        whole = {name for name in clusters if grant.namespaces_in(name) is None}
        sources = [s for s in self.sources if s.cluster in (clusters if s.type.namespaced else whole)]
        return Fleet(Catalog(clusters, sources, self.head), grant)

    def granted(self, clusters: Iterable[str]) -> dict[str, frozenset[str]]:
        """Of those clusters that may not be read whole, the namespaces that may."""
        found = (
            {} if self.grant.is_everything else {name: self.grant.namespaces_in(name) for name in clusters}
        )
        return {name: namespaces for name, namespaces in found.items() if namespaces is not None}

    def sources_of(self, resource: Resource) -> list[Source]:
        return self._by_resource.get(resource, [])

    def versions_of(self, resource: Resource) -> dict[str, list[str]]:
        """By cluster, every version in which it is synced."""
        return self._versions.get((resource.group, resource.plural), {})

    def choose(self, choices: Sequence[Choice]) -> set[str]:
        """The clusters that are left. A name that is not registered is refused, also after `notin`."""
        chosen = set(self.clusters)
        for operator, names in choices:
            for name in names:
                if name not in self.clusters:
                    raise NotInCatalog(400, f"there is no cluster named {quoted(name)}")
            chosen = chosen.intersection(names) if operator is Operator.IN else chosen.difference(names)
        return chosen


class FleetCache:
    def __init__(self, read: Callable[[], Awaitable[Catalog]]) -> None:
        self._read = read
        self._latest: Fleet | str = "the inventory has not been read yet"
        self._read_at = -math.inf
        self._reading = asyncio.Lock()

    async def get(self, max_age: float = MAX_AGE_SECONDS) -> Fleet:
        """All who wait share the next read, and its failure."""
        oldest = time.monotonic() - max_age
        if self._read_at < oldest:
            async with self._reading:
                if self._read_at < oldest:
                    started = time.monotonic()
                    try:
                        self._latest = Fleet(await self._read())
                    except InventoryError as error:
                        self._latest = str(error)
                    self._read_at = started
        if isinstance(self._latest, str):
            raise InventoryError(self._latest)
        return self._latest


def version_rank(version: str) -> tuple[int, int, int, str]:
    """Sorts as Kubernetes prefers: v2, v1, v1beta2, v1beta1, v1alpha1, then other names."""
    if not (parts := _VERSION.fullmatch(version)):
        return 3, 0, 0, version
    return (None, "beta", "alpha").index(parts[2]), -int(parts[1]), -int(parts[3] or 0), version
