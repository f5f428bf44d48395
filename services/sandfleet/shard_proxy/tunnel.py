"""Carries an upgraded connection, SPDY or WebSocket, as plain bytes: exec, attach and port-forward."""

import asyncio
import contextlib

from aiohttp import web
from yarl import URL

from sandfleet.kube.credentials import Credentials
from sandfleet.kube.refusals import Refusal
from sandfleet.runtime.http.hardening import MAX_HEADER_BYTES
from sandfleet.runtime.tasks import race
from sandfleet.shard_proxy.upstream import CONNECT_SECONDS, Outgoing, unreachable

HANDSHAKE_SECONDS = 60
CHUNK_BYTES = 64 << 10
SWITCHING_PROTOCOLS = 101

_END_OF_HEAD = b"\r\n\r\n"


def wants_tunnel(request: web.BaseRequest) -> bool:
    """Other offers, such as h2c, are declined by ignoring them."""
    offer = request.headers.get("Upgrade", "").lower()
    return offer.startswith(("websocket", "spdy/")) and not request.body_exists


async def tunnel(
    request: web.BaseRequest, outgoing: Outgoing, credentials: Credentials, idle_seconds: float
) -> web.StreamResponse:
    """The response only tells the status: the connection has been used up and closed."""
    if credentials.proxy:
        raise Refusal(
            501, "exec, attach and port-forward cannot go through the kubeconfig's proxy-url or HTTPS_PROXY"
        )
    server = URL(credentials.server)
    is_secure = server.scheme == "https"
    with contextlib.ExitStack() as stack:
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                from_server, to_server = await asyncio.open_connection(
                    server.host,
                    server.port,
                    ssl=credentials.tls if is_secure else None,
                    server_hostname=credentials.server_name if is_secure else None,
                    limit=MAX_HEADER_BYTES,
                )
            stack.callback(to_server.close)
            to_server.write(_request_head(outgoing, credentials, server, request.headers["Upgrade"]))
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                head = await from_server.readuntil(_END_OF_HEAD)
            status = int(head.partition(b" ")[2][:3])
        except (OSError, EOFError, asyncio.LimitOverrunError, ValueError) as error:
            raise unreachable(credentials, error) from error
        from_caller, to_caller = _take_over(request)
        stack.callback(to_caller.close)
        # After a refusal, more bytes from the caller would be a request that nobody has narrowed.
        is_upgraded = status == SWITCHING_PROTOCOLS
        to_caller.write(head if is_upgraded else head[:-2] + b"Connection: close" + _END_OF_HEAD)
        with contextlib.suppress(OSError):
            async with asyncio.timeout(idle_seconds) as idle:
                await race(
                    _pump(from_server, to_caller, idle, idle_seconds),
                    _pump(from_caller, to_server if is_upgraded else None, idle, idle_seconds),
                )
    return web.Response(status=status)


def _request_head(outgoing: Outgoing, credentials: Credentials, server: URL, upgrade: str) -> bytes:
    headers = outgoing.headers_with(credentials)
    headers.update(Host=server.raw_authority, Connection="Upgrade", Upgrade=upgrade)
    lines = [f"{outgoing.method} {server.raw_path.rstrip('/')}{outgoing.target} HTTP/1.1"]
    lines += [f"{name}: {value}" for name, value in headers.items()]
    return "\r\n".join(lines).encode(errors="surrogateescape") + _END_OF_HEAD


class _TakenOver(asyncio.StreamReaderProtocol):
    def __init__(self, reader: asyncio.StreamReader, former: asyncio.BaseProtocol) -> None:
        super().__init__(reader)
        self._former = former

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._former.connection_lost(exc)  # Or the HTTP server would keep its record for ever.


def _take_over(request: web.BaseRequest) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """aiohttp has no way to hand over a connection for a protocol that it does not know."""
    transport = request.transport
    if transport is None:
        raise Refusal(400, "the caller has gone")
    reader = asyncio.StreamReader(CHUNK_BYTES)
    protocol = _TakenOver(reader, transport.get_protocol())
    transport.set_protocol(protocol)
    protocol.connection_made(transport)
    return reader, asyncio.StreamWriter(transport, protocol, reader, asyncio.get_running_loop())


async def _pump(
    source: asyncio.StreamReader, sink: asyncio.StreamWriter | None, idle: asyncio.Timeout, seconds: float
) -> None:
    while (chunk := await source.read(CHUNK_BYTES)) and sink and not sink.is_closing() and not idle.expired():
        idle.reschedule(asyncio.get_running_loop().time() + seconds)
        sink.write(chunk)
        await sink.drain()
