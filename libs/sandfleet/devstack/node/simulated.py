"""The simulated node: runs nothing, and reports each pod Running and Ready in one write."""

import asyncio
import logging

from sandfleet.devstack.node.pod_ips import PodIps
from sandfleet.devstack.node.simulated_status import needs_report, next_status, start_seconds
from sandfleet.devstack.node.status import condition_is_true, finish_deletion, write_status
from sandfleet.kube import Json, Kube, KubeError, Rejected

WORKERS = 16
RETRY_SECONDS = 0.5

log = logging.getLogger(__name__)


class SimulatedPods:
    def __init__(self, kube: Kube, ips: PodIps) -> None:
        self._kube = kube
        self._ips = ips
        # The newest version of each pod that needs a write. Both hold at most one entry a pod.
        self._due: dict[str, Json] = {}
        self._queue: asyncio.Queue[str] = asyncio.Queue()
        self._unready: dict[str, Json] = {}
        self._reasserting: set[str] = set()
        # New pods with a delay: their newest version while it lasts, and then None.
        self._delayed: dict[str, Json | None] = {}

    async def run(self) -> None:
        async with asyncio.TaskGroup() as workers:
            for _ in range(WORKERS):
                workers.create_task(self._work())

    def update(self, pod: Json) -> None:
        uid = pod["metadata"]["uid"]
        if pod["status"].get("phase") == "Running" and not condition_is_true(pod, "Ready"):
            self._unready[uid] = pod
        else:
            self._unready.pop(uid, None)
            self._reasserting.discard(uid)
        if self._is_delayed(pod):
            return
        if uid in self._due or self._needs_write(pod):
            if uid not in self._due:
                self._queue.put_nowait(uid)
            self._due[uid] = pod

    def remove(self, uid: str) -> None:
        self._due.pop(uid, None)
        self._unready.pop(uid, None)
        self._reasserting.discard(uid)
        self._delayed.pop(uid, None)
        self._ips.release(uid)

    def reassert(self) -> None:
        self._reasserting = set(self._unready)
        for pod in list(self._unready.values()):
            self.update(pod)

    def _is_delayed(self, pod: Json) -> bool:
        uid = pod["metadata"]["uid"]
        if uid not in self._delayed and (seconds := start_seconds(pod)):
            self._delayed[uid] = pod
            asyncio.get_running_loop().call_later(seconds, self._end_delay, uid)
        if self._delayed.get(uid):
            self._delayed[uid] = None if "deletionTimestamp" in pod["metadata"] else pod
        return self._delayed.get(uid) is not None

    def _end_delay(self, uid: str) -> None:
        if pod := self._delayed.get(uid):
            self._delayed[uid] = None
            self.update(pod)

    def _needs_write(self, pod: Json) -> bool:
        metadata = pod["metadata"]
        return "deletionTimestamp" in metadata or metadata["uid"] in self._reasserting or needs_report(pod)

    async def _work(self) -> None:
        while True:
            uid = await self._queue.get()
            while pod := self._due.get(uid):
                try:
                    await self._write(pod)
                except Rejected as error:
                    log.error("The status of pod %s was refused: %s", pod["metadata"]["name"], error)
                except KubeError:
                    await asyncio.sleep(RETRY_SECONDS)
                    continue
                if self._due.get(uid) is pod:
                    del self._due[uid]

    async def _write(self, pod: Json) -> None:
        uid = pod["metadata"]["uid"]
        if "deletionTimestamp" in pod["metadata"]:
            await finish_deletion(self._kube, pod)
        elif self._needs_write(pod) and (ip := self._ips.assign(uid)):
            await write_status(self._kube, pod, next_status(pod, ip))
