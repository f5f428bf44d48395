"""A port at which strangers may knock, and so only a few connections may be unauthenticated at once."""

import asyncio
import contextlib
import socket
from collections import Counter
from collections.abc import Awaitable, Callable

import structlog

from sandfleet.connector_server.metrics import REFUSED
from sandfleet.link.sockets import tune
from sandfleet.runtime.settings import split_address
from sandfleet.runtime.telemetry.health import StartError

BACKLOG = 1024
PAUSE_SECONDS = 0.1

log = structlog.get_logger()

Serve = Callable[[socket.socket, Callable[[], object]], Awaitable[None]]
"""Owns the connection, and calls its second argument once it knows who is there."""


class Listener:
    """When it is full, the source with the most connections loses its oldest, so a flood locks nobody out."""

    def __init__(self, address: str, purpose: str, serve: Serve, *, max_unauthenticated: int) -> None:
        self._serve = serve
        self._max_unauthenticated = max_unauthenticated
        self._unauthenticated: dict[socket.socket, str] = {}
        self._serving: set[asyncio.Task[None]] = set()
        self._loop = asyncio.get_running_loop()
        host, port = split_address(address)
        on_both = not host and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if on_both or ":" in host else socket.AF_INET
        try:
            self._socket = socket.create_server(
                (host, port), family=family, backlog=BACKLOG, dualstack_ipv6=on_both
            )
        except OSError as error:
            raise StartError(f"cannot listen for {purpose} on {address}: {error.strerror}") from None
        self._socket.setblocking(False)
        self.host: str = self._socket.getsockname()[0]
        self.port: int = self._socket.getsockname()[1]
        self._listen()
        log.info("listening", purpose=purpose, port=self.port)

    def stop_listening(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.remove_reader(self._socket.fileno())
            self._socket.close()

    async def aclose(self) -> None:
        self.stop_listening()
        for task in self._serving:
            task.cancel()
        await asyncio.gather(*self._serving, return_exceptions=True)

    def _listen(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.add_reader(self._socket.fileno(), self._accept)

    def _accept(self) -> None:
        """One in each turn of the event loop, so that the links' traffic goes on."""
        try:
            connection, source = self._socket.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:  # Such as a lack of file descriptors.
            log.warning("cannot take a connection", error=error.strerror)
            self._loop.remove_reader(self._socket.fileno())
            self._loop.call_later(PAUSE_SECONDS, self._listen)
            return
        if len(self._unauthenticated) >= self._max_unauthenticated:
            self._make_room()
        self._unauthenticated[connection] = source[0]
        task = asyncio.create_task(self._run(connection))
        self._serving.add(task)
        task.add_done_callback(self._serving.discard)

    async def _run(self, connection: socket.socket) -> None:
        try:
            with contextlib.suppress(OSError):
                tune(connection)
            await self._serve(connection, lambda: self._unauthenticated.pop(connection, None))
        finally:
            self._unauthenticated.pop(connection, None)

    def _make_room(self) -> None:
        [(busiest, _)] = Counter(self._unauthenticated.values()).most_common(1)
        oldest = next(each for each, source in self._unauthenticated.items() if source == busiest)
        del self._unauthenticated[oldest]
        REFUSED.labels("TooManyHandshakes").inc()
        with contextlib.suppress(OSError):
            oldest.shutdown(socket.SHUT_RDWR)  # Its task then fails, and closes it.
