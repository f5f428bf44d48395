"""Runs the watches of each member while its credentials are usable, and removes its stream with it."""

import asyncio
import time
from dataclasses import dataclass
from typing import NoReturn
from weakref import WeakValueDictionary

from nats.aio.msg import Msg

from sandfleet.bus import BusError
from sandfleet.bus.streams import delete_stream, stream_names
from sandfleet.kube import HUB, CredentialsError, Key
from sandfleet.messages import subjects
from sandfleet.messages.internal import WatchReport
from sandfleet.resources.declared import Declared
from sandfleet.resources.fleet.connections import name_problem, read_connection
from sandfleet.resources.fleet.members import is_removed
from sandfleet.resources.names import PEDIA_CLUSTERS
from sandfleet.runtime.clusters.sharding import RECHECK_SECONDS, ClusterShards
from sandfleet.runtime.controller.reconciler import NotYet
from sandfleet.runtime.runtime import Runtime
from sandfleet.watcher.settings import WatcherSettings
from sandfleet.watcher.watches import Watches

WORKERS = 8
SWEEP_SECONDS = 60


@dataclass
class _Member:
    uid: str
    revision: str
    watching: asyncio.Task[NoReturn]


class MemberWatches:
    def __init__(self, runtime: Runtime[WatcherSettings]) -> None:
        self._runtime = runtime
        self._members: dict[str, _Member] = {}
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._clusters = runtime.cache(PEDIA_CLUSTERS, Declared.read, where=HUB.__eq__)
        self._shards = ClusterShards(
            runtime.kube(HUB), runtime.settings, runtime.service.lock, self._clusters
        )
        self._loop = runtime.reconciler(
            self._reconcile, name="member", keys=self._keys, workers=WORKERS, takes_retry=self._shards.is_ours
        )
        self.orphans_loop = runtime.every(SWEEP_SECONDS, self._look_for_orphans, name="orphans")
        self._clusters.on_change(self._on_change)

    async def run_term(self) -> None:
        try:
            async with self._runtime.bus.subscription(f"{subjects.FORGET}.*", self._forget):
                await self._loop.run()
        finally:
            await asyncio.gather(*map(self._stop, list(self._members)))

    def _keys(self) -> set[Key]:
        return {*self._clusters.keys(), *(Key(HUB, "", name) for name in self._members)}

    def _on_change(self, old: Declared | None, new: Declared | None) -> None:
        if changed := new or old:
            self._loop.enqueue(changed.key)

    async def _reconcile(self, key: Key) -> float | None:
        if name_problem(key.name):
            return None
        async with self._turns.setdefault(key.name, asyncio.Lock()):
            cluster = self._clusters.get(key) or await self._clusters.get_live(key)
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
        name, settings = cluster.key.name, self._runtime.settings
        member = self._members.get(name)
        if member and member.uid != cluster.uid:
            await self._remove(name)
            member = None
        if member and member.revision == revision:
            return
        whole = await self._clusters.get_live_json(cluster.key)
        if whole is None or whole["metadata"]["uid"] != cluster.uid:
            return  # That news brings the key up again.
        try:
            connection, _ = await read_connection(self._runtime.kube(HUB), settings.system_namespace, whole)
            if member and self._runtime.clusters.uses(name, connection):
                member.revision = revision
                return
            await self._stop(name)
            kube = await self._runtime.clusters.connect(name, connection)
        except CredentialsError as error:
            await self._stop(name)
            raise NotYet(str(error)) from None
        watching = self._runtime.spawn(Watches(self._runtime, name, kube).run())
        self._members[name] = _Member(cluster.uid, revision, watching)

    async def _stop(self, name: str) -> None:
        if member := self._members.pop(name, None):
            member.watching.cancel()
            await asyncio.wait([member.watching])
        await self._runtime.clusters.disconnect(name)

    async def _remove(self, name: str) -> None:
        await self._stop(name)
        await delete_stream(self._runtime.bus, subjects.objects_stream(name))

    async def _look_for_orphans(self) -> None:
        for stream in await stream_names(self._runtime.bus):
            # A cluster's name needs no other escape.
            name = stream.removeprefix(subjects.OBJECTS_STREAMS).replace("_", ".")
            if subjects.objects_stream(name) == stream and self._clusters.get(Key(HUB, "", name)) is None:
                self._loop.enqueue(Key(HUB, "", name))

    async def _forget(self, request: Msg) -> None:
        """cluster-synchro asks, when a member is removed or its name has passed to another cluster."""
        name, report = request.data.decode(), WatchReport()
        if not self._runtime.leading or name_problem(name) or not self._shards.is_ours(Key(HUB, "", name)):
            return
        try:
            async with self._turns.setdefault(name, asyncio.Lock()):
                await self._remove(name)
        except BusError as error:
            report.error = str(error)
        self._loop.enqueue(Key(HUB, "", name))
        await self._runtime.bus.publish_best_effort(request.reply, report.encode())
