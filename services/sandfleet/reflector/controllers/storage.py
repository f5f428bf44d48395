"""The hub's side of volumes that live in members: a StorageClass, and a placeholder for each claim."""

import contextlib
import time
from collections.abc import Iterable

from sandfleet.kube import HUB, Conflict, Json, Key
from sandfleet.kube.resource import STORAGE_CLASSES, VOLUME_CLAIMS
from sandfleet.reflector.model.items import Item
from sandfleet.reflector.model.placeholders import PROVISIONER, identity_of, recorded_on
from sandfleet.reflector.state.reflector_state import ReflectorState
from sandfleet.resources import names
from sandfleet.resources.fleet import offloading
from sandfleet.resources.fleet.origin import Origin
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.controller.reconciler import HUB_KEY

COPY_CHECK_SECONDS = 2
KEPT_COPY_CHECK_SECONDS = 60


class StorageController:
    name = "storage"

    def __init__(self, state: ReflectorState, placeholders: Cache[Item]) -> None:
        self._state = state
        self._placeholders = placeholders

    def keys(self) -> Iterable[Key]:
        return [item.key for item in self._placeholders.values() if item.origin]

    async def reconcile(self, key: Key) -> float | None:
        item = self._placeholders.get(key)
        volume = item and item.parsed()
        if not (item and volume) or item.deleting or volume.get("status", {}).get("phase") != "Released":
            return None
        if item.origin and await self._may_have_copy(item.origin, volume):
            is_due = self._state.links.is_wanted(item.origin.member, item.origin.namespace)
            return time.time() + (COPY_CHECK_SECONDS if is_due else KEPT_COPY_CHECK_SECONDS)
        await self._placeholders.remove(item)
        return None

    async def _may_have_copy(self, origin: Origin, placeholder: Json) -> bool:
        """Asks the member, since the copy may be in another shard's caches."""
        state, found = self._state, self._state.links.offloading_of(origin.namespace)
        if not (found and found.holds(origin.member)):
            return False
        if not state.clusters.is_reachable(origin.member):
            return True
        remote = found.remote_namespace(state.hub_id)
        copy = await state.clusters.kube(origin.member).get(VOLUME_CLAIMS, remote, origin.name)
        return copy is not None and recorded_on(copy) == identity_of(placeholder)

    async def keep_class(self) -> None:
        if not self._state.links.in_use():
            return
        hub, name = self._state.clusters.kube(HUB), self._state.settings.virtual_storage_class
        present = await hub.get(STORAGE_CLASSES, "", name)
        if present is None:
            virtual_nodes = {"key": offloading.NODE_TYPE_LABEL, "values": [offloading.NODE_TYPE]}
            storage_class = {
                "metadata": {"name": name, "labels": {names.MANAGED_BY_LABEL: names.MANAGER}},
                "provisioner": PROVISIONER,
                "volumeBindingMode": "WaitForFirstConsumer",
                "allowedTopologies": [{"matchLabelExpressions": [virtual_nodes]}],
            }
            with contextlib.suppress(Conflict):
                await hub.create(STORAGE_CLASSES, storage_class)
        elif present["provisioner"] != PROVISIONER and self._state.notices.is_new_problem(
            self.name, HUB_KEY, name
        ):
            message = (
                f"belongs to the provisioner {present['provisioner']}; choose another --virtual-storage-class"
            )
            self._state.notices.emit("reflection_refused", "StorageClass", Key(HUB, "", name), message)
