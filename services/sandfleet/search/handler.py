"""Admits a request, routes it, and sends its reply or a Status."""

import asyncio
import contextlib
import math
import time
from collections.abc import Mapping
from dataclasses import replace

import structlog
from aiohttp import web

from sandfleet.inventory.model import InventoryError
from sandfleet.inventory.query import Operator
from sandfleet.inventory.rows import dump
from sandfleet.kube import Kube, KubeError
from sandfleet.search import metrics
from sandfleet.search.access import Access
from sandfleet.search.collection import overview
from sandfleet.search.discovery import COLLECTION_TYPE, OWN_TYPES, discovery
from sandfleet.search.fleet import MAX_AGE_SECONDS, Fleet
from sandfleet.search.grants import Grant
from sandfleet.search.inquiry import Inquiry
from sandfleet.search.open_requests import OpenRequests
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
)
from sandfleet.search.rendering import Form, negotiate
from sandfleet.search.result_warnings import warning_headers
from sandfleet.search.settings import SearchSettings
from sandfleet.search.status import BadRequest, NotInCatalog, Refusal, quoted
from sandfleet.search.watch import Watch, Watches
from sandfleet.search.watch_request import WatchRequest

ANSWER_SECONDS = 60
SEND_SECONDS = 60

log = structlog.get_logger()


class Handler:
    def __init__(self, hub: Kube, watches: Watches, settings: SearchSettings) -> None:
        self._hub = hub
        self._access = Access(hub, settings.review_seconds)
        self._watches = watches
        self._reader = watches.reader
        self._fleets = watches.fleets
        self._open_queries = OpenRequests("queries", settings.max_open, for_each_user=settings.max_open)
        # A watch keeps its place for long, so one user must leave room for the others.
        share = math.ceil(settings.max_watches / 2)
        self._open_watches = OpenRequests("watches", settings.max_watches, for_each_user=share)
        metrics.OPEN_QUERIES.set_function(self._open_queries.count)
        metrics.OPEN_WATCHES.set_function(self._open_watches.count)

    async def __call__(self, request: web.BaseRequest) -> web.StreamResponse:
        started, verb, status = time.monotonic(), "other", 200
        warnings: list[str] = []
        # A query's place is held until its reply has left, which is what bounds memory.
        with contextlib.ExitStack() as held:
            try:
                async with asyncio.timeout(ANSWER_SECONDS):
                    user, target, grant = await self._admit(request)
                    verb = _verb(target)
                    if verb != "discovery":
                        places = self._open_watches if verb == "watch" else self._open_queries
                        held.enter_context(places.one(user))
                    answer = await self._answer(request, target, grant, warnings)
            except Exception as error:
                refusal = _refusal_for(error)
                status, answer = refusal.code, dump(refusal.status())
                if status in (400, 403, 503) and request.path.endswith(("/api", "/apis")):
                    warnings.append(refusal.status()["message"])  # kubectl shows no Status from discovery.
            metrics.REQUESTS.labels(verb, status).inc()
            metrics.SECONDS.labels(verb).observe(time.monotonic() - started)
            if isinstance(answer, bytes):
                return await _send(request, status, answer, warnings)

            async def review() -> Grant:
                return (await self._admit(request))[2]

            return await Watch(self._watches, answer, review).serve(request, _headers(warnings))

    async def _admit(self, request: web.BaseRequest) -> tuple[str, Target, Grant]:
        """The caller's name, what they ask for, and what they may see."""
        authorization = request.headers.get("Authorization", "")
        user = await self._access.authenticate(authorization)
        if request.method not in ("GET", "HEAD"):
            raise Refusal(405, "search is read-only; make changes in the object's own cluster")
        if "Impersonate-User" in request.headers:
            raise BadRequest("search does not support impersonation (--as)")
        segments = segments_of(request.rel_url.raw_path)
        target = target_of(segments)
        grant = await self._access.authorise(user, authorization, segments, target)
        if flag("watch", request.query.get("watch", "")):
            if not isinstance(target, Objects):
                raise Refusal(405, "search watches one resource at a time, and so no collection")
            target = replace(target, watch=True)
        if flag("x-clusterpedia-forward", request.headers.get("X-Clusterpedia-Forward", "")):
            raise forwarding_refusal()
        return user.get("username", ""), target, grant

    async def _answer(
        self, request: web.BaseRequest, target: Target, grant: Grant, warnings: list[str]
    ) -> bytes | WatchRequest:
        async def attempt(max_age: float) -> bytes | WatchRequest:
            fleet = (await self._fleets.get(max_age)).within(grant)
            return await self._answer_from(fleet, request, target, warnings)

        try:
            # kubectl keeps what discovery says for hours, so that must not be old to begin with.
            return await attempt(0 if isinstance(target, Discovery) else MAX_AGE_SECONDS)
        except NotInCatalog:
            warnings.clear()
            return await attempt(0)

    async def _answer_from(
        self, fleet: Fleet, request: web.BaseRequest, target: Target, warnings: list[str]
    ) -> bytes | WatchRequest:
        accept = request.headers.get("Accept", "")

        def query() -> Inquiry:
            return Inquiry(self._reader, fleet, _parameters(request), accept, warnings)

        match target:
            case Objects():
                return query().watch(target) if target.watch else await query().objects(target)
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
        return "watch" if target.watch else "get" if target.name else "list"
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


def _headers(warnings: list[str]) -> list[tuple[str, str]]:
    fixed = [("Content-Type", "application/json"), ("Cache-Control", "no-cache, private")]
    return fixed + warning_headers(warnings)


async def _send(request: web.BaseRequest, status: int, body: bytes, warnings: list[str]) -> web.Response:
    headers = _headers(warnings)
    if status == 429:
        headers.append(("Retry-After", "1"))
    response = web.Response(status=status, body=body, headers=headers)
    try:
        async with asyncio.timeout(SEND_SECONDS):
            await response.prepare(request)
            await response.write_eof()
    except (TimeoutError, ConnectionError):
        if request.transport:
            request.transport.abort()
    return response
