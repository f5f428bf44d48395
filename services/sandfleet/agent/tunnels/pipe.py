"""Joins two TCP connections. The slower one sets the pace, so little is ever held."""

import asyncio
import socket
from typing import NoReturn, cast

# Every read is passed on before the next, so all connections share one buffer.
_BUFFER = memoryview(bytearray(64 * 2**10))


class _End(asyncio.BufferedProtocol):
    """Writes what its connection receives to the other one."""

    def __init__(self, other: asyncio.Transport) -> None:
        self._other = other

    def get_buffer(self, sizehint: int) -> memoryview:
        return _BUFFER

    def buffer_updated(self, nbytes: int) -> None:
        self._other.write(bytes(_BUFFER[:nbytes]))

    def pause_writing(self) -> None:
        self._other.pause_reading()

    def resume_writing(self) -> None:
        self._other.resume_reading()


class _ServerEnd(_End):
    def __init__(self, caller: asyncio.Transport, greeting: bytes) -> None:
        super().__init__(caller)
        self._greeting = greeting

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        if not self._other.is_closing():
            before = self._other.get_protocol()
            self._other.set_protocol(_CallerEnd(cast("asyncio.Transport", transport), before))
            self._other.write(self._greeting)

    def connection_lost(self, exc: Exception | None) -> None:
        self._other.close()


class _CallerEnd(_End):
    def __init__(self, server: asyncio.Transport, before: asyncio.BaseProtocol) -> None:
        super().__init__(server)
        self._before = before

    def connection_lost(self, exc: Exception | None) -> None:
        self._before.connection_lost(exc)


async def join(caller: asyncio.Transport, server: socket.socket, greeting: bytes) -> NoReturn:
    """Takes `caller` from the HTTP server, which cancels this once that connection has closed."""
    loop = asyncio.get_running_loop()
    transport, _ = await loop.create_connection(lambda: _ServerEnd(caller, greeting), sock=server)
    try:
        while True:
            await loop.create_future()
    finally:
        transport.abort()
        caller.abort()
