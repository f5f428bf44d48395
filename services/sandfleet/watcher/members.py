"""Runs the watches of each member while its credentials are usable, and removes its stream with it."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn
from weakref import WeakValueDictionary

from nats.aio.msg import Msg

from sandfleet.bus import Bus, BusError
from sandfleet.bus.streams import delete_stream, stream_names
from sandfleet.kube import HUB, CredentialsError, Key, Kube
from sandfleet.messages import subjects
from sandfleet.messages.internal import WatchReport
from sandfleet.resources.declared import Declared
from sandfleet.resources.fleet.connections import name_problem, read_connection
from sandfleet.resources.fleet.members import is_removed
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.clusters.connections import Clusters
from sandfleet.runtime.clusters.sharding import RECHECK_SECONDS, ClusterShards
from sandfleet.runtime.controller.reconciler import NotYet
from sandfleet.runtime.signals import Signal


@dataclass
class _Member:
    uid: str
    revision: str
    watching: asyncio.Task[NoReturn]


class MemberWatches:
    def __init__(
        self,
        bus: Bus,
        clusters: Clusters,
        pedia_clusters: Cache[Declared],
        shards: ClusterShards,
        start_watches: Callable[[str, Kube], asyncio.Task[NoReturn]],
        is_leading: Callable[[], bool],
        system_namespace: str,
    ) -> None:
        self._bus = bus
        self._clusters = clusters
        self._pedia_clusters = pedia_clusters
        self._shards = shards
        self._start_watches = start_watches
        self._is_leading = is_leading
        self._system_namespace = system_namespace
        self.due: Signal[[Key]] = Signal()
        self._members: dict[str, _Member] = {}
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def stop_all(self) -> None:
        await asyncio.gather(*map(self._stop, list(self._members)))

    def keys(self) -> set[Key]:
        return {*self._pedia_clusters.keys(), *(Key(HUB, "", name) for name in self._members)}

    async def reconcile(self, key: Key) -> float | None:
        if name_problem(key.name):
            return None
        async with self._turns.setdefault(key.name, asyncio.Lock()):
            cluster = self._pedia_clusters.get(key) or await self._pedia_clusters.get_live(key)
            if cluster and not await self._shards.serves(cluster):
                await self._stop(key.name)
            elif cluster is None or is_removed(cluster.deleting, cluster.finalizers):
                await self._remove(key.name)
            elif revision := cluster.status.get("connectionRevision"):
                await self._connect(cluster, revision)
            else:
                await self._stop(key.name)
        return time.time() + RECHECK_SECONDS if cluster and self._shards.may_change_hands(cluster) else None

    async def _connect(self, cluster: Declared, revision: str) -> None:
        name = cluster.key.name
        member = self._members.get(name)
        if member and member.uid != cluster.uid:
            await self._remove(name)
            member = None
        if member and member.revision == revision:
            return
        whole = await self._pedia_clusters.get_live_json(cluster.key)
        if whole is None or whole["metadata"]["uid"] != cluster.uid:
            return  # That change brings the key up again.
        try:
            connection, _ = await read_connection(self._clusters.kube(HUB), self._system_namespace, whole)
            if member and self._clusters.uses(name, connection):
                member.revision = revision
                return
            await self._stop(name)
            kube = await self._clusters.connect(name, connection)
        except CredentialsError as error:
            await self._stop(name)
            raise NotYet(str(error)) from None
        self._members[name] = _Member(cluster.uid, revision, self._start_watches(name, kube))

    async def _stop(self, name: str) -> None:
        if member := self._members.pop(name, None):
            member.watching.cancel()
            await asyncio.wait([member.watching])
        await self._clusters.disconnect(name)

    async def _remove(self, name: str) -> None:
        await self._stop(name)
        await delete_stream(self._bus, subjects.objects_stream(name))

    async def look_for_orphans(self) -> None:
        for stream in await stream_names(self._bus):
            # A cluster's name needs no other escape.
            name = stream.removeprefix(subjects.OBJECTS_STREAMS).replace("_", ".")
            if (
                subjects.objects_stream(name) == stream
                and self._pedia_clusters.get(Key(HUB, "", name)) is None
            ):
                self.due.emit(Key(HUB, "", name))

    async def forget(self, request: Msg) -> None:
        """cluster-synchro asks, when a member is removed or its name has passed to another cluster."""
        name, report = request.data.decode(), WatchReport()
        if not self._is_leading() or name_problem(name) or not self._shards.is_ours(Key(HUB, "", name)):
            return
        try:
            async with self._turns.setdefault(name, asyncio.Lock()):
                await self._remove(name)
        except BusError as error:
            report.error = str(error)
        self.due.emit(Key(HUB, "", name))
        await self._bus.publish_best_effort(request.reply, report.encode())
