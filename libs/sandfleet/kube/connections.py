"""Kept HTTP/1.1 connections to an API server, for calls whose answer is read whole.

A call through aiohttp's client takes several times the CPU, which adds up over the writes of each sandbox.
"""

import asyncio
import re
import socket
import ssl
import time
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, cast

import aiohappyeyeballs
import httptools
from yarl import URL

from sandfleet.kube.credentials import Credentials

IDLE_SECONDS = 15
NEXT_ADDRESS_SECONDS = 0.25
KEEP_ADDRESSES_SECONDS = 10
MAX_HEAD_BYTES = 1 << 20
# These are sent again if a kept connection turns out to have been closed.
IDEMPOTENT = ("GET", "PUT", "DELETE")

_HEADERS_READ = {
    name.encode(): name for name in ("content-length", "transfer-encoding", "date", "retry-after", "warning")
}
_BREAKS_A_TARGET = re.compile(r"[\0- \x7f]")
_BREAKS_A_HEADER = re.compile(r"[\0\r\n]")


class Answer(NamedTuple):
    status: int
    headers: dict[str, str]
    """Those that we read, by their names in lower case. Repeated ones are joined."""
    body: bytes


class _Connection(asyncio.Protocol):
    """Carries one call at a time. The `on_` methods are the parser's callbacks."""

    def __init__(self, tls: ssl.SSLContext) -> None:
        self.tls = tls
        self.idle_since = 0.0
        self.is_open = True
        self._parser = httptools.HttpResponseParser(self)
        self._answer: asyncio.Future[Answer] | None = None
        self.on_message_begin()

    def send(self, request: bytes) -> asyncio.Future[Answer]:
        self._answer = asyncio.get_running_loop().create_future()
        if self.is_open and not self._transport.is_closing():
            self._transport.write(request)
        else:
            self.connection_lost(None)
        return self._answer

    def close(self) -> None:
        self.is_open = False
        self._transport.abort()

    def time_out(self) -> None:
        self._settle(TimeoutError())

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        is_unframed = self._headers.keys().isdisjoint(("content-length", "transfer-encoding"))
        if self.is_open and self._status >= 200 and is_unframed and not error:
            self._settle(Answer(self._status, self._headers, b"".join(self._body)))
        self.is_open = False
        self._settle(ConnectionResetError(str(error or "") or "Server disconnected"))

    def data_received(self, data: bytes) -> None:
        if self._answer is None:  # Such as a load balancer's 408, which the next call must not get.
            return self.close()
        try:
            if not self._status:
                self._head_bytes += len(data)
            self._parser.feed_data(data)
            if not self._status and self._head_bytes > MAX_HEAD_BYTES:
                raise httptools.HttpParserError("its headers are too long")
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._settle(ValueError(f"its answer cannot be read as HTTP: {error}"))
            self.close()

    def on_message_begin(self) -> None:
        self._status = self._head_bytes = 0
        self._headers: dict[str, str] = {}
        self._body: list[bytes] = []

    def on_header(self, name: bytes, value: bytes) -> None:
        if key := _HEADERS_READ.get(name.lower()):
            text = value.decode(errors="replace")
            self._headers[key] = f"{self._headers[key]}, {text}" if key in self._headers else text

    def on_headers_complete(self) -> None:
        self._status = self._parser.get_status_code()

    def on_body(self, part: bytes) -> None:
        self._body.append(part)

    def on_message_complete(self) -> None:
        if self._status >= 200:
            was_asked_for = self._answer is not None
            self._settle(Answer(self._status, self._headers, b"".join(self._body)))
            if not (was_asked_for and self._parser.should_keep_alive()):
                self.close()
        self.on_message_begin()

    def _settle(self, outcome: Answer | Exception) -> None:
        answer, self._answer = self._answer, None
        if answer is None or answer.done():
            return
        if isinstance(outcome, Answer):
            answer.set_result(outcome)
        else:
            answer.set_exception(outcome)


class Connections:
    """As many as there are calls at once. One whose call fails or is cancelled is never used again."""

    def __init__(self, server: str) -> None:
        self._server = server
        self._idle: list[_Connection] = []  # oldest first
        self._busy: set[_Connection] = set()
        self._sweep: asyncio.TimerHandle | None = None
        self._lookup: asyncio.Task[list[Any]] | None = None
        self._addresses_expire_at = 0.0
        self._is_closed = False

    @cached_property
    def _url(self) -> URL:
        """Late, so that a malformed one fails each call."""
        return URL(self._server, encoded=True)

    def can_reach(self, credentials: Credentials) -> bool:
        return not credentials.proxy and self._url.scheme in ("http", "https") and not self._url.raw_user

    async def call(
        self,
        credentials: Credentials,
        method: str,
        path: str,
        headers: list[tuple[str, str]],
        body: bytes,
        seconds: float | None,
    ) -> Answer:
        """Raises `OSError` or `ValueError`. After `seconds`, that is a `TimeoutError`."""
        target = self._url.raw_path.rstrip("/") + path
        if _BREAKS_A_TARGET.search(target):
            raise ValueError("the path has a space or a control character")
        lines = _lines((("Host", self._url.host_port_subcomponent or ""), *headers))
        request = f"{method} {target} HTTP/1.1\r\n{lines}Content-Length: {len(body)}\r\n\r\n".encode() + body
        deadline = None if seconds is None else time.monotonic() + seconds
        if kept := self._take(credentials.tls):
            try:
                return await self._call_on(kept, request, deadline)
            except ConnectionError:
                if method not in IDEMPOTENT or self._is_closed:
                    raise
        async with asyncio.timeout(deadline and deadline - time.monotonic()):
            opened = await self._open(credentials)
        return await self._call_on(opened, request, deadline)

    async def close(self) -> None:
        self._is_closed = True
        if self._sweep:
            self._sweep.cancel()
        for connection in (*self._idle, *self._busy):
            connection.close()
        self._idle.clear()
        await asyncio.sleep(0)  # The loop frees the sockets in its next turn.

    def _take(self, tls: ssl.SSLContext) -> _Connection | None:
        while self._idle:
            connection = self._idle.pop()
            if connection.is_open and connection.tls is tls:
                return connection
            connection.close()
        return None

    async def _addresses(self) -> list[Any]:
        """One lookup at a time. They cannot be cancelled, and all clusters share a few threads for them."""
        if not self._lookup or (self._lookup.done() and time.monotonic() >= self._addresses_expire_at):
            self._lookup = asyncio.create_task(self._look_up())
            # Its failure is no news if every caller has given up.
            self._lookup.add_done_callback(lambda lookup: lookup.cancelled() or lookup.exception())
        return await asyncio.shield(self._lookup)

    async def _look_up(self) -> list[Any]:
        loop = asyncio.get_running_loop()
        addresses = await loop.getaddrinfo(self._url.raw_host, self._url.port, type=socket.SOCK_STREAM)
        self._addresses_expire_at = time.monotonic() + KEEP_ADDRESSES_SECONDS
        return list(addresses)

    async def _open(self, credentials: Credentials) -> _Connection:
        loop, host, is_tls = asyncio.get_running_loop(), self._url.raw_host, self._url.scheme == "https"
        addresses = await self._addresses()
        opened = await aiohappyeyeballs.start_connection(addresses, happy_eyeballs_delay=NEXT_ADDRESS_SECONDS)
        try:
            _, connection = await loop.create_connection(
                lambda: _Connection(credentials.tls),
                sock=opened,
                ssl=credentials.tls if is_tls else None,
                server_hostname=(credentials.server_name or host or "").rstrip(".") if is_tls else None,
            )
        except BaseException:
            opened.close()
            raise
        if self._is_closed:
            connection.close()
        return connection

    async def _call_on(self, connection: _Connection, request: bytes, deadline: float | None) -> Answer:
        loop = asyncio.get_running_loop()
        timer = (
            None if deadline is None else loop.call_later(deadline - time.monotonic(), connection.time_out)
        )
        self._busy.add(connection)
        try:
            answer = await connection.send(request)
        except BaseException:
            connection.close()
            raise
        finally:
            self._busy.remove(connection)
            if timer:
                timer.cancel()
        if connection.is_open:
            connection.idle_since = time.monotonic()
            self._idle.append(connection)
            if not self._sweep:
                self._close_unused()
        return answer

    def _close_unused(self) -> None:
        while self._idle and self._idle[0].idle_since < time.monotonic() - IDLE_SECONDS:
            self._idle.pop(0).close()
        loop = asyncio.get_running_loop()
        self._sweep = loop.call_later(IDLE_SECONDS / 3, self._close_unused) if self._idle else None


@lru_cache(maxsize=64)
def _lines(headers: tuple[tuple[str, str], ...]) -> str:
    if any(_BREAKS_A_HEADER.search(name + value) for name, value in headers):
        raise ValueError("a header has a line break or a NUL character")
    return "".join(f"{name}: {value}\r\n" for name, value in headers)
