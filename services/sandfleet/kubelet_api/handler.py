"""Takes each request through its checks, and then to the member."""

import asyncio
import collections
import contextlib
from collections.abc import Iterator

import structlog
from aiohttp import web
from prometheus_client import Counter, Gauge

from sandfleet.kube import KubeError
from sandfleet.kube.refusals import Refusal
from sandfleet.kubelet_api.callers import Callers
from sandfleet.kubelet_api.calls import LOG, Call, read_call
from sandfleet.kubelet_api.copies import Copies
from sandfleet.kubelet_api.relay import relay
from sandfleet.kubelet_api.settings import KubeletApiSettings
from sandfleet.runtime.clusters.connections import Clusters
from sandfleet.runtime.http.tunnel import wants_tunnel

REQUESTS = Counter("sandfleet_kubelet_api_requests", "Requests, by outcome.", ["subresource", "outcome"])
OPEN = Gauge("sandfleet_kubelet_api_open_streams", "Logs, commands and port forwards in progress.")

log = structlog.get_logger()


class Handler:
    def __init__(
        self, settings: KubeletApiSettings, clusters: Clusters, callers: Callers, copies: Copies
    ) -> None:
        self._settings = settings
        self._clusters = clusters
        self._callers = callers
        self._copies = copies
        self._open_in: collections.Counter[str] = collections.Counter()
        self._members_of: dict[asyncio.Transport, str] = {}
        """The member to which each connection that is being relayed leads."""
        OPEN.set_function(self._open_in.total)
        clusters.changed.connect(self._cut_off_former_members)

    async def __call__(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            call = read_call(request.method, request.rel_url.raw_path, request.rel_url.raw_query_string)
        except Refusal as refusal:  # Not logged, since scrapers of metrics call every Node.
            return _response_for(refusal)
        outcome = "relayed"
        try:
            return await self._serve(request, call)
        except Refusal as refusal:
            outcome = "failed" if refusal.code >= 500 else "refused"
            about = {"subresource": call.subresource, "namespace": call.namespace, "pod": call.pod}
            log.warning(outcome, why=str(refusal), peer=request.remote, **about)
            return _response_for(refusal)
        finally:
            REQUESTS.labels(call.subresource, outcome).inc()

    async def _serve(self, request: web.BaseRequest, call: Call) -> web.StreamResponse:
        await self._callers.check(request.get_extra_info("peercert"))
        if call.subresource != LOG and not wants_tunnel(request):
            raise Refusal(400, f"{call.subresource} needs an upgrade to SPDY or WebSocket")
        with self._counted_as_open(call.namespace):
            mirror = await self._copies.locate(call)
            if not (connection := request.transport):
                raise Refusal(400, "the caller has gone")
            self._members_of[connection] = mirror.member
            try:
                member = self._clusters.kube(mirror.member)
                return await relay(request, call, mirror, member, self._settings.idle_seconds)
            except KubeError as error:
                raise Refusal(502, str(error)) from None
            finally:
                del self._members_of[connection]

    @contextlib.contextmanager
    def _counted_as_open(self, namespace: str) -> Iterator[None]:
        if self._open_in.total() >= self._settings.max_open:
            raise Refusal(429, f"{self._open_in.total()} streams are open: see --max-open")
        if (count := self._open_in[namespace]) >= self._settings.max_open_per_namespace:
            raise Refusal(429, f"{count} streams are open in {namespace}: see --max-open-per-namespace")
        self._open_in[namespace] += 1
        try:
            yield
        finally:
            self._open_in -= collections.Counter([namespace])

    def _cut_off_former_members(self) -> None:
        for connection, member in list(self._members_of.items()):
            if member not in self._clusters:
                connection.abort()


def _response_for(refusal: Refusal) -> web.Response:
    """In plain text, as a kubelet's. No connection is kept, so none outlives the trust in its certificate."""
    response = web.Response(status=refusal.code, text=f"kubelet-api: {refusal}")
    response.force_close()
    return response
