"""The socket on which the agent listens. An agent that is restored in another Pod gets another."""

import asyncio
import socket

from sandfleet.bounded.http import Runner

BACKLOG = 128


class Listener:
    _runner: Runner
    _server: asyncio.Server

    async def open(self, runner: Runner, host: str, port: int) -> int:
        """Returns its port."""
        assert runner.server
        self._runner = runner
        loop = asyncio.get_running_loop()
        self._server = await loop.create_server(runner.server, host, port, backlog=BACKLOG)
        return int(self._server.sockets[-1].getsockname()[1])

    async def reopen(self, listening: socket.socket) -> None:
        assert self._runner.server
        loop = asyncio.get_running_loop()
        self._server = await loop.create_server(self._runner.server, sock=listening, backlog=BACKLOG)

    def fileno(self) -> int:
        return self._server.sockets[0].fileno()

    def close(self) -> None:
        """Its connections stay open."""
        self._server.close()

    def drop_connections(self) -> None:
        for connection in self._runner.connections:
            if connection.transport:
                connection.transport.abort()
