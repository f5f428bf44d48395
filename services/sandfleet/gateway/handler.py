"""Admits a request, finds its route and hands it to the relay."""

import time
from collections import Counter as Tally

import aiohttp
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
from sandfleet.gateway.admission import Admission, Caller, no_token, signed_url_in
from sandfleet.gateway.agent_socket import NotThere
from sandfleet.gateway.dialing import PortClosed
from sandfleet.gateway.drain import Drain, serves_a_running_command
from sandfleet.gateway.relay import Amend, Relay
from sandfleet.gateway.routes import ROUTE_WAIT_SECONDS, Routes
from sandfleet.gateway.settings import GatewaySettings
from sandfleet.messages.replies import State
from sandfleet.runtime.http import cors

REDIAL_SECONDS = 0.1
# Programs that fetch E2B's previews compare these whole.
E2B_NOT_FOUND = "The sandbox was not found"
E2B_PORT_CLOSED = "The sandbox is running but port is not open"

REQUESTS = Counter("sandfleet_gateway_requests", "Requests, by who answered.", ["answered_by", "status"])
OPEN = Gauge("sandfleet_gateway_open_requests", "Requests and WebSockets in progress.")
REQUESTS.labels(
    "gateway", 503
)  # An alert watches its rate, which misses the step with which a series begins.


class Handler:
    def __init__(
        self, config: GatewaySettings, admission: Admission, routes: Routes, relay: Relay, drain: Drain
    ) -> None:
        self._config = config
        self._admission = admission
        self._routes = routes
        self._relay = relay
        self._drain = drain
        self._open: Tally[tuple[str, bool]] = Tally()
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
                response = await self._serve(request, await self._address(request, named), amend)
            finally:
                self.open_requests -= 1
        except Refusal as refusal:
            if refusal.status in (401, 403) and _announces_a_token(request):
                return cors.answer_preflight(request)
            REQUESTS.labels("gateway", refusal.status).inc()
            return _as_json(refusal)
        REQUESTS.labels("sandbox", f"{response.status // 100}xx").inc()
        return response

    def _continues_a_stream(self, named: Address | Refusal) -> bool:
        return (
            isinstance(named, Address)
            and serves_a_running_command(named)
            and (named.sandbox, True) in self._open
        )

    async def _address(self, request: web.BaseRequest, named: Address | Refusal) -> Address:
        if isinstance(named, Address):
            return named
        target = request.rel_url.raw_path_qs
        if isinstance(named, NoAddress) and (signed := signed_url_in(request, first_segment_of(target))):
            return Address(await self._admission.sandbox_that_signed(signed), AGENT_PORT, target)
        raise named

    async def _serve(self, request: web.BaseRequest, address: Address, amend: Amend) -> web.StreamResponse:
        generation = self._routes.token_generation(address.sandbox)
        caller = await self._admission.admit(request, address, generation)
        address = self._admission.with_first_tokens(request, address, generation)
        # Counted apart, so that a preview's viewers cannot lock its owner out.
        tally = (address.sandbox, caller is Caller.OWNER)
        if self._open[tally] >= self._config.max_open_per_sandbox:
            raise Refusal(
                429, f"sandbox {address.sandbox} has {self._open[tally]} requests in progress already"
            )
        self._open[tally] += 1
        try:
            with self._admission.until_revoked(request, address.sandbox):
                return await self._forward(request, address, caller, generation, amend)
        finally:
            self._open[tally] -= 1
            if not self._open[tally]:
                del self._open[tally]

    async def _forward(
        self, request: web.BaseRequest, address: Address, caller: Caller, generation: str, amend: Amend
    ) -> web.StreamResponse:
        sandbox, give_up_at = address.sandbox, time.monotonic() + ROUTE_WAIT_SECONDS
        is_preview = caller is Caller.VIEWER and not address.is_agents
        while True:
            route, pause = self._routes.get(sandbox), float(ROUTE_WAIT_SECONDS)
            if self._routes.token_generation(sandbox) != generation:
                raise no_token()
            if route and route.state == State.ENDED:
                ended = E2B_NOT_FOUND if is_preview else f"sandbox {sandbox} was not found: it has ended"
                raise Refusal(502, ended, sandboxId=sandbox)
            if route is None:
                problem = f"sandbox {sandbox} was not found"
            elif caller is not Caller.OWNER and not route.agent and address.is_agents:
                raise no_token()  # Whatever listens there would not hold the caller to its few rights.
            elif route.state == State.PAUSED and route.agent:  # The E2B SDKs go by these words.
                problem = f"sandbox {sandbox} was not found running: it is paused"
            elif route.state != State.RUNNING or not route.ip:
                problem = f"sandbox {sandbox} is {route.state}"
            elif self._routes.lacks_port_options(route) and not address.is_agents:
                problem = f"sandbox {sandbox} runs, but the route with its claim's options has not arrived"
            else:
                try:
                    return await self._relay.carry(
                        request, address, route, amend, is_owner=caller is Caller.OWNER
                    )
                except NotThere as error:  # The route may be old, or the server a moment from listening.
                    problem, pause = f"sandbox {sandbox} runs, but {error}", REDIAL_SECONDS
                    if is_preview and isinstance(error, PortClosed):
                        problem = E2B_PORT_CLOSED
                except aiohttp.WSServerHandshakeError as error:
                    status = error.status if error.status >= 400 else 502
                    raise Refusal(
                        status, f"sandbox {sandbox} met the WebSocket with HTTP {error.status}"
                    ) from None
                except TimeoutError:
                    raise Refusal(504, f"sandbox {sandbox} did not answer in time") from None
                except (aiohttp.ClientError, OSError) as error:
                    raise Refusal(
                        502, f"sandbox {sandbox} gave no HTTP answer ({type(error).__name__})"
                    ) from None
            remaining = give_up_at - time.monotonic()
            if remaining <= 0:
                raise Refusal(502, problem, sandboxId=sandbox, port=address.port)
            await self._routes.wait_for_change(sandbox, min(pause, remaining))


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
