"""Takes an admitted request to its sandbox: waits for a route, wakes the sandbox, and tries again."""

import asyncio
import contextlib
import time

import aiohttp
from aiohttp import web

from sandfleet.gateway.address import Refusal
from sandfleet.gateway.admission import Caller, no_token
from sandfleet.gateway.agent_socket import NotThere, Paused
from sandfleet.gateway.dialing import PortClosed
from sandfleet.gateway.exchanges import Exchange, Exchanges
from sandfleet.gateway.relay import Amend, Relay
from sandfleet.gateway.routes import ROUTE_WAIT_SECONDS, Routes
from sandfleet.gateway.waking import NotWoken, StillWaking, Waker
from sandfleet.messages.internal import FailedRequest, Route
from sandfleet.messages.replies import State
from sandfleet.runtime.backoff import backoff_seconds
from sandfleet.runtime.signals import Signal
from sandfleet.runtime.tasks import Spawn

REDIAL_SECONDS = 0.1
# After a resume in a new Pod, the sandbox's servers may still be starting.
WOKEN_WAIT_SECONDS = 10
# Programs that fetch E2B's previews compare these whole.
E2B_NOT_FOUND = "The sandbox was not found"
E2B_PORT_CLOSED = "The sandbox is running but port is not open"

_SAFE_METHODS = ("GET", "HEAD", "OPTIONS")


class Forwarder:
    def __init__(
        self,
        routes: Routes,
        relay: Relay,
        waker: Waker,
        exchanges: Exchanges,
        spawn: Spawn,
        wake_seconds: float,
    ) -> None:
        self._routes = routes
        self._relay = relay
        self._waker = waker
        self._exchanges = exchanges
        self._spawn = spawn
        self._wake_seconds = wake_seconds
        self.failed: Signal[[FailedRequest]] = Signal()
        """For reports: an owner's request has found no way to its sandbox."""

    async def forward(self, exchange: Exchange, generation: str, amend: Amend) -> web.StreamResponse:
        """`generation` is that of the tokens by which it was admitted."""
        address, began_at = exchange.address, time.monotonic()
        sandbox, give_up_at, wakes = address.sandbox, began_at + ROUTE_WAIT_SECONDS, 0
        while True:
            route, delay, is_paused = self._routes.get(sandbox), float(ROUTE_WAIT_SECONDS), False
            is_closed = False
            if ((route and route.token_generation) or "") != generation:
                raise no_token()
            if route is None:
                problem = f"sandbox {sandbox} was not found"
            elif route.state == State.ENDED:
                raise _has_ended(exchange)
            elif address.is_agents and not (exchange.is_owners or route.agent):
                raise no_token()  # Whatever listens there would not hold the caller to its few rights.
            elif route.state != State.RUNNING or not route.ip:
                problem = _not_running(route, route.state)
                is_paused = route.state in (State.PAUSED, State.STARTING)  # Or is being resumed.
            elif not address.is_agents and self._routes.lacks_port_options(route):
                problem = f"sandbox {sandbox} runs, but the route with its claim's options has not arrived"
            else:
                try:
                    return await self._carry(exchange, route, amend)
                except Paused:
                    problem, delay, is_paused = _not_running(route, State.PAUSED), REDIAL_SECONDS, True
                except NotThere as error:  # The route may be old, or the server a moment from listening.
                    problem, delay = f"sandbox {sandbox} runs, but {error}", REDIAL_SECONDS
                    is_closed = isinstance(error, PortClosed)
                    if is_closed and _is_preview(exchange):
                        problem = E2B_PORT_CLOSED
                if not exchange.upload.is_intact:
                    raise Refusal(502, problem, sandboxId=sandbox, port=address.port)
                if self._routes.get(sandbox) is not route:
                    continue
            if is_paused and route and route.auto_resume and exchange.may_wake:
                await self._hold(exchange, route, began_at + self._wake_seconds - time.monotonic())
                give_up_at = time.monotonic() + WOKEN_WAIT_SECONDS
                # If only the agent said "paused", the route is still right, and no newer one need come.
                is_route_right = route.state == State.RUNNING and not wakes
                delay = backoff_seconds(wakes, first=REDIAL_SECONDS, longest=ROUTE_WAIT_SECONDS)
                wakes += 1
                if is_route_right or self._routes.get(sandbox) is not route:
                    continue
            remaining = give_up_at - time.monotonic()
            if remaining <= 0:
                if exchange.is_owners and exchange.may_wake and not (is_paused or is_closed):
                    self.failed.emit(FailedRequest(sandbox=sandbox, problem=problem, lacks_route=not route))
                raise Refusal(502, problem, sandboxId=sandbox, port=address.port)
            await self._routes.wait_for_change(sandbox, min(delay, remaining))

    def on_state_change(self, route: Route) -> None:
        if route.state == State.RUNNING:
            self._waker.forget_failures(route.id)
        elif route.state == State.ENDED:
            self._waker.give_up(route.id)
        elif route.state == State.PAUSED and self._exchanges.with_servers(route.id):
            self._spawn(self._free_from_pause(route))

    async def _carry(self, exchange: Exchange, route: Route, amend: Amend) -> web.StreamResponse:
        exchange.is_sent = True
        try:
            return await self._relay.carry(exchange, route, amend)
        except aiohttp.WSServerHandshakeError as error:
            status = error.status if error.status >= 400 else 502
            raise Refusal(status, f"sandbox {route.id} met the WebSocket with HTTP {error.status}") from None
        except TimeoutError:
            raise Refusal(504, f"sandbox {route.id} did not answer in time") from None
        except (aiohttp.ClientError, OSError) as error:
            latest = self._routes.get(route.id)
            has_moved = latest and (latest.state == State.PAUSED or latest.pod_uid != route.pod_uid)
            if route.auto_resume and has_moved and exchange.request.method in _SAFE_METHODS:
                raise Paused from None
            raise Refusal(502, f"sandbox {route.id} gave no HTTP answer ({type(error).__name__})") from None
        except asyncio.CancelledError:
            if exchange.is_cut and (task := asyncio.current_task()) and not task.uncancel():
                problem = _not_running(route, State.PAUSED)
                raise Refusal(502, problem, sandboxId=route.id, port=exchange.address.port) from None
            raise
        finally:
            exchange.is_sent = False

    async def _hold(self, exchange: Exchange, route: Route, seconds: float) -> None:
        """A cause may quote the sandbox's Pod, so only the owner gets more than its code."""
        try:
            if seconds <= 0:
                raise StillWaking("it was paused again, or its new route has not arrived")
            await self._waker.wake(route, seconds)
        except StillWaking as waiting:
            cause = f": {waiting}" if exchange.is_owners else ""
            problem = f"sandbox {route.id} was not resumed within {self._wake_seconds:g} s{cause}"
            raise Refusal(504, problem, sandboxId=route.id) from None
        except NotWoken as failure:
            if (latest := self._routes.get(route.id)) and latest.state == State.ENDED:
                raise _has_ended(exchange) from None
            cause = f"{failure.code}: {failure}" if exchange.is_owners else failure.code
            problem = f"sandbox {route.id} was not found running, and could not be resumed: {cause}"
            raise Refusal(502, problem, sandboxId=route.id, reason=failure.code) from None

    async def _free_from_pause(self, route: Route) -> None:
        """A frozen server answers nothing, and closes nothing. So it is woken, or its callers are let go."""
        caught = self._exchanges.with_servers(route.id)
        if route.auto_resume and any(each.may_wake and not each.is_endless for each in caught):
            with contextlib.suppress(NotWoken, StillWaking, Refusal):
                await self._waker.wake(route, self._wake_seconds, is_sent=True)
                return
        await asyncio.sleep(ROUTE_WAIT_SECONDS)  # The pause may be called off.
        if (latest := self._routes.get(route.id)) and latest.state == State.PAUSED:
            for exchange in self._exchanges.with_servers(route.id):
                exchange.cut()


def _not_running(route: Route, state: str) -> str:
    if state == State.PAUSED and route.agent:  # The E2B SDKs go by these words.
        return f"sandbox {route.id} was not found running: it is paused"
    return f"sandbox {route.id} is {state}"


def _is_preview(exchange: Exchange) -> bool:
    return exchange.caller is Caller.VIEWER and not exchange.address.is_agents


def _has_ended(exchange: Exchange) -> Refusal:
    sandbox = exchange.address.sandbox
    problem = E2B_NOT_FOUND if _is_preview(exchange) else f"sandbox {sandbox} was not found: it has ended"
    return Refusal(502, problem, sandboxId=sandbox)
