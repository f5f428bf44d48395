"""Carries a TCP connection over a WebSocket. Each direction ends by itself."""

import asyncio
import socket
from contextlib import suppress

from aiohttp import WSMsgType, web

from sandfleet.envd.tunnel import END_OF_STREAM

CHUNK_BYTES = 64 * 2**10
MAX_MESSAGE_BYTES = 2**20


async def forward(request: web.Request, server: socket.socket) -> web.WebSocketResponse:
    caller = web.WebSocketResponse(compress=False, max_msg_size=MAX_MESSAGE_BYTES)
    await caller.prepare(request)
    has_all_input = asyncio.Event()
    answering = asyncio.create_task(_to_caller(server, caller, has_all_input))
    try:
        with suppress(OSError):  # A server may answer and close before it has read everything.
            await _to_server(caller, server, has_all_input)
        if not caller.closed:
            has_all_input.set()
            await answering
    finally:
        answering.cancel()
        await asyncio.wait([answering])  # The loop must let go of the socket before it is closed.
    return caller


async def _to_server(caller: web.WebSocketResponse, server: socket.socket, ended: asyncio.Event) -> None:
    async for message in caller:
        if message.type is WSMsgType.BINARY:
            await asyncio.get_running_loop().sock_sendall(server, message.data)
        elif message.data == END_OF_STREAM:
            server.shutdown(socket.SHUT_WR)
            ended.set()


async def _to_caller(
    server: socket.socket, caller: web.WebSocketResponse, has_all_input: asyncio.Event
) -> None:
    with suppress(OSError):  # A close that no END_OF_STREAM came before tells the caller of a break.
        while chunk := await asyncio.get_running_loop().sock_recv(server, CHUNK_BYTES):
            await caller.send_bytes(chunk)
        await caller.send_str(END_OF_STREAM)
        await has_all_input.wait()
    await caller.close()
