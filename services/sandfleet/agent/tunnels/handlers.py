"""The routes /tunnel and /forward, which `sandfleet.envd.tunnel` describes."""

import asyncio
import resource
import socket
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from sandfleet.agent.auth import Authenticator
from sandfleet.agent.http.errors import Failure, invalid
from sandfleet.agent.system.trust import TRUST
from sandfleet.agent.tunnels import pipe, ports
from sandfleet.agent.tunnels.forward import forward
from sandfleet.egress.pod import PORTS as FIREWALL_PORTS
from sandfleet.envd import tunnel
from sandfleet.envd.shared_network import may_be_the_machines, wildcard_problem

MAX_TUNNELS = 512
MAX_FORWARDS = 128  # Each is also one of the agent's calls in progress.


class TunnelHandlers:
    """Viewers, the owner and forwards are counted apart, and together leave open files for commands."""

    def __init__(self, auth: Authenticator, *, own_loopback: bool) -> None:
        self._auth = auth
        self._loopback = ports.LOOPBACK if own_loopback else ()
        self._open: Counter[str] = Counter()
        open_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._affordable = open_files // 10 if open_files > 0 else MAX_TUNNELS

    def routes(self) -> list[web.RouteDef]:
        return [web.get(tunnel.TUNNEL_PATH, self._tunnel), web.get(tunnel.FORWARD_PATH, self._forward)]

    async def _tunnel(self, request: web.Request) -> web.StreamResponse:
        self._auth.admit_gateway(request)
        if request.headers.get("Upgrade") != tunnel.PROTOCOL:
            raise invalid(f"{tunnel.TUNNEL_PATH} needs the header Upgrade: {tunnel.PROTOCOL}")
        kind = "viewers' connections" if request.query.get("viewer") == "true" else "connections"
        loopback = self._loopback if request.query.get("loopback") == "true" else ()
        async with self._connected(request, loopback, kind, MAX_TUNNELS) as (server, is_on_loopback):
            lines = ["HTTP/1.1 101 Switching Protocols", "Connection: Upgrade", f"Upgrade: {tunnel.PROTOCOL}"]
            if is_on_loopback:
                lines.append(f"{tunnel.LOOPBACK_HEADER}: true")
            await pipe.join(_transport(request), server, "\r\n".join([*lines, "", ""]).encode())

    async def _forward(self, request: web.Request) -> web.StreamResponse:
        async with self._connected(request, self._loopback, "forwards", MAX_FORWARDS) as (server, _):
            # Last, so that a plain request can learn why a handshake was refused.
            if not web.WebSocketResponse().can_prepare(request).ok:
                raise invalid(f"{tunnel.FORWARD_PATH} is a WebSocket")
            return await forward(request, server)

    @asynccontextmanager
    async def _connected(
        self, request: web.Request, loopback: tuple[str, ...], kind: str, limit: int
    ) -> AsyncIterator[tuple[socket.socket, bool]]:
        """Yields the connection, and whether the server listens on loopback alone."""
        port = _port(request.query.get("port", ""))
        pod_address, own_port, *_ = _transport(request).get_extra_info("sockname")
        if port == own_port or (TRUST and port in FIREWALL_PORTS):
            raise ports.not_open(port)
        if self._open[kind] >= min(limit, self._affordable):
            raise Failure("resource_exhausted", f"{self._open[kind]} {kind} are open, which is the limit")
        self._open[kind] += 1
        try:
            server, host = await ports.connect((pod_address, *loopback), port)
            with server:
                if not self._loopback and may_be_the_machines(pod_address, port):
                    raise Failure("unavailable", wildcard_problem(port), status=409)
                yield server, host != pod_address
        finally:
            self._open[kind] -= 1


def _transport(request: web.Request) -> asyncio.Transport:
    if request.transport is None:
        raise ConnectionResetError
    return request.transport


def _port(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) <= 5 and 0 < int(text) < 65536):
        raise invalid("port must be a number from 1 to 65535")
    return int(text)
