"""Overview and Pools: stock, history, waiting claims and the latest trouble."""

import asyncio
from collections.abc import AsyncIterator

from aiohttp import web

from sandfleet.client import AsyncClient
from sandfleet.client.admin import AsyncAdmin
from sandfleet.console.routing import Routes, poll
from sandfleet.console.viewer import Viewer
from sandfleet.messages.errors import Code, SandfleetError

STOCK_SECONDS = 1
HISTORY_SECONDS = 2.5
EVENTS_SECONDS = 4
EVENTS_SHOWN = 30

routes = Routes()


@routes.feed("/api/pools")
def stock(viewer: Viewer, request: web.Request) -> AsyncIterator[object]:
    calls, namespace = _scope(viewer, request)

    async def fetch() -> object:
        pools, waiting = await asyncio.gather(calls.pools(namespace), calls.waiting(namespace))
        return {"pools": pools, "waiting": waiting}

    return poll(fetch, STOCK_SECONDS)


@routes.feed("/api/pools/activity")
def activity(viewer: Viewer, request: web.Request) -> AsyncIterator[object]:
    calls, namespace = _scope(viewer, request)
    pool, seconds = request.query.get("pool"), _seconds(request)

    async def fetch() -> object:
        try:
            return {"pools": await calls.pool_activity(namespace, pool=pool, since_seconds=seconds)}
        except SandfleetError as error:
            if error.code != Code.UNAVAILABLE or error.retryable:
                raise
            return {"pools": [], "problem": error.message}  # An installation may do without the autoscaler.

    return poll(fetch, HISTORY_SECONDS)


@routes.feed("/api/pools/trouble")
def trouble(viewer: Viewer, request: web.Request) -> AsyncIterator[object]:
    calls, namespace = _scope(viewer, request)
    pool, seconds = request.query.get("pool"), _seconds(request)
    return poll(
        lambda: calls.events.list(
            limit=EVENTS_SHOWN, severity="warning", namespace=namespace, pool=pool, since_seconds=seconds
        ),
        EVENTS_SECONDS,
    )


def _scope(viewer: Viewer, request: web.Request) -> tuple[AsyncAdmin | AsyncClient, str | None]:
    namespace = viewer.namespace_for(request.query.get("namespace"))
    return viewer.admin if viewer.is_admin else viewer.client, namespace


def _seconds(request: web.Request) -> int:
    given = request.query.get("seconds", "")
    if not (given.isascii() and given.isdecimal() and len(given) < 7):
        raise SandfleetError(Code.INVALID, "seconds: must be a whole number")
    return int(given)
