"""Joins a caller's connection to one with the replica that has the link."""

import asyncio
import socket
from typing import cast

from sandfleet.link import sockets

CHECK_SECONDS = 2
_READ_BUFFER = memoryview(bytearray(128 << 10))


class _Side(asyncio.BufferedProtocol):
    """It is read only while the other side has nothing left to write."""

    def __init__(self) -> None:
        self.other = self
        self.transport: asyncio.Transport | None = None
        self.closed = asyncio.get_running_loop().create_future()
        self.has_ended = False
        self.is_paused = False
        self.early = b""
        """What the other side has read before this one had its transport."""

    @property
    def open_transport(self) -> asyncio.Transport | None:
        return None if not self.transport or self.transport.is_closing() else self.transport

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(0)
        sockets.reset_on_close(self.transport)
        if self.early:
            self.transport.write(self.early)
            self.early = b""
        if self.other.closed.done():
            sockets.reset(self.transport)
        elif self.other.has_ended:
            sockets.end_writing(self.transport)
        elif not self.transport.get_write_buffer_size():
            self.resume_writing()

    def get_buffer(self, sizehint: int) -> memoryview:
        return _READ_BUFFER

    def buffer_updated(self, nbytes: int) -> None:
        data = bytes(_READ_BUFFER[:nbytes])
        if not self.other.transport:
            self.other.early += data
            self.other.pause_writing()
        elif transport := self.other.open_transport:
            transport.write(data)

    def eof_received(self) -> bool:
        self.has_ended = True
        if self.other.has_ended:
            for transport in filter(None, (self.transport, self.other.transport)):
                sockets.finish(transport)
        elif self.other.transport:
            sockets.end_writing(self.other.transport)
        return True

    def pause_writing(self) -> None:
        if not self.other.has_ended and (transport := self.other.open_transport):
            self.other.is_paused = True
            transport.pause_reading()

    def resume_writing(self) -> None:
        if self.other.is_paused and (transport := self.other.open_transport):
            self.other.is_paused = False
            transport.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set_result(None)
        if self.other.transport:
            sockets.reset(self.other.transport)

    def check(self) -> None:
        if (self.has_ended or self.is_paused) and self.transport and sockets.has_failed(self.transport):
            self.transport.abort()


async def splice(one: socket.socket, other: socket.socket) -> None:
    """Takes both over, and returns when they are closed. An end or a reset of either passes to the other."""
    loop, first, second = asyncio.get_running_loop(), _Side(), _Side()
    first.other, second.other = second, first
    try:
        await loop.create_connection(lambda: first, sock=one)
        await loop.create_connection(lambda: second, sock=other)
        while (await asyncio.wait([first.closed, second.closed], timeout=CHECK_SECONDS))[1]:
            first.check()
            second.check()
    finally:
        for side, connection in ((first, one), (second, other)):
            if side.transport:
                sockets.reset(side.transport)
            else:
                connection.close()
