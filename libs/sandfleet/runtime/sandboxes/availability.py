"""Reports by which the services that owners talk to say since when they could have extended a sandbox."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable
from typing import NoReturn

import structlog

from sandfleet.bus import BusError
from sandfleet.bus.errors import NoResponders
from sandfleet.bus.ticks import until_tick
from sandfleet.kube import HUB, KubeError, clock
from sandfleet.messages.base import Model
from sandfleet.messages.subjects import INTERNAL
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.settings import KubeSettings

SUBJECT = f"{INTERNAL}.serving"
REPORT_SECONDS = 1
# A longer time between two reports is an outage, as when the process was frozen.
LONGEST_GAP_SECONDS = 4

log = structlog.get_logger()


class Serving(Model):
    """Times are the hub's."""

    service: str
    since: dict[str, float]
    """For each cluster that this replica serves: when it last began to."""
    until: float
    namespaces: str = ""
    """The selector of those that it serves. Empty for all."""


async def report_serving(
    runtime: Runtime[KubeSettings],
    clusters: Callable[[], Iterable[str]],
    on_report: Callable[[Serving], None] = lambda _: None,
) -> NoReturn:
    """`clusters` are those that it could serve now, if NATS and the hub answer."""
    since: dict[str, float] = {}
    checked_at, interrupted, problem = time.monotonic(), runtime.bus.interrupted, ""
    while True:
        try:
            await runtime.kube(HUB).check_ready(LONGEST_GAP_SECONDS)
            if interrupted.done() or time.monotonic() - checked_at > LONGEST_GAP_SECONDS:
                since = {}
            checked_at, interrupted, now = time.monotonic(), runtime.bus.interrupted, clock.now()
            since = {cluster: since.get(cluster, now) for cluster in clusters()}
            report = Serving(
                service=runtime.service.name, since=since, until=now, namespaces=runtime.namespaces
            )
            # A request, because any answer shows that NATS works, even that nobody listens.
            with contextlib.suppress(NoResponders):
                await runtime.bus.request(SUBJECT, report.encode(), timeout=LONGEST_GAP_SECONDS)
            on_report(report)
            problem = ""
        except (KubeError, BusError) as error:
            if problem != str(error):
                log.info("not serving, so sandboxes wait to expire", why=str(error))
            since, problem = {}, str(error)
        await asyncio.sleep(until_tick(REPORT_SECONDS))
