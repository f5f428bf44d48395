"""The addresses from which sandboxes are called: those of the services in `CALLERS`."""

import asyncio
from collections.abc import Callable
from typing import NoReturn

import structlog

from sandfleet.kube import Kube, KubeError
from sandfleet.kube.resource import PODS
from sandfleet.resources.fleet.workloads import UNFINISHED
from sandfleet.resources.names import pods_of

CALLERS = ("claimer", "gateway", "snapshot-keeper")
REFRESH_SECONDS = 2

log = structlog.get_logger()


class Callers:
    """It asks the hub nothing until somebody has wanted the addresses."""

    def __init__(self, hub: Kube, namespace: str) -> None:
        self._hub = hub
        self._namespace = namespace
        self._known: list[str] | None = None
        self._were_seen = False

    async def exist(self) -> bool:
        """Whether they run in the hub. Once they have, a moment without their Pods changes nothing."""
        if not self._were_seen:
            pods = self._hub.items(PODS, self._namespace, labels=pods_of(*CALLERS))
            self._were_seen = bool([pod async for pod in pods])
        return self._were_seen

    async def addresses(self) -> list[str]:
        if self._known is None:
            self._known = await self._read()
        return self._known

    async def follow(self, on_change: Callable[[], None]) -> NoReturn:
        while True:
            await asyncio.sleep(REFRESH_SECONDS)
            try:
                if self._known is not None and (now := await self._read()) != self._known:
                    self._known = now
                    on_change()
            except KubeError as error:
                log.info("cannot list the gateway's and the claimer's pods", why=str(error))

    async def _read(self) -> list[str]:
        """With those of their nodes, which many networks put on traffic that leaves the cluster."""
        pods = self._hub.items(PODS, self._namespace, labels=pods_of(*CALLERS), fields=UNFINISHED)
        statuses = [pod["status"] async for pod in pods]
        fields = ("podIPs", "hostIPs")
        return sorted(
            {each["ip"] for status in statuses for field in fields for each in status.get(field, ())}
        )
