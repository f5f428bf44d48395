"""The HTTP server: authenticates and limits requests, and turns errors into JSON."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, closing

from aiohttp import HttpVersion11, web
from aiohttp.typedefs import Handler, Middleware

from sandfleet.agent.auth import OPEN_PATHS, Authenticator
from sandfleet.agent.http.bodies import STALL_SECONDS, json_response
from sandfleet.agent.http.connect import is_rpc
from sandfleet.agent.http.errors import Failure, as_failure, paused
from sandfleet.agent.http.listener import Listener
from sandfleet.agent.logs import log_event
from sandfleet.agent.settings import Settings
from sandfleet.agent.system.activity import Activity, is_use
from sandfleet.agent.system.gate import Gate
from sandfleet.bounded.http import Limits, Runner
from sandfleet.envd.listener import listener_from_node
from sandfleet.envd.tunnel import TUNNEL_PATH

MAX_REQUESTS = 512
LIMITS = Limits(connections=2048, unfinished_bytes=2 * 2**20)
READ_BUFFER_BYTES = 64 * 2**10
SHUTDOWN_SECONDS = 0.2  # Streams never end by themselves.


@asynccontextmanager
async def serving(
    settings: Settings,
    auth: Authenticator,
    routes: Iterable[web.RouteDef],
    gate: Gate,
    activity: Activity,
    listener: Listener,
) -> AsyncIterator[None]:
    async def add_identity(_: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(auth.identity.headers())

    application = web.Application(middlewares=[_errors_as_json, _admitting(auth, gate, activity)])
    application[STALL_SECONDS] = settings.stall_seconds
    application.add_routes(
        web.route(each.method, each.path, each.handler, expect_handler=_leave_waiting, **each.kwargs)
        for each in routes
    )
    application.on_response_prepare.append(add_identity)
    runner = Runner(application, LIMITS, drain_seconds=SHUTDOWN_SECONDS, read_bufsize=READ_BUFFER_BYTES)
    await runner.setup()
    try:
        if from_node := listener_from_node():  # First, since a probe of the other port makes the Pod ready.
            await web.SockSite(runner, from_node).start()
        port = await listener.open(runner, settings.host, settings.port)
        with closing(listener):
            log_event("Listening", host=settings.host, port=port)
            yield
    finally:
        await runner.cleanup()


def _admitting(auth: Authenticator, gate: Gate, activity: Activity) -> Middleware:
    in_progress = 0

    @web.middleware
    async def count_and_admit(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not is_use(request):
            return await admit(request, handler)
        activity.begin()
        try:
            return await admit(request, handler)
        finally:
            activity.end()

    async def admit(request: web.Request, handler: Handler) -> web.StreamResponse:
        nonlocal in_progress
        if request.path == TUNNEL_PATH and auth.is_paused:
            raise paused()
        if request.path in OPEN_PATHS:
            _invite_body(request)
            return await handler(request)
        auth.admit(request)
        if in_progress >= MAX_REQUESTS:
            raise Failure("resource_exhausted", f"{MAX_REQUESTS} calls are in progress, which is the limit")
        in_progress += 1
        try:
            async with gate.passing(request):
                _invite_body(request)
                return await handler(request)
        finally:
            in_progress -= 1

    return count_and_admit


async def _leave_waiting(_: web.Request) -> None:
    """A caller who expects 100 Continue keeps its body until the call is admitted, and so can repeat it."""


def _invite_body(request: web.Request) -> None:
    is_waiting = request.headers.get("Expect", "").lower() == "100-continue"
    if is_waiting and request.version >= HttpVersion11 and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except (Failure, OSError) as error:
        failure = as_failure(error)
    except RecursionError:
        failure = Failure("invalid_argument", "the request, or a chain of links in it, is nested too deeply")
    except web.RequestPayloadError:
        failure = Failure("invalid_argument", "the body does not match its length")
    except web.HTTPClientError as error:
        message = f"the agent has no route {request.method} {request.path}"
        failure = Failure("unimplemented", message, status=error.status)
    code = failure.code if is_rpc(request) else failure.status
    response = json_response({"code": code, "message": failure.message}, failure.status)
    if failure.message == paused().message or "Expect" in request.headers:  # Its body may be unread.
        response.force_close()
    return response
