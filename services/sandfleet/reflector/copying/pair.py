from sandfleet.kube import HUB, Json, Key
from sandfleet.reflector.copying.errors import Superseded
from sandfleet.reflector.model.items import Item
from sandfleet.reflector.model.kind_spec import KindSpec
from sandfleet.reflector.state.links import Link
from sandfleet.reflector.state.reflector_state import ReflectorState
from sandfleet.resources.fleet.offloading import node_name
from sandfleet.resources.fleet.origin import Origin
from sandfleet.runtime.caching.cache import Cache


class ObjectPair:
    """Finds and reads one source and its copy. `key` has the member, the hub's namespace and the name."""

    def __init__(self, state: ReflectorState, kind: KindSpec, key: Key) -> None:
        self.state = state
        self.kind = kind
        self.key = key
        self.member, self.namespace, self.name = key
        self.sources, self.copies = state.caches[kind.sources], state.caches[kind.copies]
        self._link = state.links.get(self.member, self.namespace)
        here = (HUB, self.namespace)
        there = (self.member, self._link.remote_namespace if self._link else "")
        self.source_key = Key(*(there if kind.flows_back else here), self.name)
        self.copy_key = Key(*(here if kind.flows_back else there), kind.copy_name(key, state.hub_id))

    @property
    def is_linked(self) -> bool:
        return self._link is not None

    @property
    def link(self) -> Link:
        assert self._link
        return self._link

    @property
    def source(self) -> Item | None:
        return self.sources.get(self.source_key)

    @property
    def copy(self) -> Item | None:
        """Our copy, and never somebody else's object of the same name."""
        found = self.copies.get(self.copy_key)
        return found if found and self.is_ours(found.origin) else None

    @property
    def copied_uid(self) -> str | None:
        """The UID of the source that the copy was made from, if there is a copy."""
        return copy.origin.uid if (copy := self.copy) and copy.origin else None

    def is_ours(self, origin: Origin | None) -> bool:
        return origin is not None and origin[:4] == (self.member, self.kind.name, self.namespace, self.name)

    def is_members_node(self, node: str | None) -> bool:
        """Whether that is the member's virtual Node. A real Node of the same name has its own kubelet."""
        return node == node_name(self.member) and self.state.links.virtual_node(self.member) is not None

    async def read_source(self) -> Json | None:
        return await self.read(self.sources, source) if (source := self.source) else None

    async def read(self, cache: Cache[Item], item: Item) -> Json:
        obj = item.parsed() or await cache.get_live_json(item.key)
        if obj is None:
            raise Superseded
        return obj

    async def confirm_source(self, source: Json) -> None:
        """Raises `Superseded` unless the API server has this version. For steps that cannot be undone."""
        current = await self.sources.get_live_json(self.source_key)
        if current is None or current["metadata"]["resourceVersion"] != source["metadata"]["resourceVersion"]:
            raise Superseded
