"""Admits a request, finds its route and hands it to the relay."""

import time
from collections import Counter as Tally

import aiohttp
from aiohttp import web
from prometheus_client import Counter, Gauge

from sandfleet.envd.identity import ACCESS_TOKEN_HEADER
from sandfleet.envd.pod import AGENT_PORT, INTERPRETER_PORT
from sandfleet.gateway.address import Address, NoAddress, Refusal, address_of, first_segment_of
from sandfleet.gateway.admission import Admission, Caller, no_token, signed_url_in
from sandfleet.gateway.agent_socket import NotThere
from sandfleet.gateway.relay import Relay
from sandfleet.gateway.routes import ROUTE_WAIT_SECONDS, Routes
from sandfleet.gateway.settings import GatewaySettings
from sandfleet.messages.replies import State

REDIAL_SECONDS = 0.1

REQUESTS = Counter("sandfleet_gateway_requests", "Requests, by who answered.", ["answered_by", "status"])
OPEN = Gauge("sandfleet_gateway_open_requests", "Requests and WebSockets in progress.")
REQUESTS.labels(
    "gateway", 503
)  # An alert watches its rate, which misses the step with which a series begins.


class Handler:
    def __init__(self, config: GatewaySettings, admission: Admission, routes: Routes, relay: Relay) -> None:
        self._config = config
        self._admission = admission
        self._routes = routes
        self._relay = relay
        self._open: Tally[tuple[str, bool]] = Tally()
        self._open_in_all = 0
        OPEN.set_function(lambda: self._open_in_all)

    async def __call__(self, request: web.BaseRequest) -> web.StreamResponse:
        if _is_probe(request):
            return web.Response(text="This is Sandfleet's gateway.\n")
        try:
            if self._open_in_all >= self._config.max_open:
                raise Refusal(503, f"the gateway has {self._open_in_all} requests in progress already")
            self._open_in_all += 1
            try:
                response = await self._serve(request)
            finally:
                self._open_in_all -= 1
        except Refusal as refusal:
            REQUESTS.labels("gateway", refusal.status).inc()
            return web.json_response({"code": refusal.status, "message": str(refusal)}, status=refusal.status)
        REQUESTS.labels("sandbox", f"{response.status // 100}xx").inc()
        return response

    async def _serve(self, request: web.BaseRequest) -> web.StreamResponse:
        target = request.rel_url.raw_path_qs
        try:
            address = address_of(target, request.headers)
        except NoAddress:
            if not (signed := signed_url_in(request, first_segment_of(target))):
                raise
            address = Address(await self._admission.sandbox_that_signed(signed), AGENT_PORT, target)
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
                return await self._forward(request, address, caller, generation)
        finally:
            self._open[tally] -= 1
            if not self._open[tally]:
                del self._open[tally]

    async def _forward(
        self, request: web.BaseRequest, address: Address, caller: Caller, generation: str
    ) -> web.StreamResponse:
        sandbox, give_up_at = address.sandbox, time.monotonic() + ROUTE_WAIT_SECONDS
        while True:
            route, pause = self._routes.get(sandbox), float(ROUTE_WAIT_SECONDS)
            if self._routes.token_generation(sandbox) != generation:
                raise no_token()
            if route and route.state == State.ENDED:
                raise Refusal(502, f"sandbox {sandbox} was not found: it has ended")
            if route is None:
                problem = f"sandbox {sandbox} was not found"
            elif (
                caller is not Caller.OWNER
                and not route.agent
                and address.port in (AGENT_PORT, INTERPRETER_PORT)
            ):
                raise no_token()  # Whatever listens there would not hold the caller to its few rights.
            elif route.state == State.PAUSED and route.agent:  # The E2B SDKs go by these words.
                problem = f"sandbox {sandbox} was not found running: it is paused"
            elif route.state != State.RUNNING or not route.ip:
                problem = f"sandbox {sandbox} is {route.state}"
            else:
                try:
                    return await self._relay.carry(request, address, route, is_owner=caller is Caller.OWNER)
                except NotThere as error:  # The route may be old, or the server a moment from listening.
                    problem, pause = f"sandbox {sandbox} runs, but {error}", REDIAL_SECONDS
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
                raise Refusal(502, problem)
            await self._routes.wait_for_change(sandbox, min(pause, remaining))


def _is_probe(request: web.BaseRequest) -> bool:
    """A load balancer asks for / and names no sandbox, and takes anything but 200 for a failure."""
    if request.rel_url.raw_path != "/" or request.method not in ("GET", "HEAD"):
        return False
    try:
        address_of("/", request.headers)
    except Refusal as refusal:
        return isinstance(refusal, NoAddress) and ACCESS_TOKEN_HEADER not in request.headers
    return False
