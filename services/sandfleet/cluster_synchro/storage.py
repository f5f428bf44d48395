"""One cluster's part of the inventory: its record, its sources, and the pipes that fill them."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Mapping
from typing import TYPE_CHECKING, Any

from sandfleet.bus import Bus, BusError, NoResponders
from sandfleet.cluster_synchro.pipe import NEEDED_BY, Pipe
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
        self.pipes: dict[Resource, Pipe] = {}
        self._bus = bus
        self._events = events
        self._spawn = spawn
        self._is_leading = is_leading
        self._inventory = inventory
        self._name = name
        self._uid = uid
        self._on_change = on_change
        self._is_loaded = False
        self._problem: str | None = None
        self._told: dict[Resource, str | None] = {}
        """The last event about each: a trouble's reason, or None for being in sync."""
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

    async def vouch(self, problem: str | None) -> None:
        """Tells search how far the cluster's objects can be trusted."""
        self._problem = problem
        await self._put_record()
        for resource, pipe in list(self.pipes.items()):
            if self._noted.get(resource, "") != (message := pipe.trouble.message if pipe.trouble else None):
                await self._inventory.set_problem(self._name, resource, message)
                self._noted[resource] = message

    async def follow(self, types: Mapping[Resource, ResourceType]) -> None:
        """Exactly these. New ones start first, so that a purge that fails holds up none."""
        self.known |= types
        await self._stop(
            [resource for resource, pipe in self.pipes.items() if types.get(resource) != pipe.type]
        )
        for resource in types.keys() - self.pipes.keys():
            pipe = Pipe(self._bus, self._name, types[resource], self._open_source, self._on_pipe_change)
            self.pipes[resource], self._tasks[resource] = pipe, self._spawn(pipe.run())
        for resource in self.known.keys() - types.keys():
            await Watch(self._bus, self._name, resource, by=NEEDED_BY).withdraw()
            await self._inventory.remove_source(self._name, resource)
            del self.known[resource]
            self.complete.discard(resource)
            self._told.pop(resource, None)
            self._emit("resource_removed", f"{_shown(resource)} is no longer synced, and was purged", None)

    async def stop(self) -> None:
        await self._stop(list(self.pipes))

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
            del self.pipes[resource]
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

    def _on_pipe_change(self, pipe: Pipe) -> None:
        resource, trouble = pipe.type.resource, pipe.trouble
        if pipe.is_synced:
            self.complete.add(resource)
        state = trouble.reason if trouble else None
        if (trouble or pipe.is_synced) and self._told.get(resource, "") != state:
            self._told[resource] = state
            # One outage meets every resource, and is told once.
            is_shared = any(other is not pipe and other.trouble == trouble for other in self.pipes.values())
            if trouble and not is_shared:
                self._emit("sync_failed", f"{_shown(resource)}: {trouble.message}", trouble.reason)
            elif not trouble:
                self._emit("resource_synced", f"{_shown(resource)} is in sync", None)
        self._on_change()

    def _emit(self, kind: str, message: str, reason: str | None) -> None:
        self._events.emit(kind, message, cluster=self._name, reason=reason)


def _shown(resource: Resource) -> str:
    return f"{resource} ({resource.version})"
