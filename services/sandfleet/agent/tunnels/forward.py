"""Carries a TCP connection over a WebSocket. Each direction ends by itself."""

import asyncio
import socket
from contextlib import suppress

from aiohttp import WSCloseCode, WSMsgType, web

from sandfleet.envd.tunnel import END_OF_STREAM

CHUNK_BYTES = 64 * 2**10
MAX_MESSAGE_BYTES = 2**20


async def forward(request: web.Request, server: socket.socket) -> web.WebSocketResponse:
    caller = web.WebSocketResponse(compress=False, max_msg_size=MAX_MESSAGE_BYTES)
    await caller.prepare(request)
    answering = asyncio.create_task(_to_caller(server, caller))
    try:
        await _to_server(caller, server)
        if not caller.closed:
            await answering  # A server may answer and close before it has read everything.
    finally:
        answering.cancel()
        await asyncio.wait([answering])  # The loop must let go of the socket before it is closed.
    return caller


async def _to_server(caller: web.WebSocketResponse, server: socket.socket) -> None:
    """Returns when the caller has closed, or the server takes no more."""
    with suppress(OSError):
        async for message in caller:
            if message.type is WSMsgType.BINARY:
                await asyncio.get_running_loop().sock_sendall(server, message.data)
            elif message.data == END_OF_STREAM:
                server.shutdown(socket.SHUT_WR)


async def _to_caller(server: socket.socket, caller: web.WebSocketResponse) -> None:
    try:
        while chunk := await asyncio.get_running_loop().sock_recv(server, CHUNK_BYTES):
            await caller.send_bytes(chunk)
        await caller.send_str(END_OF_STREAM)
    except OSError:
        await caller.close(code=WSCloseCode.GOING_AWAY)
