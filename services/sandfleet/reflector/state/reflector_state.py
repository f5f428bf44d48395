from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence

from sandfleet.kube import HUB, Json, Key
from sandfleet.kube.resource import SECRETS
from sandfleet.reflector.model.items import Collection, Item, Reader
from sandfleet.reflector.model.kind_spec import KindSpec
from sandfleet.reflector.settings import CommonSettings
from sandfleet.reflector.state.links import Links
from sandfleet.reflector.state.network_policies import NetworkPolicies
from sandfleet.reflector.state.notices import Notices
from sandfleet.resources.fleet.offloading import NODE_PREFIX, ORIGIN_LABEL
from sandfleet.resources.keys.secret_access import NamespacedSecrets
from sandfleet.resources.names import GROUP
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.caching.cache_set import CacheIn
from sandfleet.runtime.runtime import Runtime


class ReflectorState:
    """What all the controllers share: the settings, the links, the notices and each kind's caches."""

    def __init__(self, runtime: Runtime[CommonSettings], hub_id: str, kinds: Sequence[KindSpec]) -> None:
        self.runtime = runtime
        self.settings = runtime.settings
        self.hub_id = hub_id
        self.kinds = {kind.name: kind for kind in kinds if self.settings.workers_of(kind.name)}
        """Those that are switched on."""
        self.notices = Notices(runtime)
        self.links = Links(runtime, hub_id)
        self.network_policies = NetworkPolicies(runtime, self.links)
        self.caches: dict[Collection, Cache[Item]] = {}
        for collection in {each for kind in self.kinds.values() for each in self.read_by(kind)}:
            self.caches[collection] = self._cache(collection, kinds)
        self.by_origin = {
            collection: cache.index(lambda item: item.origin and item.origin[:3])
            for collection, cache in self.caches.items()
        }
        """By member, kind and namespace in the hub."""
        self.by_namespace = {
            collection: cache.index(lambda item: item.key[:2]) for collection, cache in self.caches.items()
        }

    def read_by(self, kind: KindSpec) -> list[Collection]:
        return [kind.sources, kind.copies, *kind.also_reads(self.settings, self.kinds.values())]

    def needs(self, kind: KindSpec, member: str) -> list[CacheIn]:
        served = (each for each in self.read_by(kind) if self.is_served(each, member))
        own = [(self.caches[each], HUB if each.in_hub else member) for each in served]
        return [*self.links.needs(member), (self.links.nodes, HUB), *own]

    def is_served(self, collection: Collection, cluster: str) -> bool:
        """Only a member that hosts sandboxes has their kinds."""
        if collection.resource.group != GROUP or cluster == HUB:
            return True
        member = self.links.members.get(cluster)
        return member is not None and member.has_sandboxes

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

    def _cache(self, collection: Collection, kinds: Sequence[KindSpec]) -> Cache[Item]:
        reader = Reader(self.hub_id, collection.resource)
        if source_of := next((kind for kind in kinds if kind.sources == collection), None):
            reader = Reader(self.hub_id, collection.resource, source_of.is_source, source_of.node_of)
        elif user := next((kind for kind in kinds if kind.copies == collection and kind.uses_others), None):
            reader = Reader(self.hub_id, collection.resource, references_of=user.references_of)
        is_for_copies = collection.in_hub and any(kind.copies == collection for kind in kinds)
        has_fallback = any(
            kind.has_fallback and collection in self.read_by(kind) for kind in self.kinds.values()
        )

        def is_needed(cluster: str) -> bool:
            """So that nothing is watched until somebody uses the reflector."""
            if (cluster == HUB) != collection.in_hub or not self.is_served(collection, cluster):
                return False
            return bool(self.links.in_use()) if has_fallback else self.links.is_held(cluster)

        labels = f"{ORIGIN_LABEL}={self.hub_id}" if is_for_copies else ""
        return self.runtime.cache(
            collection.resource,
            reader,
            labels=labels,
            where=is_needed,
            owns_in_member=self.links.owns_mirror,
            get_from_server=self._get_secret() if collection == Collection(SECRETS, in_hub=True) else None,
        )

    def _get_secret(self) -> Callable[[Key], Awaitable[Json | None]]:
        hub, service = self.runtime.kube(HUB), self.runtime.service.name
        secrets = NamespacedSecrets(hub, service, self.settings.system_namespace)
        return lambda key: secrets.get(key.namespace, key.name)
