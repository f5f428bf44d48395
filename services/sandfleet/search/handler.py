"""Admits a request, routes it, and sends its reply or a Status."""

import asyncio
import contextlib
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

import structlog
from aiohttp import web
from prometheus_client import Counter, Gauge, Histogram

from sandfleet.inventory.model import InventoryError
from sandfleet.inventory.query import Operator
from sandfleet.inventory.rows import dump
from sandfleet.kube import Kube, KubeError
from sandfleet.search.access import Access
from sandfleet.search.collection import overview
from sandfleet.search.discovery import COLLECTION_TYPE, OWN_TYPES, discovery
from sandfleet.search.fleet import MAX_AGE_SECONDS, Fleet, FleetCache
from sandfleet.search.inquiry import Inquiry
from sandfleet.search.options import flag, forwarding_refusal
from sandfleet.search.paths import (
    Collection,
    Discovery,
    Objects,
    OwnDiscovery,
    ServerVersion,
    Target,
    segments_of,
    target_of,
    watch_refusal,
)
from sandfleet.search.rendering import Form, negotiate
from sandfleet.search.result_warnings import warning_headers
from sandfleet.search.status import BadRequest, NotInCatalog, Refusal, quoted

if TYPE_CHECKING:
    from sandfleet.inventory.reader import InventoryReader

ANSWER_SECONDS = 60
SEND_SECONDS = 60

REQUESTS = Counter("sandfleet_search_requests", "Requests, by what they asked for.", ["verb", "status"])
SECONDS = Histogram(
    "sandfleet_search_request_seconds",
    "From a request's arrival until its reply is ready.",
    ["verb"],
    buckets=(0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10, 30),
)
OPEN = Gauge("sandfleet_search_open_queries", "Gets, lists and collection queries in progress.")

log = structlog.get_logger()


class Handler:
    def __init__(self, hub: Kube, reader: "InventoryReader", fleets: FleetCache, max_open: int) -> None:
        self._hub = hub
        self._access = Access(hub)
        self._reader = reader
        self._fleets = fleets
        self._max_open = max_open
        self._open = 0
        OPEN.set_function(lambda: self._open)

    async def __call__(self, request: web.BaseRequest) -> web.StreamResponse:
        started, verb, status = time.monotonic(), "other", 200
        warnings: list[str] = []
        # A query's place is held until its reply has left, which is what bounds memory.
        with contextlib.ExitStack() as held:
            try:
                async with asyncio.timeout(ANSWER_SECONDS):
                    target = await self._admit(request)
                    verb = _verb(target)
                    if verb != "discovery":
                        self._take_place(held)
                    body = await self._answer(request, target, warnings)
            except Exception as error:
                refusal = _refusal_for(error)
                status, body = refusal.code, dump(refusal.status())
                if status in (400, 403, 503) and request.path.endswith(("/api", "/apis")):
                    warnings.append(refusal.status()["message"])  # kubectl shows no Status from discovery.
            REQUESTS.labels(verb, status).inc()
            SECONDS.labels(verb).observe(time.monotonic() - started)
            return await _send(request, status, body, warnings)

    async def _admit(self, request: web.BaseRequest) -> Target:
        user = await self._access.authenticate(request.headers.get("Authorization", ""))
        if request.method not in ("GET", "HEAD"):
            raise Refusal(405, "search is read-only; make changes in the object's own cluster")
        if "Impersonate-User" in request.headers:
            raise BadRequest("search does not support impersonation (--as)")
        segments = segments_of(request.rel_url.raw_path)
        target = target_of(segments)
        await self._access.authorise(user, segments)
        if flag("watch", request.query.get("watch", "")):
            raise watch_refusal()
        if flag("x-clusterpedia-forward", request.headers.get("X-Clusterpedia-Forward", "")):
            raise forwarding_refusal()
        return target

    def _take_place(self, held: contextlib.ExitStack) -> None:
        if self._open >= self._max_open:
            raise Refusal(429, f"this replica of search has {self._max_open} queries in progress")
        self._open += 1
        held.callback(self._leave_place)

    def _leave_place(self) -> None:
        self._open -= 1

    async def _answer(self, request: web.BaseRequest, target: Target, warnings: list[str]) -> bytes:
        # kubectl keeps what discovery says for hours, so that must not be old to begin with.
        max_age = 0 if isinstance(target, Discovery) else MAX_AGE_SECONDS
        try:
            return await self._answer_from(await self._fleets.get(max_age), request, target, warnings)
        except NotInCatalog:
            warnings.clear()
            return await self._answer_from(await self._fleets.get(max_age=0), request, target, warnings)

    async def _answer_from(
        self, fleet: Fleet, request: web.BaseRequest, target: Target, warnings: list[str]
    ) -> bytes:
        accept = request.headers.get("Accept", "")

        def query() -> Inquiry:
            return Inquiry(self._reader, fleet, _parameters(request), accept, warnings)

        match target:
            case Objects():
                return await query().objects(target)
            case Collection(name):
                if not name:
                    return dump(overview(fleet.sources, as_table=negotiate(accept) is Form.TABLE))
                return await query().collection(name)
            case Discovery(cluster, segments):
                clusters = fleet.choose([(Operator.IN, (cluster,))] if cluster else [])
                types = [source.type for source in fleet.sources if source.cluster in clusters]
                return dump(discovery(types if cluster else [*types, COLLECTION_TYPE], segments))
            case OwnDiscovery(segments):
                return dump(discovery(OWN_TYPES, segments))
            case ServerVersion():
                return dump(await self._hub.call("GET", "/version"))


def _verb(target: Target) -> str:
    if isinstance(target, Objects):
        return "get" if target.name else "list"
    return "collection" if isinstance(target, Collection) else "discovery"


def _parameters(request: web.BaseRequest) -> Mapping[str, str]:
    parameters: dict[str, str] = {}
    for name, value in request.query.items():
        if parameters.setdefault(name, value) != value:
            raise BadRequest(f"the parameter {quoted(name)} is given twice; separate values with commas")
    return parameters


def _refusal_for(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case InventoryError() | KubeError():
            return Refusal(503, str(error))
        case TimeoutError():
            return Refusal(504, f"no answer was ready in {ANSWER_SECONDS} s")
    log.error("a request failed", exc_info=error)
    return Refusal(500, "search failed on this request; its log has the cause")


async def _send(request: web.BaseRequest, status: int, body: bytes, warnings: list[str]) -> web.Response:
    headers = [("Content-Type", "application/json"), ("Cache-Control", "no-cache, private")]
    if status == 429:
        headers.append(("Retry-After", "1"))
    response = web.Response(status=status, body=body, headers=[*headers, *warning_headers(warnings)])
    try:
        async with asyncio.timeout(SEND_SECONDS):
            await response.prepare(request)
            await response.write_eof()
    except (TimeoutError, ConnectionError):
        if request.transport:
            request.transport.abort()
    return response
