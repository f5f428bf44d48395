"""Tells a stream of reports that NATS has lost from one that is simply new."""

import contextlib

from sandfleet.bus import Bus
from sandfleet.bus.streams import stream_info
from sandfleet.kube import Conflict, Kube, KubeError
from sandfleet.kube.resource import CONFIG_MAPS
from sandfleet.messages.base import parse_time
from sandfleet.messages.subjects import REPORTS_STREAM

REPORTS_CONFIG_MAP = "sandfleet-reports"
_FIRST = "firstStreamCreatedAt"
# The servers of a cluster each have their own time for one stream.
SAME_STREAM_SECONDS = 1


class StreamLosses:
    """A ConfigMap names the first stream that held a report. Any later one has replaced it."""

    def __init__(self, bus: Bus, hub: Kube, namespace: str) -> None:
        self._bus = bus
        self._hub = hub
        self._namespace = namespace
        self._first: float | None = None

    async def lost_at(self) -> float | None:
        """When the present stream replaced another, if that is known to have happened."""
        created = (await stream_info(self._bus, REPORTS_STREAM)).created
        if self._first is None:
            with contextlib.suppress(KubeError):
                self._first = await self._first_of(created)
        present = parse_time(created) or 0
        return present if self._first and present > self._first + SAME_STREAM_SECONDS else None

    async def _first_of(self, created: str) -> float | None:
        found = await self._hub.get(CONFIG_MAPS, self._namespace, REPORTS_CONFIG_MAP)
        if found is None:
            meta = {"namespace": self._namespace, "name": REPORTS_CONFIG_MAP}
            with contextlib.suppress(Conflict):
                found = await self._hub.create(CONFIG_MAPS, {"metadata": meta, "data": {_FIRST: created}})
        return parse_time((found or {}).get("data", {}).get(_FIRST))
