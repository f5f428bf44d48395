"""Runs one mirror for each resource that some service needs in a cluster."""

import asyncio
import math
import time
from collections import defaultdict
from typing import NoReturn

from nats.aio.msg import Msg

from sandfleet.kube import Resource
from sandfleet.messages import subjects
from sandfleet.messages.internal import WatchNeed, WatchReport
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.tasks import wait_for_event
from sandfleet.watcher.mirror import Mirror
from sandfleet.watcher.settings import WatcherSettings, parse_resources

# Long enough for a service to be restarted without its watch having to list again.
LAPSE_SECONDS = 300
MAX_WATCHES = 1000


class Watches:
    def __init__(self, runtime: Runtime[WatcherSettings], cluster: str) -> None:
        self._runtime = runtime
        self._cluster = cluster
        self._lapses: defaultdict[Resource, dict[str, float]] = defaultdict(dict)  # by label selector
        self._mirrors: dict[Resource, tuple[Mirror, asyncio.Task[NoReturn]]] = {}
        self._needs_changed = asyncio.Event()
        for resource in parse_resources(runtime.settings.also_watch):
            self._lapses[resource][""] = math.inf

    async def run(self) -> NoReturn:
        needs = f"{subjects.WATCH}.{subjects.token(self._cluster)}.>"
        async with asyncio.TaskGroup() as tasks, self._runtime.bus.subscription(needs, self._answer):
            while True:
                self._needs_changed.clear()
                self._adjust(tasks)
                await wait_for_event(self._needs_changed, LAPSE_SECONDS / 10)

    def _adjust(self, tasks: asyncio.TaskGroup) -> None:
        """A mirror that stops leaves its messages in the stream."""
        now = time.monotonic()
        for resource, lapses in list(self._lapses.items()):
            selectors = self._lapses[resource] = {labels: at for labels, at in lapses.items() if at > now}
            # One watch serves all, so selectors that differ mean watching everything.
            wanted = None if not selectors else next(iter(selectors)) if len(selectors) == 1 else ""
            if resource in self._mirrors and self._mirrors[resource][0].labels != wanted:
                self._mirrors.pop(resource)[1].cancel()
            if wanted is None:
                del self._lapses[resource]
            elif resource not in self._mirrors:
                mirror = Mirror(self._runtime, self._cluster, resource, wanted)
                self._mirrors[resource] = (mirror, tasks.create_task(mirror.run()))

    async def _answer(self, request: Msg) -> None:
        if request.reply and self._runtime.leading:
            report = self._renew(WatchNeed.model_validate_json(request.data))
            await self._runtime.bus.tell(request.reply, report.encode())

    def _renew(self, need: WatchNeed) -> WatchReport:
        resource = Resource(need.group, need.version, need.plural)
        if resource not in self._lapses and len(self._lapses) >= MAX_WATCHES:
            return WatchReport(error=f"the watcher already runs {MAX_WATCHES} watches in {self._cluster}")
        lapses = self._lapses[resource]
        if need.labels not in lapses:
            self._needs_changed.set()
        lapses[need.labels] = max(lapses.get(need.labels, 0), time.monotonic() + LAPSE_SECONDS)
        running = self._mirrors.get(resource)
        return running[0].report() if running and running[0].labels in ("", need.labels) else WatchReport()
