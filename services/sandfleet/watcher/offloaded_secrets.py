"""The hub's Secrets for the reflector. A watch of all namespaces could read Sandfleet's own keys."""

import asyncio
import random
import time
from collections.abc import Callable

import structlog

from sandfleet.kube import HUB, Denied, Forbidden, Kube, NotFound
from sandfleet.kube.resource import SECRETS
from sandfleet.resources.secret_access import NamespacedSecrets
from sandfleet.runtime.runtime import Runtime
from sandfleet.watcher.mirror import TRIAL_WATCH_SECONDS, WATCH_SECONDS, Mirror
from sandfleet.watcher.settings import WatcherSettings

CHECK_SECONDS = 0.1

log = structlog.get_logger()


class OffloadedSecrets(Mirror):
    """Watches each offloaded namespace by itself, and takes a new one up without listing the others."""

    def __init__(
        self,
        runtime: Runtime[WatcherSettings],
        kube: Kube,
        labels: str,
        offloaded: Callable[[], set[str] | None],
    ) -> None:
        """`offloaded` gives None while they are not known."""
        super().__init__(runtime, HUB, kube, SECRETS, labels)
        self._offloaded = offloaded
        self._access = NamespacedSecrets(kube, runtime.service.name, runtime.settings.system_namespace)
        self._closed: set[str] = set()
        """Namespaces whose Secrets it may not have, such as one that is being deleted."""

    async def _namespaces(self) -> list[str]:
        while (offloaded := self._offloaded()) is None:
            await asyncio.sleep(CHECK_SECONDS)
        return sorted(offloaded)

    async def _can_resume(self) -> bool:
        if self._closed or self._versions.keys() != set(await self._namespaces()):
            self._closed.clear()
            return False
        try:
            return await super()._can_resume()
        except Denied:
            return False

    async def _list_in(self, namespace: str, vanished: set[str]) -> str:
        plain = super()._list_in
        try:
            return await self._access.call(namespace, lambda: plain(namespace, vanished))
        except (Forbidden, NotFound) as error:
            log.info("passed over a namespace's Secrets", namespace=namespace, why=str(error))
            self._closed.add(namespace)
            return ""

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
            self._versions[namespace] = await self._list_in(namespace, set())
        if namespace in self._closed:
            return
        try:
            await self._watch_in(namespace, seconds)
        except Denied:  # Its RoleBinding is gone.
            self._closed.add(namespace)
            raise
