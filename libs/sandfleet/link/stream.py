"""Joins one stream of a link to one TCP connection."""

import asyncio
import socket
import time
from typing import Protocol, cast

from sandfleet.link import sockets
from sandfleet.link.limits import FIRST_WINDOW, MAX_DATA_BYTES, Budget, Pace

# Each read is framed before the next begins, so all streams share this.
_READ_BUFFER = memoryview(bytearray(MAX_DATA_BYTES))


class Carrier(Protocol):
    """What a stream needs of its link."""

    budget: Budget

    def room_for(self, stream: "Stream") -> int: ...
    def send_data(self, stream: "Stream", data: memoryview) -> bool: ...
    def send_end(self, stream: "Stream") -> None: ...
    def send_window(self, stream: "Stream", increment: int) -> None: ...
    def send_reset(self, stream: "Stream") -> None: ...
    def forget(self, stream: "Stream") -> None: ...


class Stream(asyncio.BufferedProtocol):
    """It reads no more than the peer's window allows, and opens its own only for what the socket has taken.

    So a slow reader slows its own writer, and nobody else.
    """

    def __init__(self, link: Carrier, stream_id: int, target: str) -> None:
        self.id = stream_id
        self.target = target
        self.closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._link = link
        self._transport: asyncio.Transport | None = None
        self._backlog = bytearray()
        self._is_writable = False
        self._is_reading = True
        self._window = FIRST_WINDOW
        self._pace = Pace()
        self._to_credit = 0
        self._has_sent_end = False
        self._has_received_end = False
        self._is_reset = False

    async def attach(self, connection: socket.socket) -> None:
        """Takes the socket over, and returns when it has been closed."""
        try:
            await asyncio.get_running_loop().create_connection(lambda: self, sock=connection)
            await asyncio.shield(self.closed)
        except OSError:
            connection.close()
        finally:
            self.abort()

    def abort(self) -> None:
        """Resets both the stream and the connection, unless they have ended in order."""
        if not (self._is_reset or self._is_complete):
            self._link.send_reset(self)
            self.receive_reset()

    def receive_data(self, data: bytes, window_bytes: int) -> None:
        self._to_credit += window_bytes
        self._pace.count(window_bytes, time.monotonic())
        if not self._is_writable:
            self._backlog += data
        elif self._transport and not self._transport.is_closing():
            self._transport.write(data)
            self._credit()

    def receive_end(self) -> None:
        self._has_received_end = True
        self._pass_on()

    def receive_reset(self) -> None:
        if not self._is_complete:
            self._is_reset = True
            self._pass_on()
            if not self._transport:
                self._release()

    def resume(self) -> None:
        """For when the peer or the link may have room again."""
        if self._is_reading or self._has_sent_end or not self._transport or self._transport.is_closing():
            return
        if self._link.room_for(self):
            self._is_reading = True
            self._transport.resume_reading()

    def check(self) -> None:
        if not self._is_reading and self._transport and sockets.has_failed(self._transport):
            self.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(0)
        sockets.reset_on_close(self._transport)
        self._is_writable = True
        self._pass_on()

    def get_buffer(self, sizehint: int) -> memoryview:
        return _READ_BUFFER[: self._link.room_for(self) or 1]

    def buffer_updated(self, nbytes: int) -> None:
        assert self._transport
        if not self._link.send_data(self, _READ_BUFFER[:nbytes]) and not self._transport.is_closing():
            self._is_reading = False
            self._transport.pause_reading()

    def eof_received(self) -> bool:
        self._is_reading = False
        self._link.send_end(self)
        self._has_sent_end = True
        if self._is_complete and self._transport:
            sockets.finish(self._transport)
        return True

    def pause_writing(self) -> None:
        self._is_writable = False

    def resume_writing(self) -> None:
        asyncio.get_running_loop().call_soon(self._catch_up)  # The transport is in the middle of a write.

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        self.abort()
        self._release()

    @property
    def _is_complete(self) -> bool:
        return self._has_sent_end and self._has_received_end and not self._is_reset

    def _catch_up(self) -> None:
        if self._transport and not self._transport.get_write_buffer_size():
            self._is_writable = True
            self._pass_on()

    def _pass_on(self) -> None:
        """Hands the socket all that has come: the data, and then its end or the reset."""
        if not self._transport or self._transport.is_closing():
            return
        if self._backlog:
            backlog, self._backlog = self._backlog, bytearray()
            self._transport.write(backlog)
        if self._is_reset:
            sockets.reset(self._transport)
        elif self._is_complete:
            sockets.finish(self._transport)
        elif self._has_received_end:
            sockets.end_writing(self._transport)
        else:
            self._credit()

    def _credit(self) -> None:
        is_open = not (self._has_received_end or self._is_reset)
        if is_open and self._is_writable and self._to_credit >= self._window // 4:
            growth = self._link.budget.grow(self._window, self._pace.recent_bytes)
            self._window += growth
            increment, self._to_credit = self._to_credit + growth, 0
            self._link.send_window(self, increment)

    def _release(self) -> None:
        if not self.closed.done():
            self.closed.set_result(None)
            self._link.budget.release(self._window)
            self._link.forget(self)
