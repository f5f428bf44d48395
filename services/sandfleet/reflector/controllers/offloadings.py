"""Keeps each NamespaceOffloading's finalizer and status. It never waits for a member."""

import time
from functools import partial

from sandfleet.kube import HUB, Conflict, Json, Key, NotFound
from sandfleet.kube.resource import NAMESPACES
from sandfleet.reflector.controllers.namespaces import NamespaceController
from sandfleet.reflector.fields import differing
from sandfleet.reflector.model.kind_spec import FAILED
from sandfleet.reflector.model.offloading_status import FAILING, status_of
from sandfleet.reflector.model.pod_security import HubNamespace
from sandfleet.reflector.state.links import held_members
from sandfleet.reflector.state.reflector_state import ReflectorState
from sandfleet.resources.fleet.offloading import (
    DELETE_ANNOTATION,
    FINALIZER,
    KEPT,
    KIND,
    SCHEDULING_LABEL,
    Offloading,
)
from sandfleet.resources.names import OFFLOADINGS
from sandfleet.runtime.caching.cache import Cache


class OffloadingController:
    def __init__(
        self, state: ReflectorState, namespaces: NamespaceController, in_hub: Cache[HubNamespace]
    ) -> None:
        self._state = state
        self._cache = state.links.offloadings
        self._namespaces = namespaces
        self._in_hub = in_hub

    async def reconcile(self, key: Key) -> None:
        found, members = self._cache.get(key), self._state.links.members
        if found is None or (found.deleting and FINALIZER not in found.finalizers):
            return None
        if FINALIZER not in found.finalizers:
            return await self._set_finalizers(found, [*found.finalizers, FINALIZER])
        for name in held_members(found):
            if members.get(name) is None:  # It is about to be forgotten.
                await members.cache.get_live_json(Key(HUB, "", name))
        if found.mirrors_to_delete and await self._clear_finished_deletions(found):
            return None
        remote = found.remote_namespace(self._state.hub_id)
        mirror_in = partial(self._namespaces.mirror_state, found=found)
        is_enabled = await self._is_scheduling_enabled(found)
        status = status_of(
            found, members.all(), mirror_in, remote, time.time(), is_scheduling_enabled=is_enabled
        )
        if found.deleting and all(len(each) == 1 for each in status["remoteNamespacesConditions"].values()):
            await self._disable_scheduling(found)
            return await self._set_finalizers(found, [each for each in found.finalizers if each != FINALIZER])
        return await self._report(found, status) if differing(found.status, status) else None

    async def _is_scheduling_enabled(self, found: Offloading) -> bool:
        """The label comes just before a new offloading, so the cache may not have it yet."""
        key = Key(HUB, "", found.key.namespace)
        namespace = self._in_hub.get(key)
        if not (namespace and namespace.is_scheduling_enabled):
            namespace = await self._in_hub.get_live(key)
        return bool(namespace and namespace.is_scheduling_enabled)

    async def _disable_scheduling(self, found: Offloading) -> None:
        """While the old offloading is still there, the label cannot be a new one's."""
        namespace = await self._in_hub.get_live(Key(HUB, "", found.key.namespace))
        if namespace and namespace.is_scheduling_enabled:
            live = await self._cache.get_live(found.key)
            if live and live.uid == found.uid:
                patch = {"metadata": {"labels": {SCHEDULING_LABEL: None}}}
                hub = self._state.clusters.kube(HUB)
                await hub.patch(NAMESPACES, "", namespace.key.name, patch, version=namespace.version)

    async def _clear_finished_deletions(self, found: Offloading) -> bool:
        """Whether it wrote. A request that stayed would make the next mistyped selector delete data."""
        links, pending = self._state.links, set[str]()
        for name in filter(found.holds, found.mirrors_to_delete):
            await links.members.cache.get_live_json(Key(HUB, "", name))
            if not links.is_wanted(name, found.key.namespace):
                pending.add(name)
        if pending == found.mirrors_to_delete:
            return False
        left = {DELETE_ANNOTATION: ",".join(sorted(pending)) or None}
        if await self._cache.write(found, {"metadata": {"annotations": left}}):
            for name in found.mirrors_to_delete - pending:
                if found.holds(name) or name not in found.conditions_by_member:
                    why = "it is still selected" if found.holds(name) else "there is no such member"
                    message = f"{DELETE_ANNOTATION} has deleted nothing there: {why}"
                    self._state.notices.warn_offloading(found, name, message)
        return True

    async def _set_finalizers(self, found: Offloading, finalizers: list[str]) -> None:
        written = await self._cache.write(found, {"metadata": {"finalizers": finalizers}})
        if written and found.deleting:
            self._state.notices.emit("unoffloaded", KIND, found.key, "is gone from every member")

    async def _report(self, found: Offloading, status: Json) -> None:
        hub, key = self._state.clusters.kube(HUB), found.key
        try:
            obj = await hub.set_fields(
                OFFLOADINGS, *key[1:], found.version, {"status": status}, subresource="status"
            )
        except (Conflict, NotFound):
            await self._cache.get_live_json(key)
            return
        written, notices = self._cache.apply_response(HUB, obj), self._state.notices
        if (phase := status["offloadingPhase"]) != found.status.get("offloadingPhase"):
            notices.emit("offloading_changed", KIND, key, f"is {phase}", phase)
        for member in written.conditions_by_member:
            before, after = found.condition(member, "Ready"), written.condition(member, "Ready")
            if (reason := after.get("reason")) in (FAILING, KEPT) and reason != before.get("reason"):
                warning = "MirrorKept" if reason == KEPT else FAILED
                notices.warn_offloading(found, member, after["message"], warning)
