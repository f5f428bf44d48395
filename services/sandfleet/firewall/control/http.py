"""A small HTTP server, for callers who may be hostile until they have signed a request."""

import asyncio
import json
import socket
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field

import h11

from sandfleet.egress.wire import MAX_PUSH_BYTES
from sandfleet.firewall.logs import log_event
from sandfleet.firewall.sockets import BACKLOG

MAX_CONNECTIONS = 64  # Of those that have signed a request, and as many others.
MAX_BUFFERED_BYTES = 4 * MAX_PUSH_BYTES
MAX_HEAD_BYTES = 2**13
READ_BYTES = 2**16
UNSIGNED_SECONDS = 60  # For a request and its answer.
SIGNED_SECONDS = 600


class Refusal(Exception):
    def __init__(self, code: int, message: str) -> None:
        self.code, self.message = code, message


@dataclass(eq=False)
class Connection:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    peer: str
    has_signed: bool = False
    body: bytearray = field(default_factory=bytearray)
    parser: h11.Connection = field(default_factory=lambda: h11.Connection(h11.SERVER, MAX_HEAD_BYTES))

    async def wait_for(self, event: asyncio.Event, seconds: float) -> None:
        """Raises ConnectionError if the caller goes away, or sends more, meanwhile."""
        if event.is_set() or seconds <= 0:
            return
        reading, waiting = asyncio.create_task(self.reader.read(1)), asyncio.create_task(event.wait())
        try:
            await asyncio.wait((reading, waiting), timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            reading.cancel()
            waiting.cancel()
            await asyncio.gather(reading, waiting, return_exceptions=True)
        if not reading.cancelled():
            raise ConnectionAbortedError


Handler = Callable[[Connection, h11.Request, bytes], Awaitable[tuple[int, object]]]


class HttpServer:
    """Over a limit, the peer that holds the most loses a connection. So none can keep the others out."""

    def __init__(self, handler: Handler) -> None:
        self._handler = handler
        self._connections: list[Connection] = []  # The oldest first.

    async def serve(self, listener: socket.socket) -> None:
        server = await asyncio.start_server(
            self._converse, sock=listener, backlog=BACKLOG, limit=MAX_HEAD_BYTES
        )
        await server.serve_forever()

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = Connection(reader, writer, (writer.get_extra_info("peername") or [""])[0])
        self._connections.append(connection)
        self._limit_connections()
        try:
            with suppress(OSError, h11.ProtocolError):
                writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                while True:
                    async with asyncio.timeout(SIGNED_SECONDS if connection.has_signed else UNSIGNED_SECONDS):
                        await self._answer(connection)
                    connection.parser.start_next_cycle()
                    await asyncio.sleep(0)  # Requests that are sent ahead must not hold up other callers.
        finally:
            self._drop(connection)

    async def _answer(self, connection: Connection) -> None:
        try:
            code, answer = await self._handler(connection, *await self._receive(connection))
        except h11.RemoteProtocolError:
            code, answer = _error(400, "the request is not valid HTTP")
        except Refusal as refusal:
            code, answer = _error(refusal.code, refusal.message)
        except ConnectionError:
            raise
        except Exception as error:
            log_event("request failed", "error", error)
            code, answer = _error(500, "the firewall failed; its log says where")
        body = json.dumps(answer).encode()
        headers = [("Content-Type", "application/json"), ("Content-Length", str(len(body)))]
        if connection.parser.their_state is not h11.DONE:
            headers.append(("Connection", "close"))
        events = (h11.Response(status_code=code, headers=headers), h11.Data(body), h11.EndOfMessage())
        connection.writer.write(b"".join(connection.parser.send(event) or b"" for event in events))
        await connection.writer.drain()

    async def _receive(self, connection: Connection) -> tuple[h11.Request, bytes]:
        request = None
        while connection in self._connections:
            match event := connection.parser.next_event():
                case h11.Request():
                    request = event
                case h11.Data():
                    connection.body += event.data
                    if len(connection.body) > MAX_PUSH_BYTES:
                        raise Refusal(413, f"a body may have {MAX_PUSH_BYTES} bytes")
                    self._limit_bodies()
                case h11.EndOfMessage() if request:
                    body, connection.body = bytes(connection.body), bytearray()
                    if body and request.method == b"GET":
                        raise Refusal(400, "a GET has no body")
                    return request, body
                case h11.NEED_DATA:
                    connection.parser.receive_data(await connection.reader.read(READ_BYTES))
                case _:
                    break
        raise ConnectionAbortedError

    def _limit_connections(self) -> None:
        for has_signed in (False, True):
            alike = [each for each in self._connections if each.has_signed == has_signed]
            if len(alike) > MAX_CONNECTIONS:
                self._drop_one(alike, lambda _: 1)

    def _limit_bodies(self) -> None:
        while sum(len(each.body) for each in self._connections) > MAX_BUFFERED_BYTES:
            self._drop_one([each for each in self._connections if each.body], lambda each: len(each.body))

    def _drop_one(self, connections: list[Connection], weight: Callable[[Connection], int]) -> None:
        held: Counter[str] = Counter()
        for each in connections:
            held[each.peer] += weight(each)
        self._drop(max(connections, key=lambda each: (not each.has_signed, held[each.peer])))

    def _drop(self, connection: Connection) -> None:
        if connection in self._connections:
            self._connections.remove(connection)
            connection.writer.transport.abort()


def _error(code: int, message: str) -> tuple[int, object]:
    return code, {"code": code, "message": message}
