"""Keeps the dialer's connections for aiohttp, each for the one destination that it was opened to."""

import asyncio
import ssl
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any
from weakref import WeakSet

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.connector import Connection
from multidict import CIMultiDict

from sandfleet.gateway.address import Refusal
from sandfleet.gateway.dialing import Destination, Dialer

# Below the 5 s after which many servers close an idle connection, so that we rarely pick a closing one.
KEEPALIVE_SECONDS = 2
HANDSHAKE_SECONDS = 10

Rewrite = Callable[[CIMultiDict[str]], None] | None

_CURRENT: ContextVar[tuple[Destination, Rewrite]] = ContextVar("destination")


def send_to(destination: Destination, on_loopback: Rewrite) -> str:
    """Directs this task's next request. Returns its URL's host, by which aiohttp tells connections apart.

    `on_loopback` gets the request's headers if the server turns out to listen on loopback alone. aiohttp has
    no way to pass a request's own data to its connector.
    """
    route = destination.route
    address = (route.ip or "").replace(":", "-") + ("-connector" if route.connector else "")
    _CURRENT.set((destination, on_loopback))
    return f"{route.id}.{route.pod_uid}.{address}.{destination.for_viewer:d}{destination.loopback:d}"


class ConnectionPool(aiohttp.BaseConnector):
    def __init__(self, dialer: Dialer) -> None:
        super().__init__(limit=0, keepalive_timeout=KEEPALIVE_SECONDS)
        self._dialer = dialer
        self._on_loopback: WeakSet[ResponseHandler] = WeakSet()
        # Servers in sandboxes sign their own certificates.
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._tls.check_hostname = False
        self._tls.verify_mode = ssl.CERT_NONE

    async def connect(self, req: aiohttp.ClientRequest, *args: Any, **options: Any) -> Connection:
        connection = await super().connect(req, *args, **options)
        _, rewrite = _CURRENT.get()
        if rewrite and connection.protocol in self._on_loopback:
            rewrite(req.headers)
        return connection

    async def _create_connection(self, req: aiohttp.ClientRequest, *_: Any, **__: Any) -> ResponseHandler:
        to = _CURRENT.get()[0]
        dialed, loop = await self._dialer.dial(to), asyncio.get_running_loop()
        tls: dict[str, Any] = {}
        if req.is_ssl():
            tls = {
                "ssl": self._tls,
                "server_hostname": "localhost",
                "ssl_handshake_timeout": HANDSHAKE_SECONDS,
            }
        try:
            protocol = (await loop.create_connection(self._factory, sock=dialed.connection, **tls))[1]
        except OSError as error:
            if not tls:
                raise
            problem = (
                f"port {to.port} is among its httpsPorts, but does not speak TLS ({type(error).__name__})"
            )
            raise Refusal(502, f"sandbox {to.route.id} runs, but {problem}") from None
        if dialed.on_loopback:
            self._on_loopback.add(protocol)
        return protocol
