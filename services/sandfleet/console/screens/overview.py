"""Overview: the pools' stock and demand, and what is wrong."""

from collections.abc import AsyncIterator

from aiohttp import web

from sandfleet.console.routing import Routes, poll
from sandfleet.console.viewer import Viewer

routes = Routes()


@routes.feed("/api/pools")
def pools(viewer: Viewer, _: web.Request) -> AsyncIterator[object]:
    return poll(lambda: viewer.client.pools(viewer.namespace))
