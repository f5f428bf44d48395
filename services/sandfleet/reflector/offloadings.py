"""Keeps each NamespaceOffloading's finalizer and status. It never waits for a member."""

import time

from sandfleet.kube import HUB, Conflict, Json, Key, NotFound
from sandfleet.reflector.fields import differing
from sandfleet.reflector.links import has_other_terms
from sandfleet.reflector.namespaces import RemoteNamespaces
from sandfleet.reflector.notices import FAILED
from sandfleet.reflector.offloading_status import FAILING, status_of
from sandfleet.reflector.view import View
from sandfleet.resources.fleet.members import Member
from sandfleet.resources.fleet.offloading import DELETE_ANNOTATION, FINALIZER, KEPT, KIND, NAME, Offloading
from sandfleet.resources.names import OFFLOADINGS
from sandfleet.runtime.telemetry.kube_events import Subject

WORKERS = 8


class Offloadings:
    def __init__(self, view: View, namespaces: RemoteNamespaces) -> None:
        self._view = view
        self._cache = view.links.offloadings
        self._namespaces = namespaces
        self.loop = view.runtime.reconciler(
            self._reconcile,
            name="offloading",
            keys=self._cache.keys,
            workers=WORKERS,
            clusters=lambda: [HUB],
            needs=lambda _: view.links.needs(),
        )
        self._cache.on_change(lambda _, new: self.loop.enqueue(new.key) if new else None)
        view.links.members.cache.on_change(self._on_member_change)

    def look_at(self, namespace: str) -> None:
        self.loop.enqueue(Key(HUB, namespace, NAME))

    def _on_member_change(self, old: Member | None, new: Member | None) -> None:
        if has_other_terms(old, new):
            for found in self._cache.values():
                self.loop.enqueue(found.key)

    async def _reconcile(self, key: Key) -> float | None:
        found, members = self._cache.get(key), self._view.links.members
        if found is None:
            return None
        if FINALIZER not in found.finalizers:
            return (
                None if found.deleting else await self._set_finalizers(found, [*found.finalizers, FINALIZER])
            )
        for name in filter(found.holds, found.conditions_by_member):
            if members.get(name) is None:  # It is about to be forgotten.
                await members.cache.get_live_json(Key(HUB, "", name))
        if found.mirrors_to_delete and await self._use_up_deletions(found):
            return None
        remote = found.remote_namespace(self._view.hub_id)
        status = status_of(
            found, members.all(), lambda member: self._namespaces.sighting(member, found), remote, time.time()
        )
        if found.deleting and all(len(each) == 1 for each in status["remoteNamespacesConditions"].values()):
            return await self._set_finalizers(found, [each for each in found.finalizers if each != FINALIZER])
        return await self._report(found, status) if differing(found.status, status) else None

    async def _use_up_deletions(self, found: Offloading) -> bool:
        """Whether it wrote. A request that stayed would make the next mistyped selector delete data."""
        links, pending = self._view.links, set[str]()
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
                    self._warn(found, name, f"{DELETE_ANNOTATION} has deleted nothing there: {why}")
        return True

    def _warn(self, found: Offloading, member: str, message: str, reason: str = FAILED) -> None:
        subject = Subject(OFFLOADINGS, KIND, found.key, found.uid)
        self._view.notices.warn(subject, found.key._replace(cluster=member), message, reason)

    async def _set_finalizers(self, found: Offloading, finalizers: list[str]) -> float | None:
        written = await self._cache.write(found, {"metadata": {"finalizers": finalizers}})
        if written and found.deleting:
            self._view.notices.tell("unoffloaded", KIND, found.key, "is gone from every member")
        return None

    async def _report(self, found: Offloading, status: Json) -> float | None:
        hub, key = self._view.runtime.kube(HUB), found.key
        try:
            obj = await hub.set_fields(
                OFFLOADINGS, *key[1:], found.version, {"status": status}, subresource="status"
            )
        except (Conflict, NotFound):
            await self._cache.get_live_json(key)
            return None
        written, notices = self._cache.apply_response(HUB, obj), self._view.notices
        if status["offloadingPhase"] != found.status.get("offloadingPhase"):
            notices.tell(
                "offloading_changed", KIND, key, f"is {status['offloadingPhase']}", status["offloadingPhase"]
            )
        for member in written.conditions_by_member:
            before, after = found.condition(member, "Ready"), written.condition(member, "Ready")
            if (reason := after.get("reason")) in (FAILING, KEPT) and reason != before.get("reason"):
                self._warn(found, member, after["message"], "MirrorKept" if reason == KEPT else FAILED)
        return None
