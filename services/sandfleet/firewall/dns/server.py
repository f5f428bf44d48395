"""The name server's sockets."""

import asyncio
import socket
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from sandfleet.firewall.context import Context
from sandfleet.firewall.dns.filter import MAX_QUERY_BYTES, Filter
from sandfleet.firewall.dns.resolver import receive_framed
from sandfleet.firewall.sockets import accept

MAX_QUERIES = 256
MAX_CONNECTIONS = 64
IDLE_SECONDS = 10


async def serve(context: Context, sockets: list[socket.socket]) -> None:
    server = _Server(Filter(context))
    await asyncio.gather(
        *(
            server.serve_tcp(each) if each.type == socket.SOCK_STREAM else server.serve_udp(each)
            for each in sockets
        )
    )


class _Server:
    def __init__(self, answers: Filter) -> None:
        self._filter, self._loop = answers, asyncio.get_running_loop()
        self._queries: set[asyncio.Task[None]] = set()
        self._connections: set[asyncio.Task[None]] = set()

    async def serve_udp(self, listener: socket.socket) -> None:
        while True:
            with suppress(OSError):
                query, sender = await self._loop.sock_recvfrom(listener, MAX_QUERY_BYTES)
                if len(self._queries) < MAX_QUERIES:
                    _start(self._answer_datagram(listener, query, sender), self._queries)
            await asyncio.sleep(0)  # A flood must not starve the control port.

    async def _answer_datagram(self, listener: socket.socket, query: bytes, sender: tuple[Any, ...]) -> None:
        if answer := await self._filter.answer(query, over_tcp=False):
            with suppress(OSError):
                listener.sendto(answer, sender)

    async def serve_tcp(self, listener: socket.socket) -> None:
        while True:
            connection = await accept(listener)
            if len(self._connections) < MAX_CONNECTIONS:
                _start(self._answer_connection(connection), self._connections)
            else:
                connection.close()

    async def _answer_connection(self, connection: socket.socket) -> None:
        with connection, suppress(OSError, EOFError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                async with asyncio.timeout(IDLE_SECONDS):
                    answer = await self._filter.answer(await receive_framed(connection), over_tcp=True)
                    if not answer:
                        return
                    await self._loop.sock_sendall(connection, answer)
                await asyncio.sleep(0)


def _start(work: Coroutine[None, None, None], tasks: set[asyncio.Task[None]]) -> None:
    task = asyncio.create_task(work)
    tasks.add(task)
    task.add_done_callback(tasks.discard)
