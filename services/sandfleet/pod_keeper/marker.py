"""Writes the marks that a Pod lacks: after its claim, or if somebody has taken them off."""

import time
from collections.abc import Callable

import structlog

from sandfleet.kube import Conflict, Forbidden, Json, Key, Kube, KubeError, NotFound, Rejected
from sandfleet.kube.resource import PODS
from sandfleet.pod_keeper.marks import missing_marks
from sandfleet.pod_keeper.pods import Pod
from sandfleet.pod_keeper.status import KeptSandbox
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.signals import Signal

RETRY_SECONDS = 1
REFUSED_RETRY_SECONDS = 60

log = structlog.get_logger()


class Marker:
    """Patches Pods' marks. It has reconcilers of its own, so that a claim's labels wait for no refill."""

    def __init__(self, kube: Callable[[str], Kube], sandboxes: Cache[KeptSandbox], pods: Cache[Pod]) -> None:
        self._kube = kube
        self._sandboxes = sandboxes
        self._pods = pods
        self.claimed_due: Signal[[Key]] = Signal()
        self.warm_due: Signal[[Key]] = Signal()

    def keys(self, *, locked: bool) -> list[Key]:
        return [
            each.key
            for each in self._sandboxes.values()
            if each.locked == locked and self._patch_for(each.key)
        ]

    def on_change(self, old: KeptSandbox | Pod | None, new: KeptSandbox | Pod | None) -> None:
        key = new and (new.sandbox_key if isinstance(new, Pod) else new.key)
        if key and (sandbox := self._sandboxes.get(key)) and self._patch_for(key):
            (self.claimed_due if sandbox.locked else self.warm_due).emit(key)

    def _pod_of(self, key: Key) -> Pod | None:
        sandbox = self._sandboxes.get(key)
        return self._pods.get(sandbox.pod_key) if sandbox else None

    def _patch_for(self, key: Key) -> Json | None:
        sandbox, pod = self._sandboxes.get(key), self._pod_of(key)
        if not (sandbox and pod and pod.sandbox_uid == sandbox.uid) or sandbox.deleting or pod.deleting:
            return None
        missing = missing_marks(sandbox, pod.marks)
        # An empty manager ends the tracking of field managers, which is much of what a write costs.
        return {"metadata": {**missing, "managedFields": [{}]}} if any(missing.values()) else None

    async def mark(self, key: Key) -> float | None:
        if (pod := self._pod_of(key)) and (patch := self._patch_for(key)):
            try:
                written = await self._kube(key.cluster).patch(PODS, *pod.key[1:], patch, version=pod.version)
                self._pods.apply_response(key.cluster, written)
            except (Conflict, NotFound):
                # Its change brings it up again. Asking now could find it gone, without hearing why.
                return None
            except KubeError as error:
                log.warning("cannot mark a pod", pod=str(key), error=str(error))
                is_refused = isinstance(error, Forbidden | Rejected)
                return time.time() + (REFUSED_RETRY_SECONDS if is_refused else RETRY_SECONDS)
        return None
