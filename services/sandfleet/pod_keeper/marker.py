"""Writes the marks that a Pod lacks: after its claim, or if somebody has taken them off."""

import asyncio
import contextlib
from collections import Counter, OrderedDict, defaultdict
from typing import NoReturn

import structlog

from sandfleet.kube import Conflict, Forbidden, Json, Key, KubeError, NotFound, Rejected
from sandfleet.kube.resource import PODS
from sandfleet.pod_keeper.marks import missing_marks
from sandfleet.pod_keeper.pods import Pod
from sandfleet.pod_keeper.status import KeptSandbox
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.settings import KubeSettings

WRITES_AT_ONCE = 16
RETRY_SECONDS = 1
REFUSED_RETRY_SECONDS = 60

log = structlog.get_logger()

_Lane = tuple[str, bool]
"""A cluster, and whether these are its claimed Pods."""


class Marker:
    """It has queues of its own, so that a claim's labels wait for no refill and for no other cluster."""

    def __init__(
        self, runtime: Runtime[KubeSettings], sandboxes: Cache[KeptSandbox], pods: Cache[Pod]
    ) -> None:
        self._runtime = runtime
        self._sandboxes = sandboxes
        self._pods = pods
        self._tasks: asyncio.TaskGroup | None = None
        # Each holds a Pod at most once.
        self._due: defaultdict[_Lane, OrderedDict[Key, None]] = defaultdict(OrderedDict)
        self._retries: dict[Key, asyncio.TimerHandle] = {}
        self._workers: Counter[_Lane] = Counter()
        sandboxes.on_change(self._on_change)
        pods.on_change(self._on_change)

    def __len__(self) -> int:
        return sum(map(len, self._due.values())) + self._workers.total() + len(self._retries)

    async def run(self) -> NoReturn:
        try:
            async with asyncio.TaskGroup() as self._tasks:
                try:
                    for pod in self._pods.values():
                        self._request(pod.key)
                    while True:
                        await asyncio.Future()
                finally:
                    self._tasks = None
        finally:
            for timer in self._retries.values():
                timer.cancel()
            for state in (self._due, self._retries, self._workers):
                state.clear()

    def _on_change(self, old: KeptSandbox | Pod | None, new: KeptSandbox | Pod | None) -> None:
        if changed := new or old:
            self._request(changed.key)

    def _request(self, key: Key) -> None:
        if timer := self._retries.pop(key, None):
            timer.cancel()
        sandbox = self._sandboxes.get(key)
        if self._tasks is None or sandbox is None or not self._patch_for(key):
            return
        lane = (key.cluster, sandbox.locked)
        self._due[lane][key] = None
        if self._workers[lane] < (WRITES_AT_ONCE if sandbox.locked else 1):
            self._workers[lane] += 1
            self._tasks.create_task(self._work(lane))

    def _patch_for(self, key: Key) -> Json | None:
        sandbox, pod = self._sandboxes.get(key), self._pods.get(key)
        if not (sandbox and pod and pod.sandbox_uid == sandbox.uid) or sandbox.deleting or pod.deleting:
            return None
        missing = missing_marks(sandbox, pod.marks)
        return (
            {"metadata": missing | {"resourceVersion": str(pod.version)}} if any(missing.values()) else None
        )

    async def _work(self, lane: _Lane) -> None:
        due = self._due[lane]
        while due:
            key, _ = due.popitem(last=False)
            if not self._runtime.can_write(key.cluster):
                self._retry(key, RETRY_SECONDS)
                continue
            try:
                await self._mark(key)
            except KubeError as error:
                log.warning("cannot mark a pod", pod=str(key), error=str(error))
                is_refused = isinstance(error, Forbidden | Rejected)
                self._retry(key, REFUSED_RETRY_SECONDS if is_refused else RETRY_SECONDS)
        self._workers[lane] -= 1

    async def _mark(self, key: Key) -> None:
        if patch := self._patch_for(key):
            # The news of its change brings it up again. Asking now could find it gone, without hearing why.
            with contextlib.suppress(Conflict, NotFound):
                written = await self._runtime.kube(key.cluster).patch(PODS, key.namespace, key.name, patch)
                self._pods.apply_response(key.cluster, written)

    def _retry(self, key: Key, seconds: float) -> None:
        if key not in self._retries:
            self._retries[key] = asyncio.get_running_loop().call_later(seconds, self._request, key)
