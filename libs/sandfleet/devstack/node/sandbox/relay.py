"""Carries TCP connections between a sandbox's network and the machine's."""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from functools import partial

RELAY_BYTES = 256 * 2**10

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
Dial = Callable[[], Awaitable[Streams]]


@asynccontextmanager
async def relaying(routes: Mapping[socket.socket, Dial], max_connections: int) -> AsyncIterator[None]:
    """From each of these bound sockets to what its function dials."""
    relays: set[asyncio.Task[None]] = set()

    async def relay(dial: Dial, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError):
            from_server, to_server = await dial()
            with closing(to_server):
                await asyncio.gather(_copy(reader, to_server), _copy(from_server, writer))

    def accept(dial: Dial, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(relays) >= max_connections:
            writer.close()
            return
        relays.add(task := asyncio.create_task(relay(dial, reader, writer)))
        task.add_done_callback(relays.discard)

    def end_relays() -> None:
        """One whose server keeps its side open would outlive the Pod, and hold the Pod's network."""
        for task in relays:
            task.cancel()

    async with AsyncExitStack() as servers:
        servers.callback(end_relays)
        for listener, dial in routes.items():
            server = await asyncio.start_server(partial(accept, dial), sock=listener, backlog=max_connections)
            servers.callback(server.close)
        yield


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while chunk := await reader.read(RELAY_BYTES):
            writer.write(chunk)
            await writer.drain()
        writer.write_eof()
    except (OSError, RuntimeError):  # uvloop raises the second for a connection that is closed.
        writer.transport.abort()
