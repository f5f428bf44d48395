"""The reconcile loop: changes become keys, keys coalesce, and one key never runs twice at once."""

import asyncio
import time
from collections import Counter as Tally
from collections import OrderedDict, defaultdict
from collections.abc import Awaitable, Callable, Iterable
from typing import NoReturn

import structlog
from prometheus_client import Counter, Histogram

from sandfleet.bus import BusError
from sandfleet.kube import Key, KubeError
from sandfleet.runtime.retries import Retries

FRESHNESS_CHECK_SECONDS = 0.1
UNSTORED_RETRY_SECONDS = 2

RECONCILES = Counter("sandfleet_reconciles", "Reconciles, by result.", ["result"])
DURATION = Histogram("sandfleet_reconcile_seconds", "How long a reconcile takes.")

log = structlog.get_logger()

Reconcile = Callable[[Key], Awaitable[float | None]]
"""Returns None when done, or the time (`time.time()`) at which to run again. Raising means retry."""


class NotYet(Exception):
    """Any other failure that is expected, and that a retry may get past."""


def earliest(*times: float | None) -> float | None:
    return min((at for at in times if at is not None), default=None)


class Reconciler:
    def __init__(
        self,
        reconcile: Reconcile,
        *,
        keys: Callable[[], Iterable[Key]],
        clusters: Callable[[], Iterable[str]],
        may_act: Callable[[str], bool],
        retries: Retries,
        workers: int,
        otherwise: Reconcile | None = None,
    ) -> None:
        """While `may_act` is false for a cluster, its keys go to `otherwise`, or nowhere.

        Whenever `may_act` changes, all of the cluster's `keys` are taken up again.
        """
        self._reconcile = reconcile
        self._keys = keys
        self._clusters = clusters
        self._may_act = may_act
        self._retries = retries
        self._workers = workers
        self._otherwise = otherwise
        self._tasks: asyncio.TaskGroup | None = None
        self._queues: defaultdict[str, OrderedDict[Key, None]] = defaultdict(OrderedDict)
        self._busy: Tally[str] = Tally()
        self._running: dict[Key, bool] = {}  # whether it must run again
        self._timers: dict[Key, asyncio.TimerHandle] = {}
        self._acting: dict[str, bool] = {}
        self._deferred: set[Key] = set()
        self._gathering: set[Key] = set()

    @property
    def queued(self) -> int:
        return sum(map(len, self._queues.values())) + len(self._running) + len(self._deferred)

    def settled(self, cluster: str) -> bool:
        """Whether every key of the cluster has had its turn."""
        return self._acting.get(cluster, False) and not self._busy[cluster]

    def enqueue(self, key: Key) -> None:
        if self._tasks is None:
            return  # `run` starts with every key.
        if key in self._running:
            self._running[key] = True
            return
        self._queues[key.cluster][key] = None
        if self._busy[key.cluster] < self._workers:
            self._busy[key.cluster] += 1
            self._tasks.create_task(self._work(key.cluster))

    def enqueue_within(self, key: Key, seconds: float) -> None:
        """Lets a run of changes share one reconcile."""

        def stop_gathering() -> None:
            self._gathering.remove(key)
            self.enqueue(key)

        if key not in self._gathering:
            self._gathering.add(key)
            asyncio.get_running_loop().call_later(seconds, stop_gathering)

    async def run(self) -> NoReturn:
        try:
            async with asyncio.TaskGroup() as self._tasks:
                try:
                    self._tasks.create_task(self._retries.run(self.enqueue))
                    while True:
                        self._notice_changes_in_freshness()
                        await asyncio.sleep(FRESHNESS_CHECK_SECONDS)
                finally:
                    self._tasks = None
        finally:
            self._retries.step_down()
            for timer in self._timers.values():
                timer.cancel()
            for state in (
                self._timers,
                self._queues,
                self._busy,
                self._running,
                self._acting,
                self._deferred,
            ):
                state.clear()

    def _notice_changes_in_freshness(self) -> None:
        for cluster in self._clusters():
            acting = self._may_act(cluster)
            changed, self._acting[cluster] = acting != self._acting.get(cluster), acting
            due = {key for key in self._deferred if key.cluster == cluster} if acting else set()
            self._deferred -= due
            if changed and (acting or self._otherwise):
                due.update(key for key in self._keys() if key.cluster == cluster)
            for key in due:
                self.enqueue(key)

    async def _work(self, cluster: str) -> None:
        queue = self._queues[cluster]
        while queue:
            key, _ = queue.popitem(last=False)
            self._running[key] = False
            self._schedule(key, await self._attempt(key))
            if self._running.pop(key):
                queue[key] = None
            # A run of keys that need no I/O must not starve the lease and the feeds.
            await asyncio.sleep(0)
        self._busy[cluster] -= 1

    async def _attempt(self, key: Key) -> float | None:
        """The one place where an outcome becomes a retry, a log line and a metric."""
        acting = self._may_act(key.cluster)
        reconcile = self._reconcile if acting else self._otherwise
        if not acting:
            self._deferred.add(key)
        if reconcile is None:
            return None
        started = time.monotonic()
        try:
            again_at = await reconcile(key)
        except Exception as error:
            # Unexpected errors too: one bad object must not stop the others.
            RECONCILES.labels("failed").inc()
            expected = isinstance(error, KubeError | BusError | NotYet)
            log.warning("reconcile failed", key=str(key), error=str(error), exc_info=not expected)
            try:
                await self._retries.failed(key, str(error))
            except BusError:
                return time.time() + UNSTORED_RETRY_SECONDS
            return None
        finally:
            DURATION.observe(time.monotonic() - started)
        RECONCILES.labels("passed" if acting else "stale").inc()
        if acting:
            await self._retries.passed(key)
        return again_at

    def _schedule(self, key: Key, at: float | None) -> None:
        if timer := self._timers.pop(key, None):
            timer.cancel()
        if at is not None:
            # Capped, because the wall clock may be set meanwhile.
            delay = min(max(at - time.time(), 0.001), 3600)
            self._timers[key] = asyncio.get_running_loop().call_later(delay, self.enqueue, key)
