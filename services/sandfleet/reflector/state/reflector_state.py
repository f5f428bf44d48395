from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from sandfleet.kube import HUB, Key
from sandfleet.reflector.model.items import Collection, Item
from sandfleet.reflector.model.kind_spec import KindSpec
from sandfleet.reflector.settings import CommonSettings
from sandfleet.reflector.state.links import Links
from sandfleet.reflector.state.network_policies import NetworkPolicies
from sandfleet.reflector.state.notices import Notices
from sandfleet.resources.fleet.offloading import NODE_PREFIX
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.caching.cache_set import CacheIn
from sandfleet.runtime.clusters.connections import Clusters


@dataclass
class ReflectorState:
    """What all the controllers share: the settings, the links, the notices and each kind's caches."""

    settings: CommonSettings
    hub_id: str
    kinds: dict[str, KindSpec]
    """Those that are switched on."""
    clusters: Clusters
    is_leading: Callable[[], bool]
    notices: Notices
    links: Links
    network_policies: NetworkPolicies
    caches: dict[Collection, Cache[Item]]

    def __post_init__(self) -> None:
        self.by_origin = {
            collection: cache.index(lambda item: item.origin and item.origin[:3])
            for collection, cache in self.caches.items()
        }
        """By member, kind and namespace in the hub."""
        self.by_namespace = {
            collection: cache.index(lambda item: item.key[:2]) for collection, cache in self.caches.items()
        }

    def needs(self, kind: KindSpec, member: str) -> list[CacheIn]:
        read = kind.reads(self.settings, self.kinds.values())
        served = (each for each in read if self.links.is_served(each, member))
        own = [(self.caches[each], HUB if each.in_hub else member) for each in served]
        return [*self.links.needs(member), (self.links.nodes, HUB), *own]

    def keys_of_sources(self, kind: KindSpec, sources: Iterable[Item]) -> Iterator[Key]:
        """One key for each source and each member that the source may concern."""
        for item in sources:
            cluster, namespace, name = item.key
            if not kind.flows_back:
                members = set() if kind.is_for_one_member else set(self.links.members_of(namespace))
                if item.node:
                    members.add(item.node.removeprefix(NODE_PREFIX))
                yield from (Key(member, namespace, name) for member in members)
            elif link := self.links.into(cluster, namespace):
                yield Key(cluster, link.namespace, name)

    def keys_in(self, kind: KindSpec, namespace: str) -> Iterator[Key]:
        """The keys of the sources in a namespace of the hub."""
        return self.keys_of_sources(kind, self.by_namespace[kind.sources][HUB, namespace])
