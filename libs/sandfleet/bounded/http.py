"""An HTTP server on which a caller who has shown no credential can make us hold or do only so much."""

import asyncio
import logging
import resource
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, cast

from aiohttp import web
from aiohttp.http import HttpProcessingError

MAX_HEAD_BYTES = 256 << 10
# Connections beside those of the requests that a server admits at once.
SPARE_CONNECTIONS = 2048

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


@dataclass(frozen=True, kw_only=True)
class Limits:
    connections: int
    """Past this, the one that has been idle longest is closed. That is the new one if all others are busy."""
    line_bytes: int = 64 << 10
    """Of a URL or one header."""
    unfinished_bytes: int = 16 << 20
    """Of all the requests whose headers have not ended. Past this, the largest is dropped."""
    first_request_seconds: float = 30
    idle_seconds: float = 620
    """A load balancer must be the first to close, and Google's keeps a connection for 600 s."""


HEALTH_LIMITS = Limits(connections=256, line_bytes=8 << 10, unfinished_bytes=1 << 20)


class Runner(web.BaseRunner):
    """It inflates no body, and cancels a handler whose caller has gone. `options` are aiohttp's."""

    def __init__(
        self, served: web.Application | Handler, limits: Limits, *, drain_seconds: float, **options: Any
    ) -> None:
        super().__init__(shutdown_timeout=drain_seconds / 2)  # It is waited for twice.
        self._served = served
        self._limits = limits
        self._options = options

    @property
    def connections(self) -> list[web.RequestHandler]:
        return list(cast("_Server", self.server).open)

    def close_idle_connections(self, *, after_seconds: float) -> None:
        """From now on, a connection is closed once it has been idle for this long and has sent everything."""
        cast("_Server", self.server).close_idle_connections(after_seconds)

    async def stop_listening(self) -> None:
        for site in self.sites:
            await site.stop()

    async def shutdown(self) -> None:
        """Our applications have no hooks."""

    async def _cleanup_server(self) -> None:
        """Nor anything to clean up."""

    async def _make_server(self) -> web.Server:
        logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
        if not isinstance(self._served, web.Application):
            return _Server(web.Server(self._served), self._limits, self._options)
        routing = web.AppRunner(self._served)
        await routing.setup()
        assert routing.server
        return _Server(routing.server, self._limits, self._options)


class _Server(web.Server):
    """A connection is idle while no handler runs for it, even if it still sends or has an answer to read."""

    def __init__(self, plain: web.Server, limits: Limits, options: dict[str, Any]) -> None:
        super().__init__(self._handle, request_factory=plain.request_factory, handler_cancellation=True)
        self._handler = plain.request_handler
        self._limits = limits
        self._options: dict[str, Any] = {"access_log": None, **options}
        open_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._capacity = min(
            limits.connections, open_files * 3 // 4 if open_files > 0 else limits.connections
        )
        self.open: dict[web.RequestHandler, asyncio.Transport] = {}
        self._idle: dict[web.RequestHandler, asyncio.TimerHandle] = {}  # The longest idle first.
        self._unfinished: dict[web.RequestHandler, int] = {}
        self._unfinished_bytes = 0
        self._linger_seconds: float | None = None

    def __call__(self) -> web.RequestHandler:
        return _Connection(
            self,
            loop=asyncio.get_running_loop(),
            auto_decompress=False,
            max_line_size=self._limits.line_bytes,
            max_field_size=self._limits.line_bytes,
            **self._options,
        )

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        self.open[handler] = transport
        self._set_idle(handler, self._limits.first_request_seconds)
        if len(self.open) > self._capacity:
            self._drop(next(iter(self._idle)))

    def connection_lost(self, handler: web.RequestHandler, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        self.open.pop(handler, None)
        self._end_idle(handler)

    def close_idle_connections(self, after_seconds: float) -> None:
        self._linger_seconds = after_seconds
        for connection, timer in list(self._idle.items()):
            timer.cancel()
            self._set_idle(connection, after_seconds)

    def count_unfinished(self, connection: web.RequestHandler, size: int) -> None:
        self._unfinished[connection] = self._unfinished.get(connection, 0) + size
        self._unfinished_bytes += size
        if self._unfinished[connection] > MAX_HEAD_BYTES:
            self._drop(connection)
        while self._unfinished_bytes > self._limits.unfinished_bytes:
            self._drop(max(self._unfinished, key=self._unfinished.__getitem__))

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        connection = request.protocol
        self._end_idle(connection)
        try:
            return await self._handler(request)
        finally:
            if connection in self.open:
                self._set_idle(connection, self._limits.idle_seconds)

    def _set_idle(self, connection: web.RequestHandler, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        if self._linger_seconds is None:
            self._idle[connection] = loop.call_later(seconds, self._drop, connection)
        else:
            self._idle[connection] = loop.call_later(self._linger_seconds, self.open[connection].close)

    def _end_idle(self, connection: web.RequestHandler) -> None:
        self._unfinished_bytes -= self._unfinished.pop(connection, 0)
        if timer := self._idle.pop(connection, None):
            timer.cancel()

    def _drop(self, connection: web.RequestHandler) -> None:
        self._end_idle(connection)
        if transport := self.open.pop(connection, None):
            transport.abort()  # Closing would wait for a caller who does not read.


class _Connection(web.RequestHandler):
    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        # aiohttp limits each header but not their sum, and has no public sign that it awaits a request.
        if data and self._waiter and not self._waiter.done():
            cast("_Server", self._manager).count_unfinished(self, len(data))


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs each malformed request with the offending line, which may hold a token."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
