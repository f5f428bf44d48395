"""Decides what becomes of each of the operator's requests."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

import orjson
from aiohttp import HttpVersion11, web
from prometheus_client import Counter, Gauge

from sandfleet.kube.refusals import Refusal
from sandfleet.runtime.http.proxying import PER_CONNECTION, end_to_end, header_names, unsendable
from sandfleet.runtime.http.tunnel import offering, splice, wants_tunnel
from sandfleet.runtime.http.upstream import Outgoing, Upstream
from sandfleet.shard_proxy.answers import pass_on, pass_on_as_websocket
from sandfleet.shard_proxy.callers import check_caller
from sandfleet.shard_proxy.calls import Call, read_call, read_query, write_query
from sandfleet.shard_proxy.filtering import ListFilter, WatchFilter
from sandfleet.shard_proxy.locks import Lock
from sandfleet.shard_proxy.narrowing import JSON, Keeps, accepting_json, narrow
from sandfleet.shard_proxy.replica import ProxyReplica
from sandfleet.shard_proxy.settings import ProxySettings

MAX_BODY_BYTES = 3 << 20  # The API server's own limit.
BODY_SECONDS = 60
# So that a busy operator can still renew its lock.
LOCK_RESERVE = 16

REQUESTS = Counter("sandfleet_shard_proxy_requests", "Requests that have ended.", ["handling", "status"])
OPEN = Gauge("sandfleet_shard_proxy_open_requests", "Requests and watches in progress.")

_CALLER_LEFT = 499


class Handler:
    def __init__(
        self,
        settings: ProxySettings,
        replica: ProxyReplica,
        upstream: Upstream,
        changed: Callable[[], None],
    ) -> None:
        """`changed` is called when there is news for the sharder."""
        self._settings = settings
        self._replica = replica
        self._upstream = upstream
        self._changed = changed
        self._open = 0
        OPEN.set_function(lambda: self._open)

    async def __call__(self, request: web.BaseRequest) -> web.StreamResponse:
        labels = {"handling": "passed", "status": str(_CALLER_LEFT)}
        try:
            try:
                response = await self._serve(request, labels)
            except Refusal as refusal:
                labels["handling"], response = "refused", _response_for(refusal)
            labels["status"] = str(response.status)
            return response
        finally:
            REQUESTS.labels(**labels).inc()

    async def _serve(self, request: web.BaseRequest, labels: dict[str, str]) -> web.StreamResponse:
        check_caller(request.headers)
        if not (spec := self._replica.spec):
            raise Refusal(503, "the sharder has given this replica no shard yet")
        path, raw_query = request.rel_url.raw_path, request.rel_url.raw_query_string
        query = read_query(raw_query)
        call = read_call(request.method, path, query)
        lock = Lock.touched_by(call, spec, self._settings.namespace) if call else None
        narrowing = narrow(spec, call, query) if call else None
        outgoing = Outgoing(
            request.method,
            _target(lock.path if lock else path, write_query(narrowing.query) if narrowing else raw_query),
            end_to_end(request.headers, PER_CONNECTION | header_names("Host", "Authorization", "Expect")),
            request.content if request.body_exists else None,
        )
        if problem := unsendable(outgoing.headers):
            raise Refusal(400, problem)
        _invite_body(request)
        with self._counted_as_open(LOCK_RESERVE if lock else 0):
            if lock and await self._is_of_lock(request, outgoing, lock):
                labels["handling"] = "lock"
                return await self._forward(request, outgoing)
            if call and narrowing and narrowing.keeps:
                labels["handling"] = "filtered"
                return await self._filter(request, outgoing, call, narrowing.keeps)
            labels["handling"] = "selected" if narrowing else "passed"
            if wants_tunnel(request):
                labels["handling"] = "upgraded"
                credentials = await self._upstream.credentials()
                async with offering(request.headers["Upgrade"], outgoing, credentials) as answer:
                    return await splice(request, answer, self._settings.idle_seconds)
            return await self._forward(request, outgoing)

    async def _is_of_lock(self, request: web.BaseRequest, outgoing: Outgoing, lock: Lock) -> bool:
        """If so, the outgoing body now names the shard's copy."""
        if lock.call.verb in ("get", "delete"):
            return True
        content_type = request.content_type if "Content-Type" in request.headers else JSON
        write = lock.rewrite(await _read_body(request), content_type)
        outgoing.body = write.body
        outgoing.headers.popall("Content-Length", None)
        # Before the write, which may take effect though its answer is lost.
        if write.holder and self._replica.competes_as(write.holder):
            self._changed()
        return write.is_of_lock

    async def _forward(self, request: web.BaseRequest, outgoing: Outgoing) -> web.StreamResponse:
        async with self._upstream.send(outgoing) as answer:
            return await pass_on(request, answer, None, self._settings.idle_seconds)

    async def _filter(
        self, request: web.BaseRequest, outgoing: Outgoing, call: Call, keeps: Keeps
    ) -> web.StreamResponse:
        outgoing.headers["Accept"] = accepting_json(outgoing.headers.getall("Accept", ()))
        outgoing.headers.popall("Accept-Encoding", None)
        idle_seconds = self._settings.idle_seconds
        async with self._upstream.send(outgoing) as answer:
            if call.verb == "list":
                return await pass_on(request, answer, ListFilter(keeps), idle_seconds)
            if wants_tunnel(request) and web.WebSocketResponse().can_prepare(request).ok:
                return await pass_on_as_websocket(request, answer, WatchFilter(keeps), idle_seconds)
            return await pass_on(request, answer, WatchFilter(keeps), idle_seconds)

    @contextlib.contextmanager
    def _counted_as_open(self, reserve: int) -> Iterator[None]:
        if self._open >= self._settings.max_open + reserve:
            raise Refusal(429, f"{self._open} requests are in progress; see --max-open")
        self._open += 1
        try:
            yield
        finally:
            self._open -= 1


def _target(path: str, query: str) -> str:
    return f"{path}?{query}" if query else path


def _invite_body(request: web.BaseRequest) -> None:
    expects = request.headers.get("Expect", "").lower() == "100-continue"
    if expects and request.version >= HttpVersion11 and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")


async def _read_body(request: web.BaseRequest) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.content.iter_any():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise Refusal(413, f"the body exceeds {MAX_BODY_BYTES >> 20} MiB")
    except TimeoutError:
        raise Refusal(408, f"the body did not arrive within {BODY_SECONDS} s") from None
    except web.RequestPayloadError:
        raise Refusal(400, "the body is not valid HTTP") from None
    return bytes(body)


def _response_for(refusal: Refusal) -> web.Response:
    status = refusal.status() | {"message": f"shard-proxy: {refusal}"}
    # client-go repeats a request that is answered with this, which is safe only if it was never sent on.
    headers = {"Retry-After": "1"} if refusal.code in (429, 503) else {}
    return web.Response(status=refusal.code, body=orjson.dumps(status), content_type=JSON, headers=headers)
