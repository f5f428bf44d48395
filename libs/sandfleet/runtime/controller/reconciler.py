"""The reconcile loop: changes become keys, keys coalesce, and one key never runs twice at once."""

import asyncio
import time
from collections import Counter as Tally
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from typing import NoReturn

import structlog
from prometheus_client import Counter, Histogram

from sandfleet.bus import BusError
from sandfleet.bus.ticks import until_tick
from sandfleet.kube import HUB, Key, KubeError
from sandfleet.runtime.controller.local_retries import LocalRetries
from sandfleet.runtime.controller.retries import Receiver, Retries
from sandfleet.runtime.round_robin import RoundRobin
from sandfleet.runtime.tasks import wait_for_event

# Changes in freshness that come within this time share one look.
FRESHNESS_GATHER_SECONDS = 0.1
# For what changes without a call of `review`, such as a Lease that was renewed late.
FRESHNESS_CHECK_SECONDS = 2
# A look goes through every cluster, and perhaps every key, so looks are rarer while a large fleet loads.
FRESHNESS_CPU_SHARE = 0.01
UNSTORED_RETRY_SECONDS = 2
MAX_RUN_SECONDS = 0.001

RECONCILES = Counter("sandfleet_reconciles", "Reconciles, by result.", ["controller", "result"])
DURATION = Histogram("sandfleet_reconcile_seconds", "How long a reconcile takes.", ["controller"])
# The key of a reconciler that looks after the hub as a whole, and not after objects.
HUB_KEY = Key(HUB, "", "")

log = structlog.get_logger()

Reconcile = Callable[[Key], Awaitable[float | None]]
"""Returns None when done, or when to run again, by the reconciler's `now`. Raising means retry."""


class NotYet(Exception):
    """Any other failure that is expected, and that a retry may get past."""


def earliest(*times: float | None) -> float | None:
    """The first of the times that are not None."""
    return min((at for at in times if at is not None), default=None)


class Reconciler:
    """One controller's loop. Each cluster has its own workers, in whose queue namespaces take turns.

    `Runtime.reconciler` makes a reconciler, and explains the options.
    """

    def __init__(
        self,
        name: str,
        reconcile: Reconcile,
        *,
        keys: Callable[[], Iterable[Key]],
        workers: int,
        clusters: Callable[[], Iterable[str]],
        can_write: Callable[[str], bool],
        owns: Callable[[str], bool],
        retries: Retries | LocalRetries,
        takes_retry: Callable[[Key], bool] | None,
        while_stale: Reconcile | None,
        now: Callable[[], float],
    ) -> None:
        self.name = name
        self._reconcile = reconcile
        self._keys = keys
        self._workers = workers
        self._clusters = clusters
        self._can_write = can_write
        self._owns = owns
        self._retries = retries
        self._takes_retry = takes_retry
        self._while_stale = while_stale
        self._now = now
        self._tasks: asyncio.TaskGroup | None = None
        self._queues: defaultdict[str, RoundRobin[Key]] = defaultdict(
            lambda: RoundRobin(lambda key: key.namespace)
        )
        self._busy: Tally[str] = Tally()
        self._starting: set[str] = set()
        """The clusters with a worker that has yet to take its first key."""
        self._running: dict[Key, bool] = {}  # whether it must run again
        self._timers: dict[Key, asyncio.TimerHandle] = {}
        self._writable: dict[str, bool] = {}
        self._deferred: dict[str, set[Key]] = {}
        self._gathering: set[Key] = set()
        # All from the start, since a rate misses the step with which a series begins.
        self._counts = {result: RECONCILES.labels(name, result) for result in ("passed", "failed", "stale")}
        self._review = asyncio.Event()
        self._duration = DURATION.labels(name)

    @property
    def is_running(self) -> bool:
        return self._tasks is not None

    @property
    def queued(self) -> int:
        waiting = sum(map(len, self._queues.values())) + sum(map(len, self._deferred.values()))
        return waiting + len(self._running)

    def settled(self, cluster: str) -> bool:
        """Whether every key of the cluster has had its turn."""
        # The last look at freshness may be seconds old.
        is_writable = self._writable.get(cluster, False) and self._can_write(cluster)
        return is_writable and not self._busy[cluster] and not self._deferred.get(cluster)

    def enqueue(self, key: Key) -> None:
        if self._tasks is None or not self._owns(key.namespace):
            return  # `run` starts with every key.
        if key in self._running:
            self._running[key] = True
            return
        cluster = key.cluster
        self._queues[cluster].add(key)
        self._add_worker(cluster)

    def _add_worker(self, cluster: str) -> None:
        """One at a time. Most keys need no I/O, and a task for each would cost more than they do."""
        if self._tasks and cluster not in self._starting and self._busy[cluster] < self._workers:
            self._starting.add(cluster)
            self._busy[cluster] += 1
            self._tasks.create_task(self._work(cluster))

    def review(self) -> None:
        """The clusters, or which of them can be written to, may have changed."""
        self._review.set()

    def enqueue_all(self) -> None:
        for key in list(self._keys()):
            self.enqueue(key)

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
            with self._retries.delivering(self.name, Receiver(self.enqueue, self._takes_retry)):
                async with asyncio.TaskGroup() as self._tasks:
                    try:
                        while True:
                            self._review.clear()
                            started = time.thread_time()
                            self._notice_changes_in_freshness()
                            rest = min(
                                (time.thread_time() - started) / FRESHNESS_CPU_SHARE, FRESHNESS_CHECK_SECONDS
                            )
                            await asyncio.sleep(rest)
                            if await wait_for_event(self._review, until_tick(FRESHNESS_CHECK_SECONDS)):
                                await asyncio.sleep(until_tick(FRESHNESS_GATHER_SECONDS))
                    finally:
                        self._tasks = None
        finally:
            for timer in self._timers.values():
                timer.cancel()
            for state in (
                self._timers,
                self._queues,
                self._busy,
                self._starting,
                self._running,
                self._writable,
                self._deferred,
            ):
                state.clear()

    def _notice_changes_in_freshness(self) -> None:
        before, self._writable = (
            self._writable,
            {cluster: self._can_write(cluster) for cluster in self._clusters()},
        )
        due = {
            key
            for cluster, can_write in self._writable.items()
            if can_write
            for key in self._deferred.pop(cluster, ())
        }
        for cluster in self._deferred.keys() - self._writable.keys():
            del self._deferred[cluster]
        changed = {
            cluster
            for cluster, can_write in self._writable.items()
            if can_write != before.get(cluster) and (can_write or self._while_stale)
        }
        if changed:
            due.update(key for key in self._keys() if key.cluster in changed)
        for key in due:
            self.enqueue(key)

    async def _work(self, cluster: str) -> None:
        queue, rested_at = self._queues[cluster], time.monotonic()
        self._starting.discard(cluster)
        while queue:
            key = queue.take()
            if queue:
                self._add_worker(cluster)  # It gets its turn only if this one has to wait.
            self._running[key] = False
            self._schedule(key, await self._attempt(key, cluster))
            if self._running.pop(key):
                queue.add(key)
            # A run of keys that need no I/O must not starve the lease and the feeds.
            if queue and time.monotonic() - rested_at > MAX_RUN_SECONDS:
                await asyncio.sleep(0)
                rested_at = time.monotonic()
        self._busy[cluster] -= 1

    async def _attempt(self, key: Key, cluster: str) -> float | None:
        """The one place where an outcome becomes a retry, a log line and a metric."""
        if cluster not in self._writable and cluster not in self._clusters():
            await self._retries.passed(self.name, key)  # Its cluster has gone. If it returns, so do its keys.
            return None
        can_write = self._can_write(cluster)
        reconcile = self._reconcile if can_write else self._while_stale
        if not can_write:
            self._deferred.setdefault(cluster, set()).add(key)
        if reconcile is None:
            return None
        started = time.monotonic()
        try:
            again_at = await reconcile(key)
        except Exception as error:
            # Unexpected errors too: one bad object must not stop the others.
            self._counts["failed"].inc()
            expected = isinstance(error, KubeError | BusError | NotYet)
            log.warning(
                "reconcile failed",
                controller=self.name,
                key=str(key),
                error=str(error),
                exc_info=not expected,
            )
            try:
                await self._retries.failed(self.name, key, str(error))
            except BusError:
                return self._now() + UNSTORED_RETRY_SECONDS
            return None
        finally:
            self._duration.observe(time.monotonic() - started)
        self._counts["passed" if can_write else "stale"].inc()
        if can_write:
            await self._retries.passed(self.name, key)
        return again_at

    def _schedule(self, key: Key, at: float | None) -> None:
        if timer := self._timers.pop(key, None):
            timer.cancel()
        if at is not None:
            # Capped, because the wall clock may be set meanwhile.
            delay = min(max(at - self._now(), 0.001), 3600)
            self._timers[key] = asyncio.get_running_loop().call_later(delay, self.enqueue, key)
