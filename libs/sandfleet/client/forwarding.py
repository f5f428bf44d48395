"""Carries TCP connections from a port of this machine to one in a sandbox, each over its own WebSocket."""

import asyncio
import contextlib
import logging
import os
import socket
import struct
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Annotated, TypedDict

import aiohttp

from sandfleet.client.agent_link import AgentLink, Http
from sandfleet.client.claiming import ClaimedSandbox, check_port
from sandfleet.client.options import check_known
from sandfleet.envd.identity import Identity
from sandfleet.envd.pod import AGENT_PORT
from sandfleet.envd.tunnel import END_OF_STREAM, FORWARD_PATH
from sandfleet.messages.errors import Code, SandfleetError

CHUNK_BYTES = 64 << 10
KEEPALIVE_SECONDS = 30
MAX_CONNECTIONS = 128  # The agent's limit.

OnError = Callable[[SandfleetError], object]

log = logging.getLogger("sandfleet")


class ForwardOptions(TypedDict, total=False):
    local_port: Annotated[int | None, "The port to listen on. By default a free one."]
    address: Annotated[str | None, "The address to listen on. By default 127.0.0.1."]
    on_error: Annotated[
        OnError | None, "Gets the error of each connection that fails. By default a log does."
    ]


@dataclass(frozen=True)
class PortForward:
    """Connections to `address` and `local_port` reach `port` in the sandbox."""

    address: str
    local_port: int
    port: int


@contextlib.asynccontextmanager
async def forwarding(
    http: Http, sandbox: ClaimedSandbox, port: int, options: ForwardOptions
) -> AsyncIterator[PortForward]:
    check_known(options, ForwardOptions)
    address, local_port = options.get("address") or "127.0.0.1", options.get("local_port") or 0
    check_port(port)
    check_port(local_port, lowest=0)
    forwarder = _Forwarder(http, sandbox, port, options.get("on_error") or _log)
    await forwarder.check()
    try:
        server = await asyncio.start_server(forwarder.accept, address, local_port)
    except (OSError, ValueError) as error:
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number) if number > 0 else error
        raise SandfleetError(
            Code.INVALID, f"cannot listen on {address!r}, port {local_port}: {cause}"
        ) from None
    try:
        listening_on, local_port, *_ = server.sockets[0].getsockname()
        yield PortForward(listening_on, local_port, port)
    finally:
        server.close()
        await forwarder.close()


class _Forwarder:
    def __init__(self, http: Http, sandbox: ClaimedSandbox, port: int, on_error: OnError) -> None:
        self._http = http
        self._sandbox = sandbox
        self._agent = AgentLink(http, sandbox)
        self._port = port
        self._path = f"{FORWARD_PATH}?port={port}"
        self._on_error = on_error
        self._connections: set[asyncio.Task[None]] = set()

    async def check(self) -> None:
        """The port itself may open later."""
        if self._port == AGENT_PORT:
            raise SandfleetError(Code.INVALID, f"{AGENT_PORT} is the agent's port, which cannot be forwarded")
        async with self._agent.request("GET", "/health") as answer:
            identity = Identity.from_headers(answer.headers)
        if not (identity and identity.tunnels):
            problem = f"the agent of sandbox {self._sandbox.id} is too old to forward ports"
            raise SandfleetError(Code.WRONG_STATE, f"{problem}: give its pool a newer image")

    def accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._connections.add(task := asyncio.create_task(self._serve(reader, writer)))
        task.add_done_callback(self._connections.discard)

    async def close(self) -> None:
        for task in self._connections:
            task.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        is_whole = False
        try:
            async with await self._open() as remote:
                is_whole = await _carry(reader, writer, remote)
            if not is_whole:
                where = f"port {self._port} of sandbox {self._sandbox.id}"
                raise SandfleetError(Code.UNAVAILABLE, f"the connection to {where} broke")
        except SandfleetError as error:
            self._on_error(error)
        except OSError:
            pass  # The local program has gone, which it knows.
        finally:
            if is_whole:
                writer.close()
            else:
                _reset(writer)

    async def _open(self) -> aiohttp.ClientWebSocketResponse:
        if len(self._connections) > MAX_CONNECTIONS:
            raise SandfleetError(
                Code.OVERLOADED, f"{MAX_CONNECTIONS} connections are open, which is the limit"
            )
        sandbox = self._sandbox
        try:
            return await self._http.session.ws_connect(
                sandbox.url_for(AGENT_PORT, self._path), headers=sandbox.headers
            )
        except (aiohttp.ClientError, OSError) as error:
            # A refused handshake has no body, so a plain request fetches the reason.
            try:
                await self._agent.fetch("GET", self._path)
            except SandfleetError as reason:
                if reason.code != Code.INVALID:
                    raise reason from None
            raise SandfleetError(
                Code.UNAVAILABLE, f"cannot open a WebSocket to sandbox {sandbox.id}: {error}"
            ) from None


async def _carry(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, remote: aiohttp.ClientWebSocketResponse
) -> bool:
    """Returns whether the server's bytes came to their end. Raises `OSError` for the local connection."""
    sending = asyncio.create_task(_send(reader, remote))
    has_ended = False
    try:
        async for message in remote:
            if message.type is aiohttp.WSMsgType.BINARY:
                writer.write(message.data)
                await writer.drain()
            elif message.data == END_OF_STREAM:
                has_ended = True
                writer.write_eof()
        if error := reader.exception():
            raise error
        return has_ended
    finally:
        sending.cancel()


async def _send(reader: asyncio.StreamReader, remote: aiohttp.ClientWebSocketResponse) -> None:
    try:
        while True:
            try:
                async with asyncio.timeout(KEEPALIVE_SECONDS):
                    chunk = await reader.read(CHUNK_BYTES)
            except TimeoutError:
                if reader.exception():
                    raise
                await remote.pong()  # For load balancers. Unlike a ping, it needs no answer from a busy peer.
                continue
            if not chunk:
                await remote.send_str(END_OF_STREAM)
                return
            await remote.send_bytes(chunk)
    except (OSError, aiohttp.ClientError):
        if (
            reader.exception()
        ):  # Otherwise the WebSocket has ended, and its last messages are still to be read.
            await remote.close()


def _reset(writer: asyncio.StreamWriter) -> None:
    """A plain close would pass for the end of the server's bytes."""
    with contextlib.suppress(OSError):
        linger = struct.pack("ii", 1, 0)
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
    writer.transport.abort()


def _log(error: SandfleetError) -> None:
    log.warning("A forwarded connection failed: %s", error)
