"""What a watch asks for. Each option is honoured or refused."""

import random
from collections.abc import Mapping
from dataclasses import dataclass, replace

from sandfleet.inventory.matching import object_passes
from sandfleet.inventory.query import Operator, Query
from sandfleet.kube import Resource
from sandfleet.search.events import EventWriter, Stored
from sandfleet.search.fleet import Fleet
from sandfleet.search.grants import Grant
from sandfleet.search.options import Choice, Options, flag, number
from sandfleet.search.status import BadRequest
from sandfleet.search.versions import checked_version

DEFAULT_SECONDS = (1800, 3600)
MAX_SECONDS = 86400


@dataclass(frozen=True, kw_only=True)
class WatchOptions:
    version: str
    """Empty for now."""
    sends_initial_events: bool
    marks_their_end: bool
    sends_bookmarks: bool
    seconds: float


def parse_watch_options(parameters: Mapping[str, str], options: Options) -> WatchOptions:
    """The parameter `limit` is the size of a page, which a watch ignores in Kubernetes too."""
    for name, is_given in (
        ("orderby", options.order),
        ("the label limit", options.total),
        ("offset", options.offset),
        ("continue", options.token),
        ("with-continue", options.with_continue),
        ("with-remaining-count", options.with_remaining_count),
    ):
        if is_given:
            raise BadRequest(f"a watch cannot honour {name}: it sends every change, in the order of time")
    if (owner := options.owner) and (owner.seniority or not owner.uid):
        name = "owner-seniority" if owner.seniority else "owner-name"
        raise BadRequest(f"a watch cannot honour {name}, which depends on other objects; use owner-uid")
    version = checked_version(parameters.get("resourceVersion", ""))
    initial = flag("sendInitialEvents", parameters.get("sendInitialEvents", ""))
    seconds = number("timeoutSeconds", parameters.get("timeoutSeconds", ""))
    return WatchOptions(
        version=version,
        sends_initial_events=not version if initial is None else initial,
        marks_their_end=bool(initial),
        sends_bookmarks=bool(flag("allowWatchBookmarks", parameters.get("allowWatchBookmarks", ""))),
        seconds=min(seconds, MAX_SECONDS) or random.uniform(*DEFAULT_SECONDS),
    )


@dataclass(frozen=True, kw_only=True)
class WatchRequest:
    """It keeps the choice of clusters, and not those that were chosen, since others may join."""

    resource: Resource
    clusters: list[Choice]
    filters: Query
    """Its sources and grant do not count."""
    grant: Grant
    options: WatchOptions
    writer: EventWriter

    def shows(self, stored: Stored) -> bool:
        return (
            (not self.clusters or self._chooses(stored.cluster))
            and self.grant.covers(stored.cluster, stored.key[0])
            and object_passes(self.filters, stored.obj)
        )

    def query_in(self, fleet: Fleet) -> Query:
        fleet = fleet.within(self.grant)
        clusters = [s.cluster for s in fleet.sources_of(self.resource) if self._chooses(s.cluster)]
        sources = [(cluster, self.resource) for cluster in clusters]
        return replace(self.filters, sources=sources, granted=fleet.granted(clusters))

    def _chooses(self, cluster: str) -> bool:
        return all((cluster in names) == (how is Operator.IN) for how, names in self.clusters)
