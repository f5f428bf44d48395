"""Byte streams over non-blocking sockets. A cancelled read loses nothing."""

import asyncio
import socket
import ssl
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import ClassVar

READ_BYTES = 2**17
# TLS is handled a record at a time, because a `MemoryBIO` never gives memory back.
RECORD_BYTES = 2**14
LINGER_SECONDS = 2
# While slow peers leave this much unsent, every stream reads only a record's worth at a time.
MAX_UNSENT_BYTES = 2**22


class Stream(ABC):
    def __init__(self) -> None:
        self.unread = b""  # What was received too early. It is received again first.

    async def receive(self, limit: int = READ_BYTES) -> bytes:
        """Some bytes, or none at the end."""
        data = self.unread or await self._receive()
        data, self.unread = data[:limit], data[limit:]
        return data

    @abstractmethod
    async def _receive(self) -> bytes: ...

    @abstractmethod
    async def send(self, data: bytes) -> None: ...

    @abstractmethod
    async def send_end(self) -> None: ...


class TcpStream(Stream):
    _unsent_bytes: ClassVar[int] = 0

    def __init__(self, connection: socket.socket) -> None:
        super().__init__()
        self.socket = connection
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def readable(self) -> None:
        """It always yields to the loop, so that a fast peer cannot starve the others."""
        loop = asyncio.get_running_loop()
        await self._ready(loop.add_reader, loop.remove_reader)

    async def writable(self) -> None:
        loop = asyncio.get_running_loop()
        await self._ready(loop.add_writer, loop.remove_writer)

    async def _ready(self, add: Callable[..., object], remove: Callable[[int], object]) -> None:
        ready, descriptor = asyncio.Event(), self.socket.fileno()
        add(descriptor, ready.set)
        try:
            await ready.wait()
        finally:
            remove(descriptor)

    async def _receive(self) -> bytes:
        while True:
            await self.readable()
            with suppress(BlockingIOError):
                return self.socket.recv(READ_BYTES if self._unsent_bytes < MAX_UNSENT_BYTES else RECORD_BYTES)

    async def send(self, data: bytes | bytearray) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[self.socket.send(rest) :]
            except BlockingIOError:
                TcpStream._unsent_bytes += len(data)
                try:
                    await self.writable()
                finally:
                    TcpStream._unsent_bytes -= len(data)

    async def send_end(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)

    def is_quiet(self) -> bool:
        """Whether the peer has neither sent more nor left."""
        try:
            self.socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError) and not self.unread
        return False

    async def linger(self) -> None:
        """Let the peer finish. To close with bytes unread would reset it before it has read our answer."""
        await self.send_end()
        with suppress(OSError):
            async with asyncio.timeout(LINGER_SECONDS):
                while await self.receive():
                    pass

    def reset_on_close(self) -> None:
        """What is not yet sent is then dropped, and the peer sees an error in place of an end."""
        with suppress(OSError):
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


class TlsStream(Stream):
    """One task may receive while another sends, because the contexts forbid renegotiation."""

    def __init__(self, tcp: TcpStream, context: ssl.SSLContext, server_name: str | None = None) -> None:
        """With a `server_name` it is the client."""
        super().__init__()
        self._tcp, self._incoming, self._outgoing = tcp, ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_name is None, server_name)

    async def handshake(self) -> None:
        while True:
            try:
                self._tls.do_handshake()
                return await self._flush()
            except ssl.SSLWantReadError:
                await self._flush()
                await self._fill()
            except ssl.SSLError:
                await self._flush()
                raise

    async def _receive(self) -> bytes:
        records: list[bytes] = []
        with suppress(ssl.SSLZeroReturnError):
            while True:
                try:
                    if not (record := self._tls.read(RECORD_BYTES)):
                        break
                    records.append(record)
                except ssl.SSLWantReadError:
                    if records and not self._tcp.unread:
                        break
                    await self._fill()
        return b"".join(records)

    async def send(self, data: bytes) -> None:
        records = bytearray()
        for start in range(0, len(data), RECORD_BYTES):
            self._tls.write(data[start : start + RECORD_BYTES])
            records += self._outgoing.read()
        await self._tcp.send(records)

    async def send_end(self) -> None:
        with suppress(OSError):
            self._tls.unwrap()
        with suppress(OSError):
            await self._flush()
        await self._tcp.send_end()

    async def _fill(self) -> None:
        if self._outgoing.pending > RECORD_BYTES:
            raise ConnectionError("the peer keeps asking for key updates")
        # Many peers leave without TLS's closing alert, so the end of TCP counts as one.
        if not (data := await self._tcp.receive(RECORD_BYTES)):
            raise ssl.SSLZeroReturnError
        self._incoming.write(data)

    async def _flush(self) -> None:
        await self._tcp.send(self._outgoing.read())
