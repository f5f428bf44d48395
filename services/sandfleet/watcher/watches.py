"""Runs one publisher for each resource that some service needs in a cluster."""

import asyncio
import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from nats.aio.msg import Msg

from sandfleet.bus import Bus, BusError, NoResponders
from sandfleet.bus.streams import purge, stream_info
from sandfleet.kube import HUB, Kube, Resource
from sandfleet.kube.resource import SECRETS
from sandfleet.messages import subjects
from sandfleet.messages.internal import Beat, WatchKey, WatchNeed, WatchReport
from sandfleet.resources.fleet.offloading import is_system_namespace
from sandfleet.resources.names import OFFLOADINGS
from sandfleet.runtime.caching.watch_client import Watch
from sandfleet.runtime.tasks import wait_for_event
from sandfleet.watcher.offloaded_secrets import OffloadedSecrets
from sandfleet.watcher.publisher import Publisher
from sandfleet.watcher.settings import WatcherSettings, parse_resources
from sandfleet.watcher.upkeep import Upkeep

# Long enough for a service to be restarted without its watch having to list again.
LAPSE_SECONDS = 300
MAX_WATCHES = 1000


class _Need(NamedTuple):
    by: str
    labels: str


class Watches:
    def __init__(
        self,
        bus: Bus,
        settings: WatcherSettings,
        is_leading: Callable[[], bool],
        cluster: str,
        kube: Kube,
        upkeep: Upkeep,
    ) -> None:
        self._upkeep = upkeep
        self._steady: dict[WatchKey, tuple[dict[_Need, float], _Need, Publisher]] = {}
        """What `_beat` has looked up. It is forgotten whenever publishers may change."""
        self._bus = bus
        self._settings = settings
        self._is_leading = is_leading
        self._cluster = cluster
        self._kube = kube
        self._lapses: defaultdict[Resource, dict[_Need, float]] = defaultdict(dict)
        self._publishers: dict[Resource, tuple[Publisher, asyncio.Task[NoReturn]]] = {}
        self._needs_changed = asyncio.Event()
        for resource in parse_resources(settings.also_watch if cluster == HUB else ""):
            self._lapses[resource][_Need("", "")] = math.inf

    async def run(self) -> NoReturn:
        needs = f"{subjects.WATCH}.{subjects.token(self._cluster)}.>"
        async with asyncio.TaskGroup() as tasks, self._bus.subscription(needs, self._answer):
            self._upkeep.beats[self._cluster] = self._beat
            try:
                while True:
                    self._needs_changed.clear()
                    self._adjust(tasks)
                    await wait_for_event(self._needs_changed, LAPSE_SECONDS / 10)
            finally:
                if self._upkeep.beats.get(self._cluster) == self._beat:
                    del self._upkeep.beats[self._cluster]

    def _adjust(self, tasks: asyncio.TaskGroup) -> None:
        """A publisher that stops leaves its messages in the stream."""
        now = time.monotonic()
        self._steady.clear()
        for resource, lapses in list(self._lapses.items()):
            self._lapses[resource] = {need: at for need, at in lapses.items() if at > now}
            selectors = {need.labels for need in self._lapses[resource]}
            # One watch serves all, so selectors that differ mean watching everything.
            wanted = None if not selectors else next(iter(selectors)) if len(selectors) == 1 else ""
            is_narrow = self._is_for_the_reflector_alone(resource)
            present, _ = self._publishers.get(resource, (None, None))
            if present and (present.labels, isinstance(present, OffloadedSecrets)) != (wanted, is_narrow):
                self._publishers.pop(resource)[1].cancel()
            if wanted is None:
                del self._lapses[resource]
            elif resource not in self._publishers:
                common = self._bus, self._settings, self._is_leading, self._upkeep
                publisher = (
                    OffloadedSecrets(*common, self._kube, wanted, self._offloaded_namespaces)
                    if is_narrow
                    else Publisher(*common, self._cluster, self._kube, resource, wanted)
                )
                self._publishers[resource] = (publisher, tasks.create_task(publisher.run()))

    def _is_for_the_reflector_alone(self, resource: Resource) -> bool:
        """The inventory names itself in its needs, and those of --also-watch never lapse."""
        return (self._cluster, resource) == (HUB, SECRETS) and not any(
            need.by or lapses_at == math.inf for need, lapses_at in self._lapses[resource].items()
        )

    def _offloaded_namespaces(self) -> set[str] | None:
        running = self._publishers.get(OFFLOADINGS)
        occupied = running[0].occupied_namespaces() if running else None
        ours = self._settings.system_namespace
        return occupied and {name for name in occupied if not is_system_namespace(name, ours)}

    async def _answer(self, request: Msg) -> None:
        if request.reply and self._is_leading():
            asked = WatchNeed.model_validate_json(request.data)
            resource, need = Resource(asked.group, asked.version, asked.plural), _Need(asked.by, asked.labels)
            report = await self._withdraw(resource, need) if asked.withdrawn else self._renew(resource, need)
            await self._bus.publish_best_effort(request.reply, report.encode())

    def _renew(self, resource: Resource, need: _Need) -> WatchReport:
        if resource not in self._lapses and len(self._lapses) >= MAX_WATCHES:
            return WatchReport(error=f"the watcher already runs {MAX_WATCHES} watches in {self._cluster}")
        lapses = self._lapses[resource]
        if need not in lapses:
            self._needs_changed.set()
        lapses[need] = max(lapses.get(need, 0), time.monotonic() + LAPSE_SECONDS)
        publisher = self._serving(resource, need)
        return publisher.report() if publisher else WatchReport()

    def _beat(self, key: WatchKey) -> Beat | None:
        """Renews only a need that is known. The subject of a need's own request is what grants a new one."""
        if key not in self._steady:
            resource, need = Resource(*key[1:4]), _Need(labels=key[4], by=key[5])
            if need not in self._lapses.get(resource, ()) or not (serving := self._serving(resource, need)):
                return None
            self._steady[key] = self._lapses[resource], need, serving
        lapses, need, publisher = self._steady[key]
        lapses[need] = max(lapses[need], time.monotonic() + LAPSE_SECONDS)
        return publisher.beat()

    def _serving(self, resource: Resource, need: _Need) -> Publisher | None:
        publisher, _ = self._publishers.get(resource, (None, None))
        if need.by and isinstance(publisher, OffloadedSecrets):
            return None  # A watch of all namespaces is about to replace it.
        return publisher if publisher and publisher.labels in ("", need.labels) else None

    async def _withdraw(self, resource: Resource, need: _Need) -> WatchReport:
        """Requests are answered one at a time, so no new publisher starts before the purge is done."""
        self._lapses[resource].pop(need, None)
        self._steady.clear()
        self._needs_changed.set()
        if self._lapses[resource]:
            return WatchReport()
        if running := self._publishers.pop(resource, None):
            running[1].cancel()
            await asyncio.wait([running[1]])
        watch = Watch(self._bus, self._cluster, resource)
        try:
            with contextlib.suppress(NoResponders):
                last = (await stream_info(self._bus, watch.stream)).last_sequence
                await purge(self._bus, watch.stream, watch.subject_filter, last)
        except BusError as error:
            return WatchReport(error=str(error))
        return WatchReport()
