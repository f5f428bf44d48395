"""Makes and removes the namespace that an offloading has in each member."""

import contextlib
import time
from collections.abc import Callable, Iterable

from sandfleet.kube import Conflict, Denied, Key, KubeError, NotServed
from sandfleet.kube.resource import NAMESPACES
from sandfleet.reflector import hosting
from sandfleet.reflector.fields import new_object
from sandfleet.reflector.items import Item
from sandfleet.reflector.links import NAMESPACE
from sandfleet.reflector.offloading_status import Sighting
from sandfleet.reflector.origin import Origin, marked
from sandfleet.reflector.view import View
from sandfleet.resources.members import Member
from sandfleet.resources.offloading import CLUSTER_LABEL, Offloading
from sandfleet.runtime.duties import Duty, Needed


class RemoteNamespaces(Duty):
    """Its keys have a member and a namespace of the hub, and no name."""

    name = NAMESPACE
    workers = 8

    def __init__(self, view: View) -> None:
        self.on_news: Callable[[str], None] = lambda _: None
        """Called with a namespace whose status may be out of date."""
        self._view = view
        self._links = links = view.links
        self._failures: dict[Key, str] = {}
        self._cleared: dict[Key, str] = {}
        """The UID of the offloading, once the member itself has said that it has no namespace of ours."""
        self._ours = links.namespaces.index(
            lambda item: _key_of(item.origin) if item.origin and item.origin.kind == NAMESPACE else None
        )
        links.namespaces.on_change(self._on_namespace_change)
        links.offloadings.on_change(self._on_offloading_change)
        links.on_change(lambda member, namespace: self.enqueue(Key(member, namespace, "")))

    def clusters(self) -> Iterable[str]:
        return self._links.in_use()

    def needs(self, cluster: str) -> Iterable[Needed]:
        return self._links.needs(cluster)

    def keys(self) -> Iterable[Key]:
        made = {_key_of(item.origin) for item in self._links.namespaces.values() if item.origin}
        return made | {key for found in self._links.offloadings.values() for key in _held_by(found)}

    def forget(self) -> None:
        self._failures.clear()
        self._cleared.clear()

    def sighting(self, member: str, found: Offloading) -> Sighting:
        key, links = Key(member, found.key.namespace, ""), self._links
        ours = links.our_namespace(member, found)
        there = links.namespaces.get(Key(member, "", found.remote_namespace(self._view.hub_id)))
        return Sighting(
            is_current=links.namespaces.fresh(member),
            is_ours=ours is not None,
            is_terminating=bool(there and there.deleting),
            is_foreign=bool(there and not ours),
            is_cleared=self._cleared.get(key) == found.uid and not ours,
            failure=self._failures.get(key),
        )

    def _on_namespace_change(self, old: Item | None, new: Item | None) -> None:
        for item in filter(None, (old, new)):
            if item.origin:
                self.enqueue(_key_of(item.origin))
            for found in self._links.by_remote_name[item.key.name]:
                self.enqueue(Key(item.key.cluster, found.key.namespace, ""))

    def _on_offloading_change(self, old: Offloading | None, new: Offloading | None) -> None:
        for key in {key for found in (old, new) if found for key in _held_by(found)}:
            self.enqueue(key)

    async def reconcile(self, key: Key) -> float | None:
        member, namespace, _ = key
        self._cleared.pop(key, None)
        try:
            if left := await self._remove_strays(key):
                self._failures[key] = f"waiting for its sandboxes in the member to end: {left} left"
                return time.time() + hosting.RECHECK_SECONDS
            found = self._links.offloading_of(namespace)
            if found and found.holds(member):
                await (self._create if self._links.is_wanted(member, namespace) else self._clear)(key, found)
        except KubeError as error:
            self._failures[key] = str(error)
            raise
        else:
            self._failures.pop(key, None)
        finally:
            self.on_news(namespace)
        return None

    def _strays(self, key: Key) -> list[Item]:
        found, is_wanted = self._links.offloading_of(key.namespace), self._links.is_wanted(*key[:2])
        wanted = found.remote_namespace(self._view.hub_id) if found and is_wanted else None
        return [item for item in self._ours[key] if item.key.name != wanted and not item.deleting]

    async def _remove_strays(self, key: Key) -> int:
        """Returns the number of sandboxes that hold that up."""
        if not self._strays(key):
            return 0
        await self._links.confirm(key.cluster, key.namespace)
        member = self._links.members.get(key.cluster)
        # One that is taken out of the hub keeps its workloads.
        if member is None:
            return 0
        for stray in self._strays(key):
            if left := await self._drain(member, stray.key.name):
                return left
            if self._view.runtime.leading and await self._links.namespaces.remove(stray):
                self._tell(
                    "reflection_deleted", key, f"deleted the namespace {stray.key.name}, with all in it"
                )
        return 0

    async def _drain(self, member: Member, namespace: str) -> int:
        """One that has lost its label may still have sandboxes. One that never had it lacks the kinds."""
        with contextlib.suppress(*(() if member.has_sandboxes else (Denied, NotServed))):
            return await hosting.drain(self._view.runtime.kube(member.name), namespace)
        return 0

    async def _create(self, key: Key, found: Offloading) -> None:
        hub_id, cache = self._view.hub_id, self._links.namespaces
        remote = Key(key.cluster, "", found.remote_namespace(hub_id))
        if cache.get(remote):
            return
        origin = Origin(key.cluster, NAMESPACE, key.namespace, key.namespace, "")
        fields = marked(
            origin, hub_id, {CLUSTER_LABEL: hub_id}, {"liqo.io/original-name": key.namespace}, None
        )
        try:
            obj = new_object(NAMESPACES, "Namespace", "", remote.name, fields)
            cache.remember(key.cluster, await self._view.runtime.kube(key.cluster).create(NAMESPACES, obj))
        except Conflict:
            await cache.fetch(remote)
        else:
            self._tell("reflected", key, f"created the namespace {remote.name}", "Created")

    async def _clear(self, key: Key, found: Offloading) -> None:
        if not self._links.our_namespace(key.cluster, found):
            await self._links.namespaces.fetch(
                Key(key.cluster, "", found.remote_namespace(self._view.hub_id))
            )
            self._cleared[key] = found.uid

    def _tell(self, type_: str, key: Key, message: str, reason: str | None = None) -> None:
        self._view.notices.tell(type_, "Namespace", key._replace(name=key.namespace), message, reason)


def _key_of(origin: Origin) -> Key:
    return Key(origin.member, origin.namespace, "")


def _held_by(found: Offloading) -> list[Key]:
    return [
        Key(member, found.key.namespace, "") for member in found.conditions_by_member if found.holds(member)
    ]
