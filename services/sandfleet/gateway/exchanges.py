"""The admitted requests that are in progress, and what a revocation or a pause does to them."""

import asyncio
import time
from collections.abc import Iterator

from aiohttp import web

from sandfleet.envd.waking import PASSIVE_HEADER
from sandfleet.gateway.address import Address, Refusal
from sandfleet.gateway.admission import Caller, signed_url_in
from sandfleet.gateway.upload import Upload


class Exchange:
    """One admitted request or WebSocket."""

    __slots__ = (
        "_task",
        "address",
        "caller",
        "is_answered",
        "is_cut",
        "is_endless",
        "is_owners",
        "is_sent",
        "request",
        "upload",
    )

    def __init__(self, request: web.BaseRequest, address: Address, caller: Caller) -> None:
        self.request = request
        self.address = address
        self.caller = caller
        self.is_owners = caller is Caller.OWNER
        self.upload = Upload(request)
        self.is_sent = False
        """It is with the relay, and not waiting for a route or a resume."""
        self.is_answered = False
        self.is_endless = False
        """A WebSocket, or an answer that states no length."""
        self.is_cut = False
        self._task = asyncio.current_task()

    @property
    def may_wake(self) -> bool:
        if self.request.headers.get(PASSIVE_HEADER) == "true":
            return False
        # An expiry is otherwise the agent's to check, which would take a resume.
        signed = self.caller is Caller.SIGNER and signed_url_in(self.request, self.address.first_segment)
        return not (signed and signed.is_expired(time.time()))

    def cut(self) -> None:
        """Cancels its handler, which can still refuse it if the answer has not begun."""
        if self.is_answered:
            self.disconnect()
        elif self._task and not self.is_cut:
            self.is_cut = True
            self._task.cancel()

    def disconnect(self) -> None:
        if transport := self.request.transport:
            transport.abort()


class Exchanges:
    """An owner's are counted apart, so that a preview's viewers cannot lock it out."""

    def __init__(self, max_per_sandbox: int) -> None:
        self._max_per_sandbox = max_per_sandbox
        self._open: dict[tuple[str, bool], set[Exchange]] = {}

    def add(self, exchange: Exchange) -> None:
        sandbox = exchange.address.sandbox
        alike = self._open.setdefault((sandbox, exchange.is_owners), set())
        if len(alike) >= self._max_per_sandbox:
            raise Refusal(429, f"sandbox {sandbox} has {len(alike)} requests in progress already")
        alike.add(exchange)

    def remove(self, exchange: Exchange) -> None:
        key = (exchange.address.sandbox, exchange.is_owners)
        alike = self._open[key]
        alike.remove(exchange)
        if not alike:
            del self._open[key]

    def has_owners(self, sandbox: str) -> bool:
        return (sandbox, True) in self._open

    def with_servers(self, sandbox: str) -> list[Exchange]:
        """Those that wait for a process of the sandbox's own. A pause stops those, but not the agent."""
        return [each for each in self._of(sandbox) if each.is_sent and not each.address.is_agents]

    def disconnect(self, sandbox: str) -> None:
        """For a revocation. A terminal or a WebSocket could keep its connection for ever."""
        for exchange in self._of(sandbox):
            exchange.disconnect()

    def _of(self, sandbox: str) -> Iterator[Exchange]:
        for is_owners in (True, False):
            yield from self._open.get((sandbox, is_owners), ())
