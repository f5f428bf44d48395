"""One cluster's part of the inventory: its record, its sources, and the syncs that fill them."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Mapping
from typing import TYPE_CHECKING, Any

from sandfleet.bus import Bus, BusError, NoResponders
from sandfleet.cluster_synchro.resource_sync import NEEDED_BY, ResourceSync, Shared
from sandfleet.inventory.model import ClusterRecord, InventoryError, ResourceType
from sandfleet.kube import HUB, Resource
from sandfleet.messages import subjects
from sandfleet.messages.internal import WatchReport
from sandfleet.runtime.caching.watch_client import PURGE_SECONDS, Watch
from sandfleet.runtime.telemetry.event_stream import Events

if TYPE_CHECKING:
    from sandfleet.inventory.store import Inventory, SourceWriter

STOP_SECONDS = 10


class Storage:
    def __init__(
        self,
        bus: Bus,
        shared: Shared,
        events: Events,
        spawn: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]],
        is_leading: Callable[[], bool],
        inventory: "Inventory",
        name: str,
        uid: str,
        in_status: Mapping[Resource, ResourceType],
        on_change: Callable[[], None],
    ) -> None:
        self.known = dict(in_status)
        """All that may have rows or messages."""
        self.complete: set[Resource] = set()
        self.syncs: dict[Resource, ResourceSync] = {}
        self._bus = bus
        self._shared = shared
        self._events = events
        self._spawn = spawn
        self._is_leading = is_leading
        self._inventory = inventory
        self._name = name
        self._uid = uid
        self._on_change = on_change
        self._is_loaded = False
        self._problem: str | None = None
        self._emitted: dict[Resource, str | None] = {}
        """The last event about each: a fault's reason, or None for being in sync."""
        self._noted: dict[Resource, str | None] = {}
        """The problem that the database has for each."""
        self._tasks: dict[Resource, asyncio.Task[None]] = {}
        self._repairing = asyncio.Lock()

    async def load(self) -> None:
        if self._is_loaded:
            return
        await self._inventory.migrate()
        catalog = await self._inventory.catalog()
        sources = [source for source in catalog.sources if source.cluster == self._name]
        if (record := catalog.clusters.get(self._name)) and record.uid != self._uid:
            await self.purge()  # What is stored under this name is another cluster's.
            sources = []
        self.known |= {source.type.resource: source.type for source in sources}
        self.complete = {source.type.resource for source in sources if source.complete}
        self._is_loaded = True

    async def record_problem(self, problem: str | None) -> None:
        """Tells search how far the cluster's objects can be trusted."""
        self._problem = problem
        await self._put_record()
        for resource, sync in list(self.syncs.items()):
            if self._noted.get(resource, "") != (message := sync.fault.message if sync.fault else None):
                await self._inventory.set_problem(self._name, resource, message)
                self._noted[resource] = message

    async def follow(self, types: Mapping[Resource, ResourceType]) -> None:
        """Exactly these. New ones start first, so that a purge that fails holds up none."""
        self.known |= types
        await self._stop(
            [resource for resource, sync in self.syncs.items() if types.get(resource) != sync.type]
        )
        for resource in types.keys() - self.syncs.keys():
            sync = ResourceSync(
                self._bus, self._shared, self._name, types[resource], self._open_source, self._on_sync_change
            )
            self.syncs[resource], self._tasks[resource] = sync, self._spawn(sync.run())
        for resource in self.known.keys() - types.keys():
            await Watch(self._bus, self._name, resource, by=NEEDED_BY).withdraw()
            await self._inventory.remove_source(self._name, resource)
            del self.known[resource]
            self.complete.discard(resource)
            self._emitted.pop(resource, None)
            self._emit("resource_removed", f"{_shown(resource)} is no longer synced, and was purged", None)

    async def stop(self) -> None:
        await self._stop(list(self.syncs))

    async def purge(self) -> None:
        """The rows go last, since they are what a later sweep would find."""
        if self._name == HUB:  # Its stream serves the other services too.
            await self.follow({})
        else:
            await self.stop()
            await self._have_stream_removed()
        await self._inventory.remove_cluster(self._name)

    async def _have_stream_removed(self) -> None:
        subject = f"{subjects.FORGET}.{subjects.token(self._name)}"
        try:
            answer = await self._bus.request(subject, self._name.encode(), timeout=PURGE_SECONDS)
        except NoResponders:
            raise BusError("no watcher is active to remove its stream") from None
        if error := WatchReport.model_validate_json(answer).error:
            raise BusError(error)

    async def _stop(self, resources: list[Resource]) -> None:
        tasks = [self._tasks.pop(resource) for resource in resources]
        for resource, task in zip(resources, tasks, strict=True):
            del self.syncs[resource]
            task.cancel()
        if tasks:  # A write that outlasts this is fenced by whatever comes next.
            await asyncio.wait(tasks, timeout=STOP_SECONDS)

    async def _open_source(self, type_: ResourceType) -> "SourceWriter":
        if not self._is_leading():
            raise BusError("this replica no longer leads")
        try:
            writer = await self._inventory.open_source(self._name, type_)
        except InventoryError:  # It may have been wiped.
            async with self._repairing:
                await self._inventory.migrate()
                await self._put_record()
            writer = await self._inventory.open_source(self._name, type_)
        self._noted.pop(type_.resource, None)
        return writer

    async def _put_record(self) -> None:
        record = ClusterRecord(name=self._name, uid=self._uid, problem=self._problem, checked_at=time.time())
        await self._inventory.put_cluster(record)

    def _on_sync_change(self, sync: ResourceSync) -> None:
        resource, fault = sync.type.resource, sync.fault
        if sync.is_synced:
            self.complete.add(resource)
        state = fault.reason if fault else None
        if (fault or sync.is_synced) and self._emitted.get(resource, "") != state:
            self._emitted[resource] = state
            # One outage meets every resource, and is told once.
            is_shared = any(other is not sync and other.fault == fault for other in self.syncs.values())
            if fault and not is_shared:
                self._emit("sync_failed", f"{_shown(resource)}: {fault.message}", fault.reason)
            elif not fault:
                self._emit("resource_synced", f"{_shown(resource)} is in sync", None)
        self._on_change()

    def _emit(self, kind: str, message: str, reason: str | None) -> None:
        self._events.emit(kind, message, cluster=self._name, reason=reason)


def _shown(resource: Resource) -> str:
    return f"{resource} ({resource.version})"
