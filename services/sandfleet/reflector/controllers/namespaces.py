"""Makes, labels and removes the namespace that an offloading has in each member."""

import time
from collections.abc import Iterable

from sandfleet.kube import HUB, Conflict, Denied, Forbidden, Json, Key, KubeError, Rejected
from sandfleet.kube.resource import NAMESPACES
from sandfleet.reflector.controllers import unwanted_mirrors
from sandfleet.reflector.copying.contention import REPAIR_PAUSE_SECONDS
from sandfleet.reflector.fields import new_object
from sandfleet.reflector.model import pod_security
from sandfleet.reflector.model.items import Item
from sandfleet.reflector.model.member_options import NAMES_ANNOTATION, MemberOptions, allows_name
from sandfleet.reflector.model.offloading_status import MirrorState
from sandfleet.reflector.model.pod_security import HubNamespace
from sandfleet.reflector.state import member_sandboxes
from sandfleet.reflector.state.links import NAMESPACE, held_members
from sandfleet.reflector.state.reflector_state import ReflectorState
from sandfleet.resources.fleet.offloading import CLUSTER_LABEL, ORIGINAL_NAME_ANNOTATION, Offloading
from sandfleet.resources.fleet.origin import Origin, marked
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.controller.reconciler import NotYet
from sandfleet.runtime.signals import Signal


class NamespaceController:
    """Each key has a member and a namespace of the hub, and no name."""

    def __init__(self, state: ReflectorState, in_hub: Cache[HubNamespace]) -> None:
        self.due: Signal[[Key]] = Signal()
        self.status_changed: Signal[[str]] = Signal()
        """With a namespace whose status may be out of date."""
        self._state = state
        self._links = state.links
        self._in_hub = in_hub
        self._failures: dict[Key, str] = {}
        self._cleared: dict[Key, str] = {}
        """The UID of the offloading, once the member itself has said that it has no namespace of ours."""
        self._labelled_at: dict[Key, float] = {}
        self._ours = state.links.namespaces.index(
            lambda item: _key_of(item.origin) if item.origin and item.origin.kind == NAMESPACE else None
        )

    def keys(self) -> Iterable[Key]:
        made = {_key_of(item.origin) for item in self._links.namespaces.values() if item.origin}
        return made | {key for found in self._links.offloadings.values() for key in _held_by(found)}

    def forget(self) -> None:
        self._failures.clear()
        self._cleared.clear()
        self._labelled_at.clear()

    def mirror_state(self, member: str, found: Offloading) -> MirrorState:
        key, links = Key(member, found.key.namespace, ""), self._links
        ours = links.our_namespace(member, found)
        there = links.namespaces.get(links.mirror_key(member, found))
        return MirrorState(
            is_current=links.namespaces.fresh(member),
            is_ours=ours is not None,
            is_terminating=bool(there and there.deleting),
            is_foreign=bool(there and not ours),
            is_cleared=self._cleared.get(key) == found.uid and not ours,
            failure=self._failures.get(key),
        )

    def on_link_change(self, member: str, namespace: str) -> None:
        self.due.emit(Key(member, namespace, ""))

    def on_namespace_change(self, old: Item | None, new: Item | None) -> None:
        for item in filter(None, (old, new)):
            if item.origin:
                self.due.emit(_key_of(item.origin))
            for found in self._links.by_remote_name[item.key.name]:
                self.due.emit(Key(item.key.cluster, found.key.namespace, ""))

    def on_hub_namespace_change(self, old: HubNamespace | None, new: HubNamespace | None) -> None:
        if new and not (old and old.labels == new.labels):
            self.on_offloading_change(None, self._links.offloading_of(new.key.name))

    def on_offloading_change(self, old: Offloading | None, new: Offloading | None) -> None:
        for key in {key for found in (old, new) if found for key in _held_by(found)}:
            self.due.emit(key)

    async def reconcile(self, key: Key) -> float | None:
        member, namespace, _ = key
        self._cleared.pop(key, None)
        again_at = None
        try:
            if left := await self._withdraw_unwanted(key):
                self._failures[key] = f"waiting for its sandboxes in the member to end: {left} left"
                return time.time() + member_sandboxes.RECHECK_SECONDS
            found = self._links.offloading_of(namespace)
            if found and found.holds(member):
                if not self._links.is_wanted(member, namespace):
                    await self._clear(key, found)
                elif ours := self._links.our_namespace(member, found):
                    again_at = await self._relabel(key, found, ours)
                else:
                    await self._create(key, found)
        except KubeError as error:
            self._failures[key] = str(error)
            raise
        else:
            self._failures.pop(key, None)
        finally:
            self.status_changed.emit(namespace)
        return again_at

    def _unwanted(self, key: Key) -> list[Item]:
        found, is_wanted = self._links.offloading_of(key.namespace), self._links.is_wanted(*key[:2])
        wanted = found.remote_namespace(self._state.hub_id) if found and is_wanted else None
        return [item for item in self._ours[key] if item.key.name != wanted and not item.deleting]

    async def _withdraw_unwanted(self, key: Key) -> int:
        """Returns the number of sandboxes that hold that up."""
        if not self._unwanted(key):
            return 0
        await self._links.confirm(key.cluster, key.namespace)
        member = self._links.members.get(key.cluster)
        # One that is taken out of the hub keeps its workloads.
        if member is None:
            return 0
        mirrors = self._unwanted(key)
        return sum([await unwanted_mirrors.withdraw(self._state, member, key, each) for each in mirrors])

    async def _create(self, key: Key, found: Offloading) -> None:
        hub_id, cache = self._state.hub_id, self._links.namespaces
        remote = self._links.mirror_key(key.cluster, found)
        if cache.get(remote):
            return
        member = self._links.members.get(key.cluster)
        is_chosen = found.spec.get("namespaceMappingStrategy") == "SelectedName"
        if is_chosen and remote.name != key.namespace and not (member and allows_name(member, remote.name)):
            raise Forbidden(
                f"an administrator has not allowed the name {remote.name} in this member, "
                f"with the PediaCluster's annotation {NAMES_ANNOTATION}"
            )
        # With its labels from the start, so that no pod gets in before them.
        in_hub = await self._in_hub.get_live(Key(HUB, "", key.namespace))
        origin = Origin(key.cluster, NAMESPACE, key.namespace, key.namespace, "")
        labels, annotations = {CLUSTER_LABEL: hub_id}, {ORIGINAL_NAME_ANNOTATION: key.namespace}
        fields = marked(origin, hub_id, labels, annotations, None)
        for part, entries in self._security_changes(key, {}, in_hub).items():
            fields[f"metadata/{part}"] |= entries
        try:
            obj = new_object(NAMESPACES, "Namespace", "", remote.name, fields)
            created = await self._state.clusters.kube(key.cluster).create(NAMESPACES, obj)
            cache.apply_response(key.cluster, created)
        except Conflict:
            await cache.get_live_json(remote)
        else:
            self._emit(key, f"created the namespace {remote.name}", "Created")

    async def _relabel(self, key: Key, found: Offloading, ours: Item) -> float | None:
        cache, notices, source = self._links.namespaces, self._state.notices, Key(HUB, "", key.namespace)
        present = None if ours.deleting else ours.parsed() or await cache.get_live_json(ours.key)
        in_hub = self._in_hub.get(source) or await self._in_hub.get_live(source)
        if not present or not self._security_changes(key, present["metadata"], in_hub):
            notices.withdraw(NAMESPACE, key)
            return None
        # Something in the member may undo it at once.
        if time.time() < (due := self._labelled_at.get(key, 0) + REPAIR_PAUSE_SECONDS):
            return due
        # A lagging cache must not loosen anything.
        await self._links.confirm(key.cluster, key.namespace)
        changes = self._security_changes(key, present["metadata"], await self._in_hub.get_live(source))
        if not changes or not self._state.is_leading():
            return None
        self._labelled_at[key] = time.time()
        what = f"the Pod Security labels of the namespace {ours.key.name}"
        try:
            if await cache.write(ours, {"metadata": changes}):
                self._emit(key, f"updated {what}", "Updated")
        except (Denied, Forbidden, Rejected) as error:
            if notices.is_new_problem(NAMESPACE, key, found.uid):
                notices.warn_offloading(found, key.cluster, f"cannot set {what}: {error}")
            raise
        return None

    def _security_changes(self, key: Key, metadata: Json, in_hub: HubNamespace | None) -> Json:
        member = self._links.members.get(key.cluster)
        if not (member and in_hub):
            raise NotYet(f"the member, or the hub's namespace {key.namespace}, has gone")
        return pod_security.changes(metadata, in_hub.labels, MemberOptions.of(member).pod_security)

    async def _clear(self, key: Key, found: Offloading) -> None:
        self._labelled_at.pop(key, None)
        if not self._links.our_namespace(key.cluster, found):
            await self._links.namespaces.get_live_json(self._links.mirror_key(key.cluster, found))
            self._cleared[key] = found.uid

    def _emit(self, key: Key, message: str, reason: str) -> None:
        self._state.notices.emit("reflected", "Namespace", key._replace(name=key.namespace), message, reason)


def _key_of(origin: Origin) -> Key:
    return Key(origin.member, origin.namespace, "")


def _held_by(found: Offloading) -> list[Key]:
    return [Key(member, found.key.namespace, "") for member in held_members(found)]
