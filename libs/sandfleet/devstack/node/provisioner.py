"""Gives each claim of the default StorageClass a PersistentVolume, and removes it after the claim."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from sandfleet.bounded.trees import remove_tree
from sandfleet.kube import Conflict, Expired, Forbidden, Json, Kube, KubeError, NotFound, Rejected, Resource
from sandfleet.kube.resource import STORAGE_CLASSES, VOLUME_CLAIMS, VOLUMES

PROVISIONER = "sandfleet.io/local"
# Kubernetes's binder sets the first on a claim that no volume fits, and leaves one with the second to us.
WANTED_FROM = "volume.kubernetes.io/storage-provisioner"
PROVISIONED_BY = "pv.kubernetes.io/provisioned-by"
DEFAULT_CLASS: Json = {
    "apiVersion": STORAGE_CLASSES.api_version,
    "kind": "StorageClass",
    "metadata": {"name": "standard", "annotations": {"storageclass.kubernetes.io/is-default-class": "true"}},
    "provisioner": PROVISIONER,
}
RELIST_SECONDS = 60
RETRY_SECONDS = 0.5

log = logging.getLogger(__name__)

Handler = Callable[[Json], Awaitable[None]]


class Provisioner:
    """It remembers nothing: a volume is named after its claim's UID, and its directory after the volume."""

    def __init__(self, kube: Kube, directory: Path) -> None:
        self._kube = kube
        self._directory = directory

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._follow(VOLUME_CLAIMS, self._provision))
            tasks.create_task(self._follow(VOLUMES, self._reclaim))

    async def _follow(self, resource: Resource, handle: Handler) -> None:
        """Each new list tries again whatever failed before."""
        failing = False
        while True:
            try:
                await self._list_and_watch(resource, handle)
                failing = False
            except KubeError as error:
                if not failing and not isinstance(error, Expired):
                    log.warning("Lost the watch of %s: %s", resource, error)
                failing = True
                await asyncio.sleep(RETRY_SECONDS)

    async def _list_and_watch(self, resource: Resource, handle: Handler) -> None:
        pages = [page async for page in self._kube.pages(resource)]
        for obj in (obj for page in pages for obj in page["items"]):
            await _handle_or_log(handle, obj)
        version = pages[0]["metadata"]["resourceVersion"]
        async for events in self._kube.watch(resource, version, seconds=RELIST_SECONDS):
            for event in events:
                if event["type"] in ("ADDED", "MODIFIED"):
                    await _handle_or_log(handle, event["object"])

    async def _provision(self, claim: Json) -> None:
        metadata, spec = claim["metadata"], claim["spec"]
        if not _is_ours(claim, WANTED_FROM) or "volumeName" in spec or "deletionTimestamp" in metadata:
            return
        if spec["volumeMode"] != "Filesystem" or spec.keys() & {"selector", "dataSource", "dataSourceRef"}:
            log.warning("Claim %s stays Pending: only an empty directory can be provided", metadata["name"])
            return
        with suppress(Conflict):
            await self._kube.create(VOLUMES, self._volume_for(claim))

    async def _reclaim(self, volume: Json) -> None:
        is_released = volume.get("status", {}).get("phase") == "Released"
        is_disposable = volume["spec"]["persistentVolumeReclaimPolicy"] == "Delete"
        if not (_is_ours(volume, PROVISIONED_BY) and is_released and is_disposable):
            return
        metadata = volume["metadata"]
        # The data first, because only the object says that there is something left to remove.
        if (data := self._directory / metadata["name"]).exists():
            await asyncio.to_thread(remove_tree, data, force=True)
        if "deletionTimestamp" not in metadata:
            with suppress(Conflict, NotFound):
                await self._kube.delete(VOLUMES, "", metadata["name"], uid=metadata["uid"])

    def _volume_for(self, claim: Json) -> Json:
        metadata, spec = claim["metadata"], claim["spec"]
        name = f"pvc-{metadata['uid']}"
        identity = {field: metadata[field] for field in ("namespace", "name", "uid")}
        return {
            "apiVersion": "v1",
            "kind": "PersistentVolume",
            "metadata": {"name": name, "annotations": {PROVISIONED_BY: PROVISIONER}},
            "spec": {
                "claimRef": {"apiVersion": "v1", "kind": "PersistentVolumeClaim", **identity},
                "storageClassName": spec.get("storageClassName", ""),
                "accessModes": spec["accessModes"],
                "capacity": {"storage": spec["resources"]["requests"]["storage"]},
                "persistentVolumeReclaimPolicy": "Delete",
                "hostPath": {"path": str(self._directory / name), "type": "DirectoryOrCreate"},
            },
        }


def _is_ours(obj: Json, annotation: str) -> bool:
    return bool(obj["metadata"].get("annotations", {}).get(annotation) == PROVISIONER)


async def _handle_or_log(handle: Handler, obj: Json) -> None:
    """So that one bad object holds up no other."""
    try:
        await handle(obj)
    except (Forbidden, Rejected, OSError) as error:
        log.error("Cannot serve %s %s: %s", obj["kind"], obj["metadata"]["name"], error)
