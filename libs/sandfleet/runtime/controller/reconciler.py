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
from sandfleet.kube import Key, KubeError
from sandfleet.runtime.controller.retries import Retries
from sandfleet.runtime.controller.worker_groups import FairQueue, Lanes

FRESHNESS_CHECK_SECONDS = 0.1
UNSTORED_RETRY_SECONDS = 2

RECONCILES = Counter("sandfleet_reconciles", "Reconciles, by result.", ["result"])
DURATION = Histogram("sandfleet_reconcile_seconds", "How long a reconcile takes.")
for _result in ("passed", "failed", "stale"):
    RECONCILES.labels(_result)  # A rate misses the step with which a series begins.

log = structlog.get_logger()

Reconcile = Callable[[Key], Awaitable[float | None]]
"""Returns None when done, or when to run again, by the reconciler's `now`. Raising means retry."""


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
        lanes: Lanes,
        retries: Retries,
        owns: Callable[[str], bool] = lambda _: True,
        otherwise: Reconcile | None = None,
        now: Callable[[], float] = time.time,
    ) -> None:
        """While a lane may not act, its keys go to `otherwise`, or nowhere.

        Whenever that changes, all of the lane's `keys` are taken up again. Keys in a namespace
        that it does not own are ignored.
        """
        self._reconcile = reconcile
        self._keys = keys
        self._lanes = lanes
        self._owns = owns
        self._retries = retries
        self._otherwise = otherwise
        self._now = now
        self._tasks: asyncio.TaskGroup | None = None
        self._queues: defaultdict[str, FairQueue] = defaultdict(FairQueue)
        self._busy: Tally[str] = Tally()
        self._running: dict[Key, bool] = {}  # whether it must run again
        self._timers: dict[Key, asyncio.TimerHandle] = {}
        self._acting: dict[str, bool] = {}
        self._deferred: dict[str, set[Key]] = {}
        self._gathering: set[Key] = set()

    @property
    def queued(self) -> int:
        waiting = sum(map(len, self._queues.values())) + sum(map(len, self._deferred.values()))
        return waiting + len(self._running)

    def settled(self, lane: str) -> bool:
        """Whether every key of the lane has had its turn."""
        return self._acting.get(lane, False) and not self._busy[lane]

    def enqueue(self, key: Key) -> None:
        if self._tasks is None or not self._owns(key.namespace):
            return  # `run` starts with every key.
        if key in self._running:
            self._running[key] = True
            return
        lane = self._lanes.of(key)
        self._queues[lane].add(key)
        if self._busy[lane] < self._lanes.workers(lane):
            self._busy[lane] += 1
            self._tasks.create_task(self._work(lane))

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
        before, self._acting = self._acting, {lane: self._lanes.may_act(lane) for lane in self._lanes.names()}
        due = {key for lane, acting in self._acting.items() if acting for key in self._deferred.pop(lane, ())}
        for lane in self._deferred.keys() - self._acting.keys():
            del self._deferred[lane]
        changed = {
            lane
            for lane, acting in self._acting.items()
            if acting != before.get(lane) and (acting or self._otherwise)
        }
        if changed:
            due.update(key for key in self._keys() if self._lanes.of(key) in changed)
        for key in due:
            self.enqueue(key)

    async def _work(self, lane: str) -> None:
        queue = self._queues[lane]
        while queue:
            key = queue.take()
            self._running[key] = False
            self._schedule(key, await self._attempt(key, lane))
            if self._running.pop(key):
                queue.add(key)
            # A run of keys that need no I/O must not starve the lease and the feeds.
            await asyncio.sleep(0)
        self._busy[lane] -= 1

    async def _attempt(self, key: Key, lane: str) -> float | None:
        """The one place where an outcome becomes a retry, a log line and a metric."""
        if lane not in self._acting and lane not in self._lanes.names():
            await self._retries.passed(key)  # Its cluster has gone. If it returns, so do its keys.
            return None
        acting = self._lanes.may_act(lane)
        reconcile = self._reconcile if acting else self._otherwise
        if not acting:
            self._deferred.setdefault(lane, set()).add(key)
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
                return self._now() + UNSTORED_RETRY_SECONDS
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
            delay = min(max(at - self._now(), 0.001), 3600)
            self._timers[key] = asyncio.get_running_loop().call_later(delay, self.enqueue, key)
