"""Carries an upgraded connection, SPDY or WebSocket, as plain bytes: exec, attach and port-forward."""

import asyncio
import base64
import contextlib
import ssl
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass

import h11
from aiohttp import web
from yarl import URL

from sandfleet.kube.credentials import Credentials
from sandfleet.kube.refusals import Refusal
from sandfleet.runtime.http.hardening import MAX_HEADER_BYTES
from sandfleet.runtime.http.upstream import CONNECT_SECONDS, Outgoing, send_probes, unreachable
from sandfleet.runtime.tasks import race

HANDSHAKE_SECONDS = 60
CHUNK_BYTES = 64 << 10
MAX_REFUSAL_BYTES = 16 << 10
FLUSH_POLL_SECONDS = 0.02
SWITCHING_PROTOCOLS = 101

_END_OF_HEAD = b"\r\n\r\n"


@dataclass
class Answer:
    """An API server's answer to an offer to upgrade. Only its head has been read."""

    status: int
    head: bytes
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def refusal_body(self) -> bytes:
        """As much as comes in time and is well-formed."""
        parser, body = h11.Connection(h11.CLIENT), b""
        parser.receive_data(self.head)
        with contextlib.suppress(OSError, h11.ProtocolError):
            async with asyncio.timeout(CONNECT_SECONDS):
                while len(body) < MAX_REFUSAL_BYTES:
                    event = parser.next_event()
                    if event is h11.NEED_DATA:
                        parser.receive_data(await self.reader.read(CHUNK_BYTES))
                    elif isinstance(event, h11.Data):
                        body += event.data
                    elif not isinstance(event, h11.Response):
                        break
        return body


def wants_tunnel(request: web.BaseRequest) -> bool:
    """Other offers, such as h2c, are declined by ignoring them."""
    offer = request.headers.get("Upgrade", "").lower()
    return offer.startswith(("websocket", "spdy/")) and not request.body_exists


@contextlib.asynccontextmanager
async def offering(upgrade: str, outgoing: Outgoing, credentials: Credentials) -> AsyncIterator[Answer]:
    """Offers the API server an upgrade to that protocol, on a connection of its own."""
    server = URL(credentials.server)
    with contextlib.ExitStack() as stack:
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                reader, writer = await _connect(server, credentials, outgoing.proxy_headers, stack)
            writer.write(_request_head(outgoing, credentials, server, upgrade))
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                status, head = await _read_head(reader)
        except (OSError, EOFError, asyncio.LimitOverrunError, ValueError) as error:
            raise unreachable(credentials, error) from error
        yield Answer(status, head, reader, writer)


async def splice(request: web.BaseRequest, answer: Answer, idle_seconds: float) -> web.StreamResponse:
    """The response only tells the status: the connection has been used up and closed."""
    from_caller, to_caller = _take_over(request)
    # After a refusal, more bytes from the caller would be a request that nobody has checked.
    is_upgraded = answer.status == SWITCHING_PROTOCOLS

    async def receive(source: asyncio.StreamReader) -> bytes:
        chunk = await source.read(CHUNK_BYTES)
        if not idle.expired():
            idle.reschedule(asyncio.get_running_loop().time() + idle_seconds)
        return chunk

    async def to_the_caller() -> None:
        with contextlib.suppress(OSError):
            while (chunk := await receive(answer.reader)) and not to_caller.is_closing():
                to_caller.write(chunk)
                await to_caller.drain()
        await _until_delivered(to_caller)

    async def to_the_server() -> None:
        while (chunk := await receive(from_caller)) and is_upgraded:
            # A server that has finished may have sent more than the caller has read so far.
            if not answer.writer.is_closing():
                with contextlib.suppress(OSError):
                    answer.writer.write(chunk)
                    await answer.writer.drain()

    with contextlib.closing(to_caller), contextlib.suppress(OSError):
        to_caller.write(
            answer.head if is_upgraded else answer.head[:-2] + b"Connection: close" + _END_OF_HEAD
        )
        async with asyncio.timeout(idle_seconds) as idle:
            await race(to_the_caller(), to_the_server())
    return web.Response(status=answer.status)


async def _connect(
    server: URL, credentials: Credentials, proxy_headers: dict[str, str], stack: contextlib.ExitStack
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    proxy = URL(credentials.proxy) if credentials.proxy else None
    first = proxy or server
    proxy_tls = ssl.create_default_context() if proxy and proxy.scheme == "https" else None
    reader, writer = await asyncio.open_connection(
        first.raw_host, first.port, ssl=proxy_tls, limit=MAX_HEADER_BYTES
    )
    stack.callback(_hang_up, writer)
    send_probes(writer.get_extra_info("socket"))
    if proxy:
        writer.write(_connect_head(server, proxy, proxy_headers))
        status, head = await _read_head(reader)
        if status != 200:
            line = head.partition(b"\r\n")[0].partition(b" ")[2]
            raise ConnectionError(f"it answers {line.decode(errors='replace')}")
    if server.scheme == "https":
        await writer.start_tls(credentials.tls, server_hostname=credentials.server_name or server.raw_host)
    return reader, writer


def _hang_up(writer: asyncio.StreamWriter) -> None:
    """Closing alone would wait for ever for a server that does not read."""
    writer.close()
    asyncio.get_running_loop().call_later(CONNECT_SECONDS, writer.transport.abort)


async def _read_head(reader: asyncio.StreamReader) -> tuple[int, bytes]:
    head = await reader.readuntil(_END_OF_HEAD)
    return int(head.partition(b" ")[2][:3]), head


def _connect_head(server: URL, proxy: URL, headers: dict[str, str]) -> bytes:
    target = f"{server.host_subcomponent}:{server.port}"
    lines = [f"CONNECT {target} HTTP/1.1", f"Host: {target}", *map(": ".join, headers.items())]
    if proxy.user or proxy.password:
        login = base64.b64encode(f"{proxy.user or ''}:{proxy.password or ''}".encode()).decode()
        lines.append(f"Proxy-Authorization: Basic {login}")
    return "\r\n".join(lines).encode() + _END_OF_HEAD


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


async def _until_delivered(writer: asyncio.StreamWriter) -> None:
    """A ping that arrives after closing resets the connection, which drops all that is still unsent."""
    if sys.platform != "linux":
        return
    import fcntl
    import termios

    def is_waiting() -> bool:
        descriptor = writer.get_extra_info("socket").fileno()
        return any(fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)))

    # Twice in a row, because the event loop refills the kernel's queue only once that has room.
    times_empty = 0
    while times_empty < 2:
        await asyncio.sleep(FLUSH_POLL_SECONDS)
        if writer.is_closing():
            return
        times_empty = 0 if is_waiting() else times_empty + 1
