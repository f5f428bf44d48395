"""Which namespaces are being reflected to which members, as derived from the caches."""

from collections.abc import Callable
from dataclasses import dataclass

from sandfleet.kube import HUB, Key
from sandfleet.reflector.model.items import Collection, Item
from sandfleet.reflector.model.member_options import MemberOptions
from sandfleet.resources.fleet import offloading
from sandfleet.resources.fleet.members import Member
from sandfleet.resources.fleet.offloading import Offloading
from sandfleet.resources.names import GROUP
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.caching.cache_set import CacheIn
from sandfleet.runtime.clusters.members import MemberClusters
from sandfleet.runtime.signals import Signal

NAMESPACE = "namespace"
NODE = "node"


@dataclass(frozen=True)
class Link:
    """One namespace of the hub that is being reflected to one member."""

    member: str
    namespace: str
    remote_namespace: str
    takes_pods: bool
    takes_pools: bool
    options: MemberOptions
    is_routed: bool


class Links:
    """A link exists while an offloading wants a member, and our namespace stands there.

    The signals pass on the caches' changes once the links are up to date, so listen to them instead.
    """

    def __init__(
        self,
        hub_id: str,
        offloadings: Cache[Offloading],
        members: MemberClusters,
        namespaces: Cache[Item],
        nodes: Cache[Item],
        owns: Callable[[str], bool],
    ) -> None:
        self.hub_id = hub_id
        self.offloadings = offloadings
        self.members = members
        self.namespaces = namespaces
        self.nodes = nodes
        self._owns = owns
        self.by_remote_name = offloadings.index(lambda found: found.remote_namespace(hub_id))
        self._by_namespace: dict[str, dict[str, Link]] = {}
        self._by_remote: dict[tuple[str, str], Link] = {}
        self._holders: dict[str, set[str]] = {}
        """By member, the namespaces whose offloadings hold it."""
        self.changed: Signal[[str, str]] = Signal()
        """With a member and a namespace, when their link or their offloading's terms have changed."""
        self.member_changed: Signal[[Key]] = Signal()
        """With a PediaCluster's key, when more than its status has changed."""
        self.offloading_changed: Signal[[Offloading | None, Offloading | None]] = Signal()
        self.namespace_changed: Signal[[Item | None, Item | None]] = Signal()
        self.routing_changed: Signal[[]] = Signal()
        """A member's Pods have become reachable from other clusters, or have ceased to be."""
        self.mirror_gained: Signal[[]] = Signal()
        """This shard now owns a mirror that its caches of the members have left out."""

    def get(self, member: str, namespace: str) -> Link | None:
        return self._by_namespace.get(namespace, {}).get(member)

    def members_of(self, namespace: str) -> list[str]:
        return list(self._by_namespace.get(namespace, ()))

    def into(self, member: str, remote_namespace: str) -> Link | None:
        return self._by_remote.get((member, remote_namespace))

    def offloading_of(self, namespace: str) -> Offloading | None:
        return self.offloadings.get(Key(HUB, namespace, offloading.NAME))

    def is_wanted(self, member: str, namespace: str) -> bool:
        found, cluster = self.offloading_of(namespace), self.members.get(member)
        return bool(found and cluster and found.wants(cluster))

    async def confirm(self, member: str, namespace: str) -> None:
        """Reads the offloading and the member from the API server. This precedes every destructive step."""
        await self.offloadings.get_live_json(Key(HUB, namespace, offloading.NAME))
        await self.members.cache.get_live_json(Key(HUB, "", member))

    def is_held(self, cluster: str) -> bool:
        """Whether any namespace is offloaded to that member, or from the hub."""
        return bool(self._holders) if cluster == HUB else cluster in self._holders

    def is_in_use(self, member: Member) -> bool:
        return bool(member.open_to or member.open_to_problem) or self.is_held(member.name)

    def in_use(self) -> list[str]:
        return [member.name for member in self.members.all() if self.is_in_use(member)]

    def is_served(self, collection: Collection, cluster: str) -> bool:
        """Only a member that hosts sandboxes has their kinds."""
        if collection.resource.group != GROUP or cluster == HUB:
            return True
        member = self.members.get(cluster)
        return member is not None and member.has_sandboxes

    def is_routed(self, cluster: str) -> bool:
        member = self.members.get(cluster)
        return member is not None and member.is_routed

    def virtual_node(self, member: str) -> Item | None:
        node = self.nodes.get(Key(HUB, "", offloading.node_name(member)))
        return node if node and node.origin and node.origin[:2] == (member, NODE) else None

    def needs(self, member: str | None = None) -> list[CacheIn]:
        needs: list[CacheIn] = [(self.offloadings, HUB), (self.members.cache, HUB)]
        return [*needs, (self.namespaces, member)] if member else needs

    def mirror_key(self, member: str, found: Offloading) -> Key:
        return Key(member, "", found.remote_namespace(self.hub_id))

    def our_namespace(self, member: str, found: Offloading) -> Item | None:
        remote = self.namespaces.get(self.mirror_key(member, found))
        is_ours = remote and remote.origin and remote.origin[1:3] == (NAMESPACE, found.key.namespace)
        return remote if is_ours else None

    def owns_mirror(self, remote_namespace: str) -> bool:
        """The name tells for all but a chosen or a shortened one, so only those cost a reload."""
        return self._owns(remote_namespace) or any(
            self._owns(found.key.namespace) for found in self.by_remote_name[remote_namespace]
        )

    def on_offloading_change(self, old: Offloading | None, new: Offloading | None) -> None:
        changed = new or old
        assert changed
        namespace, was_held = changed.key.namespace, set(self._holders)
        for member in held_members(old):
            self._holders.get(member, set()).discard(namespace)
            if not self._holders.get(member, True):
                del self._holders[member]
        for member in held_members(new):
            self._holders.setdefault(member, set()).add(namespace)
        if was_held != self._holders.keys():
            self.members.review()
        is_new = new and not (old and old.uid == new.uid) and self._owns(namespace)
        if is_new and not self._owns(changed.remote_namespace(self.hub_id)):
            self.mirror_gained.emit()
        has_new_terms = not (old and new and (old.uid, old.generation) == (new.uid, new.generation))
        for member in {*self.in_use(), *self.members_of(namespace)}:
            self._relink(member, namespace, always_emit=has_new_terms)
        self.offloading_changed.emit(old, new)

    def on_member_change(self, old: Member | None, new: Member | None) -> None:
        if (changed := new or old) and _terms(old) != _terms(new):
            for found in self.offloadings.values():
                self._relink(changed.name, found.key.namespace, always_emit=True)
            self.member_changed.emit(changed.key)
        if old and new and old.is_routed != new.is_routed:
            self.routing_changed.emit()

    def on_namespace_change(self, old: Item | None, new: Item | None) -> None:
        for origin in {item.origin for item in (old, new) if item and item.origin}:
            self._relink(origin.member, origin.namespace)
        self.namespace_changed.emit(old, new)

    def _relink(self, member: str, namespace: str, *, always_emit: bool = False) -> None:
        old, new = self.get(member, namespace), self._link(member, namespace)
        if old:
            del self._by_namespace[namespace][member]
            if self.into(member, old.remote_namespace) is old:
                del self._by_remote[member, old.remote_namespace]
            if not self._by_namespace[namespace]:
                del self._by_namespace[namespace]
        if new:
            self._by_namespace.setdefault(namespace, {})[member] = new
            self._by_remote[member, new.remote_namespace] = new
        if old != new or (always_emit and not new):
            self.changed.emit(member, namespace)

    def _link(self, name: str, namespace: str) -> Link | None:
        found, member = self.offloading_of(namespace), self.members.get(name)
        remote = self.our_namespace(name, found) if found and member and found.wants(member) else None
        if not (found and member and remote) or remote.deleting or not self._owns(namespace):
            return None
        options = MemberOptions.of(member)
        return Link(
            name, namespace, remote.key.name, found.takes_pods, member.takes_pools, options, member.is_routed
        )


def held_members(found: Offloading | None) -> list[str]:
    return list(filter(found.holds, found.conditions_by_member)) if found else []


def _terms(member: Member | None) -> object:
    return member and (member.uid, member.is_leaving, member.finalizers, member.labels, member.annotations)
