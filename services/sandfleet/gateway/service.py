import asyncio
import contextlib
import logging
import resource
from collections.abc import Callable
from typing import NoReturn

from aiohttp import web
from aiohttp.http import HttpProcessingError
from prometheus_client import Gauge

from sandfleet.bus import BusError
from sandfleet.gateway.handler import GatewaySettings, Handler
from sandfleet.gateway.relay import MAX_HEADER_BYTES, Relay
from sandfleet.gateway.routes import Routes
from sandfleet.messages import subjects
from sandfleet.runtime.health import listening
from sandfleet.runtime.runtime import RETRY_SECONDS, Runtime
from sandfleet.runtime.service import Service, reading

DRAIN_SECONDS = 5

ROUTES = Gauge("sandfleet_gateway_routes", "Routes that this gateway knows.")
FOLLOWING = Gauge("sandfleet_gateway_following", "1 while the routes are kept up to date from NATS.")


async def run(runtime: Runtime[GatewaySettings]) -> None:
    _raise_open_file_limit()
    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
    routes, relay = Routes(runtime.bus), Relay(runtime.settings.idle_seconds)
    ROUTES.set_function(routes.__len__)
    runtime.waiting_for["routes"] = f"stream {subjects.ROUTES_STREAM}, which the route-keeper makes"

    def loaded() -> None:
        # Ready from now on: without NATS it still carries traffic to every sandbox that it knows.
        runtime.waiting_for.pop("routes", None)
        runtime.serves_without_nats = True
        FOLLOWING.set(1)

    server = web.Server(
        Handler(runtime.settings, routes, relay),
        access_log=None,
        handler_cancellation=True,
        auto_decompress=False,
        max_line_size=MAX_HEADER_BYTES,
        max_field_size=MAX_HEADER_BYTES,
    )
    runner = web.ServerRunner(server, shutdown_timeout=DRAIN_SECONDS / 2)
    async with contextlib.aclosing(relay), listening(runner, runtime.settings.listen, "traffic"):
        await _follow(routes, loaded)


async def _follow(routes: Routes, loaded: Callable[[], None]) -> NoReturn:
    while True:
        try:
            await routes.follow(loaded)
        except BusError:
            FOLLOWING.set(0)
            await asyncio.sleep(RETRY_SECONDS)


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs each malformed request with the offending line, which may hold a token."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


def _raise_open_file_limit() -> None:
    """Each request takes two sockets, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


SERVICE = Service(
    name="gateway",
    summary="Carries HTTP and WebSocket traffic to sandboxes.",
    settings=GatewaySettings,
    run=run,
    publishes=reading(subjects.ROUTES_STREAM, f"{subjects.ROUTES}.>"),
)
