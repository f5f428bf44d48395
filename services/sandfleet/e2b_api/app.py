"""The routes, and what every request goes through: its key, the limits and the form of its errors."""

import asyncio
from collections import Counter as Tally
from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import web
from prometheus_client import Counter

from sandfleet.client import AsyncClient, SandfleetError
from sandfleet.client.agent_link import Http
from sandfleet.e2b_api.errors import ApiError, unsupported
from sandfleet.e2b_api.keys import Keys
from sandfleet.e2b_api.sandboxes import Sandboxes
from sandfleet.e2b_api.settings import E2bApiSettings
from sandfleet.kube import HUB
from sandfleet.messages.labels import quoted
from sandfleet.runtime.runtime import Runtime

MAX_BODY_BYTES = 1 << 20
# Past the longest wait: time for its own, better, error to arrive.
GRACE_SECONDS = 4

REQUESTS = Counter("sandfleet_e2b_requests", "Requests, by call and HTTP status.", ["call", "status"])

Call = Callable[[Sandboxes, web.Request], Awaitable[web.Response]]

_CALLS: tuple[tuple[str, str, Call], ...] = (
    ("POST", "/sandboxes", Sandboxes.create),
    ("POST", "/v2/sandboxes", Sandboxes.create),
    ("GET", "/sandboxes", Sandboxes.list_running),
    ("GET", "/v2/sandboxes", Sandboxes.list_page),
    ("GET", "/sandboxes/{id:(?!metrics$)[^/]+}", Sandboxes.describe),
    ("DELETE", "/sandboxes/{id}", Sandboxes.kill),
    ("POST", "/sandboxes/{id}/connect", Sandboxes.connect),
    ("POST", "/v2/sandboxes/{id}/connect", Sandboxes.connect),
    ("POST", "/sandboxes/{id}/resume", Sandboxes.connect),
    ("POST", "/sandboxes/{id}/timeout", Sandboxes.set_timeout),
    ("POST", "/sandboxes/{id}/pause", Sandboxes.pause),
    ("GET", "/sandboxes/{id}/metrics", Sandboxes.metrics),
)
# By a segment of the path.
_LACKING = {
    "fork": "fork",
    "snapshots": "snapshots",
    "network": "egress rules (update_network)",
    "paused-retention": "set_paused_retention",
    "templates": "template builds, tags or snapshots (a template is a pool)",
    "default-templates": "template builds (a template is a pool)",
    "volumes": "the volumes API (mount a PersistentVolume by its name)",
    "secrets": "the secrets API",
    "logs": "sandbox logs",
}


class Api:
    def __init__(self, runtime: Runtime[E2bApiSettings], http: Http) -> None:
        self._settings = runtime.settings
        self._bus = runtime.bus
        self._http = http
        self._keys = Keys(runtime.kube(HUB), runtime.settings.system_namespace)
        self._open: Tally[str] = Tally()

    def application(self) -> web.Application:
        app = web.Application(client_max_size=MAX_BODY_BYTES)
        for method, path, call in (*_CALLS, ("*", "/{path:.*}", refuse)):
            app.router.add_route(method, path, partial(self._answer, call))
        return app

    async def _answer(self, call: Call, request: web.Request) -> web.Response:
        seconds = self._settings.create_seconds + GRACE_SECONDS
        serving = asyncio.create_task(self._serve(call, request))
        try:
            # Not a timeout around it, which would also wait while a claim is being withdrawn.
            await asyncio.wait([serving], timeout=seconds)
            if not serving.done():
                raise ApiError(503, f"there was no answer within {seconds:g} s. Is a claimer ready?")
            response = serving.result()
        except ApiError as error:
            response = error.response()
        except SandfleetError as error:
            response = ApiError.of(error).response()
        except TimeoutError:
            response = ApiError(503, "the sandbox did not answer in time").response()
        except web.HTTPRequestEntityTooLarge:
            response = ApiError(413, f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB").response()
        except web.RequestPayloadError:
            response = ApiError(400, "the body cannot be decoded").response()
        finally:
            serving.cancel()
        REQUESTS.labels(call.__name__, response.status).inc()
        return response

    async def _serve(self, call: Call, request: web.Request) -> web.Response:
        grant = await self._keys.admit(request.headers.get("X-API-KEY", ""))
        owner, limit = grant.owner, self._settings.max_open
        if self._open[owner] >= limit // 2:
            raise ApiError(429, f"{owner} has {self._open[owner]} requests in progress", may_retry=True)
        if self._open.total() >= limit:
            raise ApiError(503, f"{limit} requests are in progress already", may_retry=True)
        self._open[owner] += 1
        try:
            client = AsyncClient(owner=owner, bus=self._bus)
            return await call(Sandboxes(self._settings, self._http, client, grant.namespace), request)
        finally:
            self._open[owner] -= 1
            if not self._open[owner]:
                del self._open[owner]


async def refuse(_: Sandboxes, request: web.Request) -> web.Response:
    named = (_LACKING[segment] for segment in request.path.split("/") if segment in _LACKING)
    raise unsupported(next(named, f"{request.method} {quoted(request.path)}"))
