"""Marks the Pods of claimed sandboxes, so that an autoscaler does not evict them to empty a node."""

import asyncio
from collections import OrderedDict
from typing import NoReturn

import structlog

from sandfleet.kube import Key, KubeError
from sandfleet.pod_keeper.pods import NO_EVICTION, Pod
from sandfleet.runtime.cache import Cache

RETRY_SECONDS = 1

log = structlog.get_logger()


class Protection:
    """One write at a time. Autoscalers take minutes, and a burst of claims needs the API server more."""

    def __init__(self, pods: Cache[Pod]) -> None:
        self._pods = pods
        self._due: OrderedDict[Key, str] = OrderedDict()  # the Pod's UID
        self._pending = asyncio.Event()

    def __len__(self) -> int:
        return len(self._due)

    def request(self, pod: Pod) -> None:
        if not pod.protected and not pod.deleting:
            self._due[pod.key] = pod.uid
            self._pending.set()

    async def run(self) -> NoReturn:
        while True:
            await self._pending.wait()
            while self._due:
                key, uid = self._due.popitem(last=False)
                try:
                    await self._mark(key, uid)
                except KubeError as error:
                    log.warning("cannot mark a pod against eviction", pod=str(key), error=str(error))
                    self._due.setdefault(key, uid)
                    await asyncio.sleep(RETRY_SECONDS)
            self._pending.clear()

    async def _mark(self, key: Key, uid: str) -> None:
        pod = self._pods.get(key)
        if pod and pod.uid == uid and not pod.protected and not pod.deleting:
            # If it has changed meanwhile, that news brings it up again.
            await self._pods.write(pod, {"metadata": {"annotations": NO_EVICTION}})
