"""Connections to Pods that run the agent. Addresses get reused, so each new one is checked before use."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

import aiohttp
import structlog
from aiohttp.connector import Connection

from sandfleet.bus import Bus, BusError
from sandfleet.envd.caller import AgentError, connect
from sandfleet.envd.pod import AGENT_PORT
from sandfleet.gateway.address import Refusal
from sandfleet.messages import subjects
from sandfleet.messages.internal import InitNeed, Route
from sandfleet.messages.replies import Reply

INIT_SECONDS = 10

_ROUTE: ContextVar[Route | None] = ContextVar("route", default=None)

log = structlog.get_logger()


class NotThere(Exception):
    """Nothing was sent, and a moment later or a newer route may do."""


@contextlib.contextmanager
def dialing(route: Route) -> Iterator[None]:
    """aiohttp has no way to pass a request's own data to its connector."""
    before = _ROUTE.set(route)
    try:
        yield
    finally:
        _ROUTE.reset(before)


class CheckingConnector(aiohttp.TCPConnector):
    """The check follows the connecting: if the route's Pod has the address then, no other can answer."""

    def __init__(self, bus: Bus, keepalive_seconds: float) -> None:
        super().__init__(limit=0, keepalive_timeout=keepalive_seconds)
        self._bus = bus
        self._pod_uids: WeakKeyDictionary[object, str | None] = WeakKeyDictionary()

    async def connect(self, req: aiohttp.ClientRequest, *args: Any, **options: Any) -> Connection:
        connection, route = await super().connect(req, *args, **options), _ROUTE.get()
        if route and route.agent and self._pod_uids.get(connection.protocol, "") != route.pod_uid:
            try:
                await self._check(route, needs_init=req.port == AGENT_PORT)
                if connection.closed:
                    raise NotThere("its agent has restarted")
            except BaseException:
                connection.close()
                raise
            self._pod_uids[connection.protocol] = route.pod_uid
        return connection

    async def _check(self, route: Route, *, needs_init: bool) -> None:
        if not await _is_initialised(route) and needs_init:
            problem = await self._ask_for_init(route.id)
            if not await _is_initialised(route):
                raise NotThere(f"its agent is not initialised: {problem}")

    async def _ask_for_init(self, sandbox: str) -> str:
        """Returns why it may still not be."""
        try:
            need = InitNeed(sandbox=sandbox).encode()
            answer = await self._bus.request(subjects.INIT, need, timeout=INIT_SECONDS)
        except BusError:
            return "no claimer has done that in time"
        error = Reply.model_validate_json(answer).error
        if error and not error.retryable:
            raise Refusal(502, f"the agent of sandbox {sandbox} is not initialised: {error.message}")
        return error.message if error else "it has restarted again"


async def _is_initialised(route: Route) -> bool:
    try:
        async with connect(route.ip or "", route.pod_uid or "") as agent:
            return agent.identity.initialised
    except AgentError as error:
        # Not for the caller, who may be a preview's viewer: it can name another Pod, or quote its answer.
        log.info("an agent does not answer", sandbox=route.id, error=str(error))
        raise NotThere("its own agent does not answer at its address") from None
