"""/healthz, /readyz and /metrics."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from ssl import SSLContext

import structlog
from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, REGISTRY, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from sandfleet.bounded.http import HEALTH_LIMITS, Runner
from sandfleet.messages.internal import ServiceStatus
from sandfleet.runtime.settings import split_address

log = structlog.get_logger()


class StartError(Exception):
    """The service cannot run until a person changes something."""


class _StatusGauges(Collector):
    """Computed at each scrape, so that staleness shows even when nothing else is moving."""

    def __init__(self, status: Callable[[], ServiceStatus]) -> None:
        self._status = status

    def collect(self) -> Iterator[GaugeMetricFamily]:
        status = self._status()
        info = GaugeMetricFamily("sandfleet_info", "What runs here.", labels=["service", "version", "shard"])
        info.add_metric([status.service, status.version, status.shard or ""], 1)
        yield info
        yield GaugeMetricFamily("sandfleet_ready", "1 if /readyz passes.", not status.waiting_for)
        yield GaugeMetricFamily("sandfleet_queued", "Keys to reconcile, or claims that wait.", status.queued)
        yield GaugeMetricFamily(
            "sandfleet_retry_backlog", "Keys whose last reconcile failed.", status.retry_backlog
        )
        if status.leader is not None:
            yield GaugeMetricFamily("sandfleet_leader", "1 on the active replica.", status.leader)
        for field, description in (
            ("fresh", "1 if the cache may be acted on."),
            ("objects", "Objects in the cache."),
            ("heartbeat_seconds_ago", "Age of the watcher's last heartbeat."),
            ("heard_seconds_ago", "Age of the watcher's last word from the API server."),
        ):
            name = f"sandfleet_cache_{field.replace('seconds_ago', 'age_seconds')}"
            family = GaugeMetricFamily(name, description, labels=["cluster", "resource"])
            for cache in status.caches:
                if (value := getattr(cache, field)) is not None:
                    family.add_metric([cache.cluster, cache.resource], value)
            yield family


@asynccontextmanager
async def listening(
    runner: web.BaseRunner, address: str, purpose: str, *, tls: SSLContext | None = None
) -> AsyncIterator[None]:
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, *split_address(address), backlog=1024, ssl_context=tls).start()
        except OSError as error:
            raise StartError(f"cannot listen for {purpose} on {address}: {error.strerror}") from None
        log.info("listening", purpose=purpose, port=runner.addresses[0][1])
        yield
    finally:
        await runner.cleanup()


@asynccontextmanager
async def serving_health(address: str, status: Callable[[], ServiceStatus]) -> AsyncIterator[None]:
    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(_: web.Request) -> web.Response:
        lines = [f"waiting for {what}\n" for what in status().waiting_for]
        return web.Response(text="".join(lines) or "ok\n", status=503 if lines else 200)

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    app = web.Application()
    app.add_routes([web.get("/healthz", healthz), web.get("/readyz", readyz), web.get("/metrics", metrics)])
    REGISTRY.register(_StatusGauges(status))
    async with listening(Runner(app, HEALTH_LIMITS, drain_seconds=2), address, "health"):
        yield
