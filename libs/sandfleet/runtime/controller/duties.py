"""Lets a service with several things to reconcile run them on its one reconciler, each in its own lanes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NoReturn

from sandfleet.kube import HUB, Key
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.controller.worker_groups import Lanes
from sandfleet.runtime.runtime import Runtime

Needed = tuple[Cache[Any], str]
"""A cache and a cluster."""


class Duty(ABC):
    name: str
    workers = 1
    """For each cluster."""
    _enqueue: Callable[[Key], None] | None = None

    def clusters(self) -> Iterable[str]:
        return (HUB,)

    @abstractmethod
    def needs(self, cluster: str) -> Iterable[Needed]:
        """What must be fresh before it acts in that cluster."""

    @abstractmethod
    def keys(self) -> Iterable[Key]: ...

    @abstractmethod
    async def reconcile(self, key: Key) -> float | None: ...

    async def while_stale(self, key: Key) -> float | None:
        return None

    def enqueue(self, key: Key) -> None:
        if self._enqueue:
            self._enqueue(_tagged(self, key))


class Duties:
    def __init__(self, runtime: Runtime[Any], duties: Iterable[Duty]) -> None:
        self._runtime = runtime
        self._duties = {duty.name: duty for duty in duties}
        lanes = Lanes(names=self._lanes, of=_lane_of, workers=self._workers, may_act=self._may_act)
        self._loop = runtime.reconciler(
            self._reconcile, keys=self._keys, workers=lanes, otherwise=self._while_stale
        )
        for duty in self._duties.values():
            duty._enqueue = self._loop.enqueue

    async def run(self) -> NoReturn:
        await self._loop.run()

    def enqueue_all(self) -> None:
        for key in list(self._keys()):
            self._loop.enqueue(key)

    def _lanes(self) -> set[str]:
        return {f"{cluster}/{name}" for name, duty in self._duties.items() for cluster in duty.clusters()}

    def _workers(self, lane: str) -> int:
        # A retry may be left from a time when another duty was switched on.
        duty = self._duties.get(lane.partition("/")[2])
        return duty.workers if duty else 1

    def _may_act(self, lane: str) -> bool:
        cluster, _, name = lane.partition("/")
        needs = self._duties[name].needs(cluster)
        is_able = self._runtime.leading and cluster not in self._runtime.unreachable
        return is_able and all(cache.fresh(place) for cache, place in needs)

    def _keys(self) -> Iterator[Key]:
        for duty in self._duties.values():
            yield from map(partial(_tagged, duty), duty.keys())

    async def _reconcile(self, key: Key) -> float | None:
        duty, _, name = key.name.partition("/")
        return await self._duties[duty].reconcile(key._replace(name=name))

    async def _while_stale(self, key: Key) -> float | None:
        duty, _, name = key.name.partition("/")
        return (
            await self._duties[duty].while_stale(key._replace(name=name)) if self._runtime.leading else None
        )


def _tagged(duty: Duty, key: Key) -> Key:
    return Key(key.cluster, key.namespace, f"{duty.name}/{key.name}")


def _lane_of(key: Key) -> str:
    return f"{key.cluster}/{key.name.partition('/')[0]}"
