"""Takes our finalizers off, so that nothing waits for a service that has gone."""

import asyncio
import contextlib
import time

from sandfleet.kube import Conflict, Json, Kube, NotServed, Resource
from sandfleet.kube.errors import NotFound
from sandfleet.kube.resource import PODS
from sandfleet.resources import names
from sandfleet.resources.fleet import members, offloading
from sandfleet.resources.installation.install import InstallError
from sandfleet.resources.sandboxes import checkpoint

STOP_SECONDS = 120
POLL_SECONDS = 0.5
# With the service that would put each back.
FINALIZERS = {
    names.PEDIA_CLUSTERS: ((names.CLUSTER_FINALIZER, *members.WORKLOAD_FINALIZERS), "cluster-synchro"),
    names.OFFLOADINGS: ((offloading.FINALIZER,), "reflector"),
    names.CHECKPOINTS: ((checkpoint.FINALIZER,), "snapshot-keeper"),
}


async def wait_until_stopped(kube: Kube, namespace: str) -> None:
    labels = names.pods_of(*(service for _, service in FINALIZERS.values()))
    deadline = time.monotonic() + STOP_SECONDS
    while pods := [pod["metadata"]["name"] async for pod in kube.items(PODS, namespace, labels=labels)]:
        if time.monotonic() > deadline:
            raise InstallError(
                f"the pod {pods[0]} still runs after {STOP_SECONDS} s, and would put them back"
            )
        await asyncio.sleep(POLL_SECONDS)


async def remove_finalizers(kube: Kube) -> list[str]:
    """Returns the objects that had one."""
    freed = []
    for resource, (ours, _) in FINALIZERS.items():
        with contextlib.suppress(NotServed):
            async for obj in kube.items(resource):
                if await _remove(kube, resource, obj, ours):
                    meta = obj["metadata"]
                    freed.append(
                        "/".join(filter(None, (resource.plural, meta.get("namespace"), meta["name"])))
                    )
    return freed


async def _remove(kube: Kube, resource: Resource, obj: Json | None, ours: tuple[str, ...]) -> bool:
    while obj and set(ours) & set((meta := obj["metadata"]).get("finalizers", ())):
        namespace = meta.get("namespace", "")
        patch = {"metadata": {"finalizers": [each for each in meta["finalizers"] if each not in ours]}}
        try:
            await kube.patch(resource, namespace, meta["name"], patch, version=meta["resourceVersion"])
            return True
        except (Conflict, NotFound):
            obj = await kube.get(resource, namespace, meta["name"])
    return False
