"""Marks the Pods of claimed sandboxes, so that an autoscaler does not evict them to empty a node."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import NoReturn

import structlog

from sandfleet.kube import Key, KubeError
from sandfleet.pod_keeper.pods import NO_EVICTION, Pod
from sandfleet.runtime.cache import Cache

RETRY_SECONDS = 1
LULL_SECONDS = 0.25
MAX_DELAY_SECONDS = 15

log = structlog.get_logger()


class Protection:
    """One write at a time, in a lull. Autoscalers take minutes, and claims need the API server more."""

    def __init__(self, pods: Cache[Pod], may_act: Callable[[str], bool]) -> None:
        self._may_act = may_act
        self._pods = pods
        self._due: OrderedDict[Key, tuple[str, float]] = OrderedDict()  # the Pod's UID, and a deadline
        self._lull_at = 0.0
        self._pending = asyncio.Event()

    def __len__(self) -> int:
        return len(self._due)

    def request(self, pod: Pod) -> None:
        if not pod.protected and not pod.deleting:
            now, known = time.monotonic(), self._due.get(pod.key)
            self._due[pod.key] = (pod.uid, known[1] if known else now + MAX_DELAY_SECONDS)
            self._lull_at = now + LULL_SECONDS
            self._pending.set()

    async def run(self) -> NoReturn:
        while True:
            await self._pending.wait()
            while self._due:
                key, (uid, deadline) = next(iter(self._due.items()))
                if (early := min(self._lull_at, deadline) - time.monotonic()) > 0:
                    await asyncio.sleep(early)
                    continue
                del self._due[key]
                try:
                    await self._mark(key, uid)
                except KubeError as error:
                    log.warning("cannot mark a pod against eviction", pod=str(key), error=str(error))
                    # A member's pods are all looked at again when it is back.
                    if self._may_act(key.cluster):
                        self._due.setdefault(key, (uid, deadline))
                        await asyncio.sleep(RETRY_SECONDS)
            self._pending.clear()

    async def _mark(self, key: Key, uid: str) -> None:
        pod = self._pods.get(key)
        if pod and pod.uid == uid and not pod.protected and not pod.deleting:
            # If it has changed meanwhile, that news brings it up again.
            await self._pods.write(pod, {"metadata": {"annotations": NO_EVICTION}})
