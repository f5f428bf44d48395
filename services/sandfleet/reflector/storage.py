"""The hub's side of volumes that live in members: a StorageClass, and a placeholder for each claim."""

import contextlib
import time
from collections.abc import Iterable

from sandfleet.kube import HUB, Conflict, Json, Key
from sandfleet.kube.resource import STORAGE_CLASSES, VOLUME_CLAIMS, VOLUMES
from sandfleet.reflector.fields import new_object
from sandfleet.reflector.items import Item, Reader
from sandfleet.reflector.origin import Origin, marked
from sandfleet.reflector.view import View
from sandfleet.resources import names
from sandfleet.resources.fleet import offloading
from sandfleet.runtime.caching.cache_set import CacheIn
from sandfleet.runtime.controller.reconciler import HUB_KEY

PROVISIONER = "liqo.io/storage"
CLASS_CHECK_SECONDS = 60
# On a claim's copy: its placeholder's name and UID. A placeholder that has outlived its claim shows that the
# claim was deleted, since one that comes from a backup has another UID.
PLACEHOLDER_ANNOTATION = "sandfleet.io/placeholder"
PLACEHOLDER_PREFIX = "pvc-"
COPY_CHECK_SECONDS = 2
KEPT_COPY_CHECK_SECONDS = 60


def placeholder_name(claim: Json) -> str:
    """A restored claim may name the one that it had before."""
    return str(claim["spec"].get("volumeName") or PLACEHOLDER_PREFIX + claim["metadata"]["uid"])


def identity_of(placeholder: Json) -> str:
    return f"{placeholder['metadata']['name']}/{placeholder['metadata']['uid']}"


def recorded_placeholder(copy: Json) -> str:
    return str(copy["metadata"].get("annotations", {}).get(PLACEHOLDER_ANNOTATION, ""))


def placeholder_for(claim: Json, origin: Origin, hub_id: str) -> Json:
    """It lets the hub bind the claim, and holds the claim's pods to the member that has the data."""
    spec, meta = claim["spec"], claim["metadata"]
    in_member = {"key": offloading.CLUSTER_LABEL, "operator": "In", "values": [origin.member]}
    fields = marked(origin, hub_id, {}, {"pv.kubernetes.io/provisioned-by": PROVISIONER}, None) | {
        "spec": {
            "claimRef": {field: meta[field] for field in ("namespace", "name", "uid")},
            "capacity": {"storage": spec["resources"]["requests"]["storage"]},
            **{field: spec[field] for field in ("storageClassName", "accessModes", "volumeMode")},
            "persistentVolumeReclaimPolicy": "Delete",
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [in_member]}]}},
            # A volume needs a source, though no kubelet ever mounts this one.
            "hostPath": {"path": "/nonexistent/sandfleet", "type": "Directory"},
        }
    }
    return new_object(VOLUMES, "PersistentVolume", "", placeholder_name(claim), fields)


class Storage:
    name = "storage"

    def __init__(self, view: View) -> None:
        self._view = view
        self._placeholders = view.runtime.cache(
            VOLUMES,
            Reader(view.hub_id, VOLUMES),
            labels=f"{offloading.ORIGIN_LABEL}={view.hub_id}",
            where=HUB.__eq__,
        )
        self.loop = view.runtime.reconciler(
            self._reconcile, name=self.name, keys=self._keys, clusters=lambda: [HUB], needs=self._needs
        )
        self.class_loop = view.runtime.every(
            CLASS_CHECK_SECONDS, self._keep_class, name="storage-class", needs=self._needs
        )
        self._placeholders.on_change(self._on_change)
        view.links.nodes.on_change(lambda old, _: None if old else self.class_loop.enqueue_all())

    def _needs(self, cluster: str) -> Iterable[CacheIn]:
        return [(self._placeholders, HUB), *self._view.links.needs()]

    def _keys(self) -> Iterable[Key]:
        return [item.key for item in self._placeholders.values() if item.origin]

    def _on_change(self, _: Item | None, new: Item | None) -> None:
        if new and new.origin:
            self.loop.enqueue(new.key)

    async def _reconcile(self, key: Key) -> float | None:
        item = self._placeholders.get(key)
        volume = item and item.whole()
        if not (item and volume) or item.deleting or volume.get("status", {}).get("phase") != "Released":
            return None
        if item.origin and await self._may_have_copy(item.origin, volume):
            is_due = self._view.links.is_wanted(item.origin.member, item.origin.namespace)
            return time.time() + (COPY_CHECK_SECONDS if is_due else KEPT_COPY_CHECK_SECONDS)
        await self._placeholders.remove(item)
        return None

    async def _may_have_copy(self, origin: Origin, placeholder: Json) -> bool:
        """Asks the member, since the copy may be in another shard's caches."""
        view, found = self._view, self._view.links.offloading_of(origin.namespace)
        if not (found and found.holds(origin.member)):
            return False
        if not view.runtime.clusters.is_reachable(origin.member):
            return True
        remote = found.remote_namespace(view.hub_id)
        copy = await view.runtime.kube(origin.member).get(VOLUME_CLAIMS, remote, origin.name)
        return copy is not None and recorded_placeholder(copy) == identity_of(placeholder)

    async def _keep_class(self) -> None:
        if not self._view.links.in_use():
            return
        hub, name = self._view.runtime.kube(HUB), self._view.settings.virtual_storage_class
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
        elif present["provisioner"] != PROVISIONER and self._view.notices.is_news(self.name, HUB_KEY, name):
            message = (
                f"belongs to the provisioner {present['provisioner']}; choose another --virtual-storage-class"
            )
            self._view.notices.tell("reflection_refused", "StorageClass", Key(HUB, "", name), message)
