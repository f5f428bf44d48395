"""The hub's Secrets for the reflector. A watch of all namespaces could read Sandfleet's own keys."""

import asyncio
import random
import time
from collections.abc import Callable

import structlog

from sandfleet.bus import Bus
from sandfleet.kube import HUB, Denied, Forbidden, Kube, NotFound
from sandfleet.kube.resource import SECRETS
from sandfleet.messages import subjects
from sandfleet.resources.keys.secret_access import NamespacedSecrets
from sandfleet.runtime.caching.watch_client import WATCH_SECONDS
from sandfleet.watcher.identity import as_object
from sandfleet.watcher.publisher import TRIAL_WATCH_SECONDS, Publisher
from sandfleet.watcher.settings import WatcherSettings
from sandfleet.watcher.upkeep import Upkeep

CHECK_SECONDS = 0.1

log = structlog.get_logger()


class OffloadedSecrets(Publisher):
    """Watches each offloaded namespace by itself, and takes a new one up without listing the others."""

    def __init__(
        self,
        bus: Bus,
        settings: WatcherSettings,
        is_leading: Callable[[], bool],
        upkeep: Upkeep,
        kube: Kube,
        labels: str,
        offloaded: Callable[[], set[str] | None],
    ) -> None:
        """`offloaded` gives None while they are not known."""
        super().__init__(bus, settings, is_leading, upkeep, HUB, kube, SECRETS, labels)
        self._offloaded = offloaded
        self._access = NamespacedSecrets(kube, "watcher", settings.system_namespace)
        self._closed: set[str] = set()
        """Namespaces whose Secrets it may not have, such as one being deleted. Each round asks again."""

    async def _namespaces(self) -> list[str]:
        while (offloaded := self._offloaded()) is None:
            await asyncio.sleep(CHECK_SECONDS)
        return sorted(offloaded)

    async def _can_resume(self) -> bool:
        offloaded = set(await self._namespaces())
        if not self._versions.keys() <= offloaded:
            return False
        self._closed &= offloaded
        self._versions = {namespace: version for namespace, version in self._versions.items() if version}
        try:
            return await super()._can_resume()
        except Denied:
            return False

    async def _list_in(self, namespace: str, vanished: set[str]) -> str:
        plain = super()._list_in
        try:
            version = await self._access.call(namespace, lambda: plain(namespace, vanished))
        except (Forbidden, NotFound) as error:
            if namespace not in self._closed:
                log.info("passed over a namespace's Secrets", namespace=namespace, why=str(error))
            self._closed.add(namespace)
            return ""
        self._closed.discard(namespace)
        return version

    async def _watch(self) -> None:
        seconds = TRIAL_WATCH_SECONDS if self._error else random.randint(*WATCH_SECONDS)
        ends_at, watches = time.monotonic() + seconds, dict[str, asyncio.Task[None]]()
        running: set[asyncio.Task[None]] = set()
        try:
            while running or time.monotonic() < ends_at:
                for namespace in {*self._versions, *(self._offloaded() or ())} - watches.keys():
                    left = max(round(ends_at - time.monotonic()), 1)
                    watches[namespace] = asyncio.create_task(self._follow(namespace, left))
                    running.add(watches[namespace])
                await asyncio.sleep(CHECK_SECONDS)
                for ended in [watch for watch in running if watch.done()]:
                    running.remove(ended)
                    ended.result()
                if not running:
                    self._heard()  # With nothing to watch, nothing can be missed.
        finally:
            for watch in running:
                watch.cancel()
            await asyncio.gather(*running, return_exceptions=True)

    async def _follow(self, namespace: str, seconds: int) -> None:
        if namespace not in self._versions:
            await self._list_alone(namespace)
        if self._versions[namespace]:
            try:
                await self._watch_in(namespace, seconds)
            except Denied:  # Its RoleBinding is gone.
                await self._list_alone(namespace)

    async def _list_alone(self, namespace: str) -> None:
        live, prefix = self._table.live, f"{self._prefix}.{subjects.token(namespace)}."
        vanished = {subject for subject in live if subject.startswith(prefix)} - self._unselected
        version = await self._list_in(namespace, vanished)
        await self._publish({subject: ("delete", as_object(live[subject])) for subject in vanished})
        self._versions[namespace] = version
