"""What every request goes through: its origin, its session, the limits and the form of its errors."""

import asyncio
import contextlib
from collections import Counter as Tally
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from functools import partial
from typing import NoReturn
from urllib.parse import parse_qsl

from aiohttp import WSMsgType, web
from aiohttp.typedefs import Handler

from sandfleet.bus import Bus, BusError
from sandfleet.client.connection import as_sandfleet_error
from sandfleet.console import origins
from sandfleet.console.pages import Pages
from sandfleet.console.routing import Call, Feed, Routes, Socket, encode, read_json
from sandfleet.console.sessions import SIGNED_OUT, Sessions
from sandfleet.console.settings import ConsoleSettings
from sandfleet.console.viewer import Viewer
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.labels import quoted
from sandfleet.runtime.tasks import race

MAX_BODY_BYTES = 1 << 20
SIGN_IN_SECONDS = 5
RECHECK_SECONDS = 1
HEARTBEAT_SECONDS = 2
PING_SECONDS = 30
# A WebSocket's close codes: this plus the HTTP status.
CLOSED_BY_ERROR = 4000
MAX_REASON_BYTES = 123

_STATUSES: dict[str, int] = {
    SIGNED_OUT: 401,
    Code.INVALID: 400,
    Code.FORBIDDEN: 403,
    **dict.fromkeys((Code.NOT_FOUND, Code.UNKNOWN_POOL), 404),
    **dict.fromkeys((Code.CANCELLED, Code.CONFLICT, Code.WRONG_STATE, Code.DATA_LOSS), 409),
    Code.QUOTA_EXCEEDED: 429,
    **dict.fromkeys((Code.OVERLOADED, Code.NO_STOCK, Code.UNAVAILABLE), 503),
    Code.TIMEOUT: 504,
}
_FAILURES = (SandfleetError, BusError, TimeoutError)


class Console:
    def __init__(self, settings: ConsoleSettings, bus: Bus, sessions: Sessions) -> None:
        self._settings = settings
        self._bus = bus
        self._sessions = sessions
        self._open: Tally[str | None] = Tally()

    def application(self, screens: Iterable[Routes]) -> web.Application:
        app, pages = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[self._guard]), Pages()
        app.router.add_post("/api/session", self._sign_in)
        app.router.add_post("/api/link", self._make_link)
        # A call and a WebSocket may have one path, so the latter get a prefix.
        for routes in screens:
            for method, path, call in routes.calls:
                app.router.add_route(method, path, partial(self._answer, call))
            for path, call in routes.downloads:
                app.router.add_post(path, partial(self._download, call))
            for path, feed in routes.feeds:
                app.router.add_get(f"/ws{path}", partial(self._connect, partial(_send_feed, feed)))
            for path, socket in routes.sockets:
                app.router.add_get(f"/ws{path}", partial(self._connect, socket))
        app.router.add_route("*", "/{kind:api|ws}/{path:.*}", _refuse)
        app.router.add_get("/static/{name}", pages.file)
        app.router.add_get("/{path:.*}", pages.page)
        app.on_response_prepare.append(_add_headers)
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        url = self._settings.console_url
        try:
            if not origins.is_own_host(request.host, url):
                message = f"{quoted(request.host)} is not the console's name. See its --console-url"
                raise SandfleetError(Code.FORBIDDEN, message)
            if request.path.startswith(("/api/", "/ws/")) and not origins.is_from_own_page(
                request.headers, url
            ):
                raise SandfleetError(Code.FORBIDDEN, "only the console's own pages may call it")
            return await handler(request)
        except _FAILURES as failure:
            error = _as_error(failure)
            if request.writer.output_size and request.transport:  # Half a file must not pass for all of it.
                request.transport.abort()
            return _json({"error": error.info}, _STATUSES.get(error.code, 500))

    async def _sign_in(self, request: web.Request) -> web.Response:
        body = await read_json(request)
        if "link" in body:
            session, grant = await self._sessions.for_link(str(body["link"]))
        else:
            session, grant = await self._sessions.for_key(str(body.get("key")), "session")
        viewer = {"owner": grant.owner, "namespace": grant.namespace} if grant else {}
        return _json({"token": str(session), "viewer": viewer | {"isAdmin": grant is None}})

    async def _make_link(self, request: web.Request) -> web.Response:
        link, grant = await self._sessions.for_key(str((await read_json(request)).get("key")), "link")
        return _json({"link": str(link), "owner": grant.owner, "namespace": grant.namespace})

    async def _download(self, call: Call, request: web.Request) -> web.StreamResponse:
        form = dict(parse_qsl((await request.read()).decode(errors="replace")))
        return await self._answer(call, request, form.get("session", ""))

    async def _answer(self, call: Call, request: web.Request, token: str = "") -> web.StreamResponse:
        answers: list[object] = []

        async def answer(viewer: Viewer) -> None:
            answers.append(await call(viewer, request))

        token = token or request.headers.get("Authorization", "").removeprefix("Bearer ")
        await self._while_signed_in(token, answer)
        return answers[0] if isinstance(answers[0], web.StreamResponse) else _json(answers[0])

    async def _connect(self, serve: Socket, request: web.Request) -> web.StreamResponse:
        """A browser can add no header here, and a URL gets logged, so the first message is the session."""
        socket = web.WebSocketResponse(heartbeat=PING_SECONDS, max_msg_size=MAX_BODY_BYTES, compress=False)
        await socket.prepare(request)
        try:
            first = await socket.receive(SIGN_IN_SECONDS)
            token = first.data if first.type is WSMsgType.TEXT else ""
            await self._while_signed_in(token, lambda viewer: serve(viewer, request, socket))
        except ConnectionError:
            pass
        except _FAILURES as failure:
            error = _as_error(failure)
            reason = error.message.encode(errors="replace")[:MAX_REASON_BYTES].decode(errors="ignore")
            await socket.close(code=CLOSED_BY_ERROR + _STATUSES.get(error.code, 500), message=reason.encode())
        return socket

    async def _while_signed_in(self, token: str, work: Callable[[Viewer], Awaitable[None]]) -> None:
        async def recheck() -> NoReturn:
            while True:
                await asyncio.sleep(RECHECK_SECONDS)
                await self._sessions.admit(token)

        async def working(viewer: Viewer) -> None:
            await work(viewer)

        async with self._viewer(token) as viewer:
            await race(working(viewer), recheck())

    @contextlib.asynccontextmanager
    async def _viewer(self, token: str) -> AsyncIterator[Viewer]:
        viewer, limit = (
            Viewer(self._settings, self._bus, await self._sessions.admit(token)),
            self._settings.max_open,
        )
        if self._open[viewer.owner] >= limit // 2 or self._open.total() >= limit:
            raise SandfleetError(Code.OVERLOADED, "the console has too many requests in progress")
        self._open[viewer.owner] += 1
        try:
            yield viewer
        finally:
            self._open -= Tally([viewer.owner])
            await viewer.close()


async def _send_feed(feed: Feed, viewer: Viewer, request: web.Request, socket: web.WebSocketResponse) -> None:
    """An empty message is a heartbeat, without which the page says that it is out of date."""

    async def send() -> None:
        messages = feed(viewer, request)
        try:
            async for message in messages:
                await socket.send_frame(encode(message), WSMsgType.TEXT)
        finally:
            if close := getattr(messages, "aclose", None):
                await close()

    async def beat() -> NoReturn:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            if not viewer.bus.connected:
                raise SandfleetError(Code.UNAVAILABLE, "the console has lost its connection to NATS")
            await socket.send_str("")

    async def until_closed() -> None:
        async for _ in socket:
            pass

    await race(send(), beat(), until_closed())


def _as_error(failure: Exception) -> SandfleetError:
    if isinstance(failure, SandfleetError):
        return failure
    if isinstance(failure, BusError):
        return as_sandfleet_error(failure)
    return SandfleetError(Code.TIMEOUT, "there was no answer in time")


def _json(value: object, status: int = 200) -> web.Response:
    return web.Response(body=encode(value), status=status, content_type="application/json")


async def _add_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(origins.HEADERS)
    response.headers.setdefault("Cache-Control", "no-store")


async def _refuse(request: web.Request) -> NoReturn:
    raise SandfleetError(Code.NOT_FOUND, f"there is no route {request.method} {quoted(request.path)}")
