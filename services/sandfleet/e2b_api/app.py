"""The routes, and what every request goes through: its key, the limits and the form of its errors."""

import asyncio
import time
from collections import Counter as Tally
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from aiohttp import web
from prometheus_client import Counter

from sandfleet import tracing
from sandfleet.bus import Bus
from sandfleet.client import AsyncClient, SandfleetError
from sandfleet.client.agent_link import Http
from sandfleet.client.link import Link
from sandfleet.e2b_api.caller import Caller, Wait
from sandfleet.e2b_api.errors import ApiError, unsupported
from sandfleet.e2b_api.events import LifecycleEvents
from sandfleet.e2b_api.keys import Keys
from sandfleet.e2b_api.sandboxes import Sandboxes
from sandfleet.e2b_api.secrets import Secrets
from sandfleet.e2b_api.settings import E2bApiSettings
from sandfleet.e2b_api.templates import upload_links
from sandfleet.e2b_api.templates.calls import Templates
from sandfleet.e2b_api.templates.uploads import Uploads
from sandfleet.messages.actors import voucher_for
from sandfleet.messages.labels import quoted
from sandfleet.runtime.http import cors

MAX_BODY_BYTES = 1 << 20
# Past the longest wait: time for its own, better, error to arrive.
GRACE_SECONDS = 4
# The SDKs' 60 s are for all attempts together, so only a quick refusal leaves time for another wait.
QUICK_SECONDS = 2
WITHDRAWAL_SECONDS = 4

REQUESTS = Counter("sandfleet_e2b_requests", "Requests, by call and HTTP status.", ["call", "status"])

# A method of the class that its table is for.
Call = Callable[[Any, web.Request], Awaitable[web.Response]]
Routes = tuple[tuple[str, str, Call], ...]

_SANDBOX_CALLS: Routes = (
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
    ("PUT", "/sandboxes/{id}/paused-retention", Sandboxes.set_paused_retention),
    ("PUT", "/sandboxes/{id}/network", Sandboxes.update_network),
    ("POST", "/sandboxes/{id}/fork", Sandboxes.fork),
    ("POST", "/sandboxes/{id}/snapshots", Sandboxes.create_snapshot),
    ("GET", "/snapshots", Sandboxes.list_snapshots),
    ("GET", "/sandboxes/{id}/metrics", Sandboxes.metrics),
    ("GET", "/sandboxes/metrics", Sandboxes.latest_metrics),
    ("GET", "/sandboxes/{id}/logs", Sandboxes.log_lines),
    ("GET", "/v2/sandboxes/{id}/logs", Sandboxes.logs),
)
_TEMPLATE_CALLS: Routes = (
    ("POST", "/v3/templates", Templates.register_build),
    ("POST", "/v2/templates/{id}/builds/{build}", Templates.start_build),
    ("GET", "/templates/{id}/builds/{build}/status", Templates.build_status),
    ("GET", "/templates/aliases/{id}", Templates.find_template),
    ("GET", "/templates/{id}/builds", Templates.list_builds),
    ("GET", "/templates/{id}/tags", Templates.list_tags),
    ("POST", "/templates/tags", Templates.assign_tags),
    ("DELETE", "/templates/tags", Templates.remove_tags),
    ("GET", "/templates", Templates.list_all_templates),
    ("GET", "/v2/templates", Templates.list_templates),
    ("GET", "/v2/templates/{id}", Templates.describe_template),
    ("PATCH", "/templates/{id}", Templates.set_visibility),
    ("PATCH", "/v2/templates/{id}", Templates.set_visibility),
    ("DELETE", "/templates/{id}", Templates.delete_template),
)
_UPLOAD_CALLS: Routes = (
    ("GET", "/templates/{id}/files/{hash}", Uploads.upload_link),
    ("PUT", upload_links.PATH, Uploads.upload),
)
_SECRET_CALLS: Routes = (
    ("POST", "/secrets", Secrets.create_secret),
    ("GET", "/secrets", Secrets.list_secrets),
    ("GET", "/secrets/{id}", Secrets.describe_secret),
    ("POST", "/secrets/{id}", Secrets.update_secret),
    ("DELETE", "/secrets/{id}", Secrets.delete_secret),
)
_EVENT_CALLS: Routes = (
    ("GET", "/events/sandboxes", LifecycleEvents.team_events),
    ("GET", "/events/sandboxes/{id}", LifecycleEvents.sandbox_events),
)
_CALLS = (
    (LifecycleEvents, _EVENT_CALLS),
    (Secrets, _SECRET_CALLS),
    (Sandboxes, _SANDBOX_CALLS),
    (Templates, _TEMPLATE_CALLS),
    (Uploads, _UPLOAD_CALLS),
)
_SERVED_BY: dict[object, str] = {
    Sandboxes: "claimer",
    Secrets: "claimer",
    LifecycleEvents: "claimer",
    Templates: "template-builder",
    Uploads: "snapshot-keeper",
}
# By a segment of the path.
_LACKING = {
    "logs": "a build's log by time (its status has the log by offset)",
    "default-templates": "a list of default templates (the list of templates has the pools)",
    "volumes": "the volumes API (mount a PersistentVolume by its name)",
    "teams": "teams or team metrics (Prometheus has the numbers of sandboxes and claims)",
    "webhooks": "webhooks (poll /events/sandboxes, or subscribe to events on NATS)",
    "record": "a sandbox's record (`sandfleet get` shows when and why one ended)",
}


class Api:
    def __init__(self, settings: E2bApiSettings, bus: Bus, keys: Keys, http: Http) -> None:
        self._settings = settings
        self._bus = bus
        self._http = http
        self._keys = keys
        self._open: Tally[str] = Tally()
        self._serving: set[asyncio.Task[web.Response]] = set()

    def application(self) -> web.Application:
        app = web.Application(client_max_size=MAX_BODY_BYTES)
        app.router.add_get("/", _answer_probe)
        for group, routes in _CALLS:
            for method, path, call in routes:
                app.router.add_route(method, path, partial(self._answer, group, call))
        app.router.add_route("*", "/{path:.*}", partial(self._answer, Sandboxes, refuse))
        app.on_response_prepare.append(_allow_any_origin)
        return app

    async def wait_for_withdrawals(self) -> None:
        """A create that a shutdown cut off is repeated on another replica, so its claim must not stay."""
        if self._serving:
            await asyncio.wait(self._serving, timeout=WITHDRAWAL_SECONDS)

    async def _answer(self, group: type, call: Call, request: web.Request) -> web.Response:
        if cors.is_preflight(request):  # It carries no key.
            return cors.answer_preflight(request)
        wait, began = Wait(self._settings.create_seconds), time.monotonic()
        serving = asyncio.create_task(self._serve(group, call, request, wait))
        self._serving.add(serving)
        serving.add_done_callback(self._serving.discard)
        try:
            # Not a timeout around it, which would also wait while a claim is being withdrawn.
            while not serving.done():
                seconds = wait.seconds + GRACE_SECONDS
                if (left := began + seconds - time.monotonic()) <= 0:
                    question = f"Is a {_SERVED_BY[group]} ready? See `sandfleet status`"
                    raise ApiError(504, f"there was no answer within {seconds:g} s. {question}")
                await asyncio.wait([serving], timeout=left)
            response = serving.result()
        except (ApiError, SandfleetError) as error:
            failure = error if isinstance(error, ApiError) else ApiError.of(error)
            response = failure.response(is_late=time.monotonic() - began > QUICK_SECONDS)
        except TimeoutError:
            response = ApiError(504, "the sandbox did not answer in time").response()
        except web.HTTPRequestEntityTooLarge:
            response = ApiError(413, f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB").response()
        except web.RequestPayloadError:
            response = ApiError(400, "the body cannot be decoded").response()
        finally:
            serving.cancel()
        REQUESTS.labels(call.__name__, response.status).inc()
        return response

    async def _serve(self, group: type, call: Call, request: web.Request, wait: Wait) -> web.Response:
        key, is_upload = request.headers.get("X-API-KEY", ""), call is Uploads.upload
        if is_upload:
            link = upload_links.UploadLink.read(request.match_info["hash"], request.query)
            key_hash, grant = await self._keys.admit_upload(link)
        else:
            key_hash, grant = await self._keys.admit(key)
        if request.headers.get("Content-Encoding", "identity").lower() != "identity":
            raise ApiError(415, "the body must not be compressed: leave out Content-Encoding")
        owner, limit = grant.owner, self._settings.max_open
        if self._open[owner] >= limit // 2:
            raise ApiError(429, f"{owner} has {self._open[owner]} requests in progress", may_retry=True)
        if self._open.total() >= limit:
            raise ApiError(503, f"{limit} requests are in progress already", may_retry=True)
        self._open[owner] += 1
        try:
            voucher = voucher_for(key_hash, owner)
            caller = Caller(
                settings=self._settings,
                http=self._http,
                client=AsyncClient(owner=owner, bus=self._bus, voucher=voucher),
                link=Link(None, owner, self._bus, voucher=voucher),
                namespace=grant.namespace,
                key_hash=key_hash,
                wait=wait,
            )
            with tracing.span(f"e2b {call.__name__}", tracing.parent_in(request.headers), "server") as span:
                span.describe(owner=owner)
                response = await call(group(caller), request)
            if not is_upload:  # A key that was revoked during a long call must not get the new token.
                await self._keys.admit(key)
            return response
        finally:
            self._open[owner] -= 1
            if not self._open[owner]:
                del self._open[owner]


async def _allow_any_origin(_: web.Request, response: web.StreamResponse) -> None:
    cors.allow_any_origin(response)


async def _answer_probe(_: web.Request) -> web.Response:
    """A load balancer asks for / with no key, and takes anything but 200 for a failure."""
    return web.Response(text="This is Sandfleet's E2B API.\n")


async def refuse(_: Sandboxes, request: web.Request) -> web.Response:
    named = (_LACKING[segment] for segment in request.path.split("/") if segment in _LACKING)
    raise unsupported(next(named, f"{request.method} {quoted(request.path)}"))
