"""Admits a request, hands it to the forwarder, and words the gateway's own answers."""

from aiohttp import web
from prometheus_client import Counter, Gauge

from sandfleet.envd.identity import ACCESS_TOKEN_HEADER, TRAFFIC_TOKEN_HEADER
from sandfleet.envd.pod import AGENT_PORT
from sandfleet.gateway.address import (
    Address,
    NoAddress,
    Refusal,
    address_of,
    first_segment_of,
    is_agents_path,
)
from sandfleet.gateway.admission import Admission, signed_url_in
from sandfleet.gateway.drain import Drain, serves_a_running_command
from sandfleet.gateway.exchanges import Exchange, Exchanges
from sandfleet.gateway.forwarding import Forwarder
from sandfleet.gateway.relay import Amend
from sandfleet.gateway.routes import Routes
from sandfleet.gateway.settings import GatewaySettings
from sandfleet.runtime.http import cors

REQUESTS = Counter("sandfleet_gateway_requests", "Requests, by who answered.", ["answered_by", "status"])
OPEN = Gauge("sandfleet_gateway_open_requests", "Requests and WebSockets in progress.")
REQUESTS.labels(
    "gateway", 503
)  # An alert watches its rate, which misses the step with which a series begins.
_ANSWERED = {kind: REQUESTS.labels("sandbox", f"{kind}xx") for kind in range(1, 6)}


class Handler:
    def __init__(
        self,
        config: GatewaySettings,
        admission: Admission,
        routes: Routes,
        exchanges: Exchanges,
        forwarder: Forwarder,
        drain: Drain,
    ) -> None:
        self._config = config
        self._admission = admission
        self._routes = routes
        self._exchanges = exchanges
        self._forwarder = forwarder
        self._drain = drain
        self.open_requests = 0
        OPEN.set_function(lambda: self.open_requests)

    async def __call__(self, request: web.BaseRequest) -> web.StreamResponse:
        target = request.rel_url.raw_path_qs
        try:
            named: Address | Refusal = address_of(target, request.headers)
        except Refusal as refusal:
            named = refusal
        # A preflight has none of the headers that name a sandbox, so its path may be all there is to go by.
        is_for_agent = named.is_agents if isinstance(named, Address) else is_agents_path(target)

        def amend(response: web.StreamResponse) -> None:
            if is_for_agent:
                cors.allow_any_origin(response)
            if self._drain.has_begun:
                response.force_close()

        response = await self._answer(request, named, amend, is_for_agent=is_for_agent)
        if not response.prepared:
            amend(response)
        return response

    async def _answer(
        self, request: web.BaseRequest, named: Address | Refusal, amend: Amend, *, is_for_agent: bool
    ) -> web.StreamResponse:
        if isinstance(named, NoAddress) and _is_probe(request):
            if self._drain.has_begun:
                return web.Response(text="This gateway is stopping.\n", status=503)
            return web.Response(text="This is Sandfleet's gateway.\n")
        if is_for_agent and cors.is_preflight(request):
            return cors.answer_preflight(request)
        if self._drain.refuses(request) and not self._continues_a_stream(named):
            # Not counted, since an alert takes a rising count of 503s for overload.
            refused = _as_json(Refusal(503, "this gateway is stopping, and takes no new work: try again"))
            refused.headers["Retry-After"] = "1"
            return refused
        try:
            if self.open_requests >= self._config.max_open:
                raise Refusal(503, f"the gateway has {self.open_requests} requests in progress already")
            self.open_requests += 1
            try:
                address = named if isinstance(named, Address) else await self._signed_address(request, named)
                response = await self._serve(request, address, amend)
            finally:
                self.open_requests -= 1
        except Refusal as refusal:
            if refusal.status in (401, 403) and _announces_a_token(request):
                return cors.answer_preflight(request)
            REQUESTS.labels("gateway", refusal.status).inc()
            return _as_json(refusal)
        kind = response.status // 100
        (_ANSWERED.get(kind) or REQUESTS.labels("sandbox", f"{kind}xx")).inc()
        return response

    def _continues_a_stream(self, named: Address | Refusal) -> bool:
        return (
            isinstance(named, Address)
            and serves_a_running_command(named)
            and self._exchanges.has_owners(named.sandbox)
        )

    async def _signed_address(self, request: web.BaseRequest, named: Refusal) -> Address:
        target = request.rel_url.raw_path_qs
        if isinstance(named, NoAddress) and (signed := signed_url_in(request, first_segment_of(target))):
            return Address(await self._admission.sandbox_that_signed(signed), AGENT_PORT, target)
        raise named

    async def _serve(self, request: web.BaseRequest, address: Address, amend: Amend) -> web.StreamResponse:
        generation = self._routes.token_generation(address.sandbox)
        caller = await self._admission.admit(request, address, generation)
        address = self._admission.with_first_tokens(request, address, generation)
        exchange = Exchange(request, address, caller)
        self._exchanges.add(exchange)
        try:
            return await self._forwarder.forward(exchange, generation, amend)
        finally:
            self._exchanges.remove(exchange)


def _is_probe(request: web.BaseRequest) -> bool:
    """A load balancer asks for / and names no sandbox, and takes anything but 200 for a failure."""
    is_plain = request.rel_url.raw_path == "/" and request.method in ("GET", "HEAD")
    return is_plain and ACCESS_TOKEN_HEADER not in request.headers


def _announces_a_token(request: web.BaseRequest) -> bool:
    """A preflight cannot carry one, and nothing reaches a private port without. So the gateway answers it.

    The request that follows needs the token, and its server decides whether the page may read the answer.
    """
    tokens = {ACCESS_TOKEN_HEADER.lower(), TRAFFIC_TOKEN_HEADER.lower()}
    return cors.is_preflight(request) and not tokens.isdisjoint(cors.announced_headers(request))


def _as_json(refusal: Refusal) -> web.Response:
    body = {"code": refusal.status, "message": str(refusal), **refusal.fields}
    return web.json_response(body, status=refusal.status)
