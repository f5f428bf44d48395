"""Kubernetes Events, for `kubectl describe`, at few writes however much happens."""

import asyncio
import contextlib
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import structlog

from sandfleet.kube import Key, Kube, KubeError, NotFound, Resource
from sandfleet.kube.resource import EVENTS
from sandfleet.messages.base import format_time

PAUSE_SECONDS = 1
MAX_SERIES = 1000
MAX_MESSAGE_CHARS = 1000

log = structlog.get_logger()


@dataclass(frozen=True)
class Subject:
    """The object that an Event is about."""

    resource: Resource
    kind: str
    key: Key
    uid: str


@dataclass
class _Series:
    warning: bool
    message: str = ""
    count: int = 0
    written: int = 0
    name: str | None = None


class Recorder:
    """Occurrences of one reason on one object share an Event, which is written at most once a second."""

    def __init__(self, kube: Callable[[str], Kube], component: str) -> None:
        self._kube = kube
        self._component = component
        self._series: OrderedDict[tuple[Subject, str], _Series] = OrderedDict()
        self._pending = asyncio.Event()

    def record(
        self, subject: Subject, reason: str, message: str, *, count: int = 1, warning: bool = False
    ) -> None:
        series = self._series.setdefault((subject, reason), _Series(warning))
        series.message, series.count = message[:MAX_MESSAGE_CHARS], series.count + count
        self._series.move_to_end((subject, reason))
        if len(self._series) > MAX_SERIES:
            self._series.popitem(last=False)
        self._pending.set()

    async def run(self) -> NoReturn:
        while True:
            await self._pending.wait()
            self._pending.clear()
            for (subject, reason), series in list(self._series.items()):
                if series.written < series.count:
                    try:
                        await self._write(subject, reason, series)
                    except KubeError as error:
                        log.info("dropped a Kubernetes Event", reason=reason, error=str(error))
            await asyncio.sleep(PAUSE_SECONDS)

    async def _write(self, subject: Subject, reason: str, series: _Series) -> None:
        cluster, namespace, name = subject.key
        kube, now, series.written = self._kube(cluster), format_time(time.time()), series.count
        latest = {"message": series.message, "count": series.count, "lastTimestamp": now}
        if series.name:
            with contextlib.suppress(NotFound):  # Events expire.
                await kube.patch(EVENTS, namespace, series.name, latest)
                return
        event = latest | {
            "metadata": {"namespace": namespace, "generateName": f"{name[:200].rstrip('.-')}-"},
            "involvedObject": {
                "apiVersion": subject.resource.api_version,
                "kind": subject.kind,
                "namespace": namespace,
                "name": name,
                "uid": subject.uid,
            },
            "reason": reason,
            "type": "Warning" if series.warning else "Normal",
            "firstTimestamp": now,
            "source": {"component": self._component},
        }
        series.name = (await kube.create(EVENTS, event))["metadata"]["name"]
