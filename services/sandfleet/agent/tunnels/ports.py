"""Connects to a port of this sandbox, and to nothing else."""

import asyncio
import socket
from collections.abc import Sequence
from contextlib import suppress

from sandfleet.agent.http.errors import Failure

# No other: a kernel that cannot use Unix sockets listens on 127.0.0.2.
LOOPBACK = ("127.0.0.1", "::1")
CONNECT_SECONDS = 2


async def connect(hosts: Sequence[str], port: int) -> tuple[socket.socket, str]:
    """Returns a connection to the first of `hosts` that takes one, and that host."""
    for host in dict.fromkeys(hosts):
        with suppress(OSError):
            return await _connect(host, port), host
    raise not_open(port)


def not_open(port: int) -> Failure:
    return Failure("unavailable", f"the port is not open: {port}", status=502)


async def _connect(host: str, port: int) -> socket.socket:
    connection = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        async with asyncio.timeout(CONNECT_SECONDS):
            await asyncio.get_running_loop().sock_connect(connection, (host, port))
        # A socket that is given the closed port as its own connects to itself.
        if connection.getsockname() == connection.getpeername():
            raise ConnectionRefusedError
    except BaseException:
        connection.close()
        raise
    return connection
