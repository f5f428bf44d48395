"""How a screen declares its routes, and the forms of their bodies."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

import orjson
from aiohttp import web

from sandfleet.console.viewer import Viewer
from sandfleet.messages.base import Model
from sandfleet.messages.errors import Code, SandfleetError

POLL_SECONDS = 2
# After this a feed says that it is out of date, and starts again.
FETCH_SECONDS = 10

Call = Callable[[Viewer, web.Request], Awaitable[object]]
Feed = Callable[[Viewer, web.Request], AsyncIterator[object]]
Socket = Callable[[Viewer, web.Request, web.WebSocketResponse], Awaitable[None]]
H = TypeVar("H")

_OWN = {"token": True, "preview_token": True}
_TOKENS: Any = _OWN | {
    "sandbox": _OWN,
    "sandboxes": {"__all__": _OWN},
    "children": {"__all__": {"sandbox": _OWN}},
}


class Routes:
    """Each handler runs only for a viewer who has signed in, and is cancelled if that key is revoked."""

    def __init__(self) -> None:
        self.calls: list[tuple[str, str, Call]] = []
        self.feeds: list[tuple[str, Feed]] = []
        self.sockets: list[tuple[str, Socket]] = []
        self.downloads: list[tuple[str, Call]] = []
        self.get = partial(self._call, "GET")
        self.post = partial(self._call, "POST")
        self.put = partial(self._call, "PUT")
        self.delete = partial(self._call, "DELETE")

    def feed(self, path: str) -> Callable[[Feed], Feed]:
        """A WebSocket that carries what the handler yields. If that ends, the last message stands."""
        return partial(_added, self.feeds, (path,))

    def socket(self, path: str) -> Callable[[Socket], Socket]:
        """A WebSocket that the handler reads and writes by itself."""
        return partial(_added, self.sockets, (path,))

    def download(self, path: str) -> Callable[[Call], Call]:
        """A form's POST with the session in its body, so that the browser itself streams the answer."""
        return partial(_added, self.downloads, (path,))

    def _call(self, method: str, path: str) -> Callable[[Call], Call]:
        return partial(_added, self.calls, (method, path))


async def poll(
    fetch: Callable[[], Awaitable[object]], seconds: float | Callable[[], float] = POLL_SECONDS
) -> AsyncIterator[object]:
    """Yields what `fetch` returns, at once and whenever that has changed."""
    last = None
    while True:
        async with asyncio.timeout(FETCH_SECONDS):
            fetched = encode(await fetch())
        if fetched != last:
            yield orjson.Fragment(last := fetched)
        await asyncio.sleep(seconds() if callable(seconds) else seconds)


async def read_json(request: web.Request) -> dict[str, Any]:
    try:
        body = orjson.loads(await request.read() or b"{}")
    except (orjson.JSONDecodeError, web.RequestPayloadError):
        raise SandfleetError(Code.INVALID, "the body is not JSON") from None
    except web.HTTPRequestEntityTooLarge:
        raise SandfleetError(Code.INVALID, f"the body is over {request.client_max_size >> 20} MiB") from None
    if not isinstance(body, dict):
        raise SandfleetError(Code.INVALID, "the body must be a JSON object")
    return body


def encode(value: object) -> bytes:
    """A sandbox's tokens would outlast the session, so a model is sent without them."""
    return orjson.dumps(value, default=_plain)


def _plain(value: object) -> object:
    if not isinstance(value, Model):
        raise TypeError(f"a {type(value).__name__} cannot be sent")
    return value.model_dump(mode="json", exclude_none=True, exclude=_TOKENS)


def _added(routes: list[Any], where: tuple[str, ...], handler: H) -> H:
    routes.append((*where, handler))
    return handler
