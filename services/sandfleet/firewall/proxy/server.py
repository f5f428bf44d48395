"""The proxy's sockets, and the connections that it holds."""

import asyncio
import resource
import socket
from contextlib import suppress

from sandfleet.firewall.context import Context
from sandfleet.firewall.policy import HTTP_PORT, HTTPS_PORT
from sandfleet.firewall.proxy.connection import Connection
from sandfleet.firewall.proxy.streams import TcpStream
from sandfleet.firewall.sockets import accept

# One that is decrypted takes up to 240 KiB, and all must fit in the container's 256 MiB.
MAX_CONNECTIONS = 768
# Two for each connection, and enough for the name server and the control port.
DESCRIPTORS = 4 * MAX_CONNECTIONS
SO_ORIGINAL_DST = 80


async def serve(context: Context, listeners: list[socket.socket]) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(DESCRIPTORS, hard)), hard))
    proxy = _Proxy(context)
    context.on_change.append(proxy.end_denied)
    await asyncio.gather(*map(proxy.serve, listeners))


class _Proxy:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._connections: dict[Connection, asyncio.Task[None]] = {}

    async def serve(self, listener: socket.socket) -> None:
        while True:
            client = TcpStream(await accept(listener))
            address, port = _destination(client.socket)
            if port in (HTTP_PORT, HTTPS_PORT):
                if len(self._connections) < MAX_CONNECTIONS:
                    connection = Connection(self._context, client, address, port)
                    self._connections[connection] = asyncio.create_task(self._run(connection, client))
                    continue
                source = f"the limit of {MAX_CONNECTIONS} proxied connections"
                self._context.denials.record("tcp", source, address=address, port=port)
            client.reset_on_close()
            client.socket.close()

    def end_denied(self) -> None:
        for connection, task in self._connections.items():
            if not connection.still_passes():
                connection.abort()
                task.cancel()

    async def _run(self, connection: Connection, client: TcpStream) -> None:
        try:
            await connection.serve()
        except OSError:
            connection.abort()
        finally:
            del self._connections[connection]
            connection.close()
            client.socket.close()


def _destination(client: socket.socket) -> tuple[str, int]:
    """What the client dialled, before the ruleset redirected it."""
    with suppress(OSError):
        if client.family == socket.AF_INET:
            raw = client.getsockopt(socket.IPPROTO_IP, SO_ORIGINAL_DST, 16)
            return socket.inet_ntop(socket.AF_INET, raw[4:8]), int.from_bytes(raw[2:4])
        raw = client.getsockopt(socket.IPPROTO_IPV6, SO_ORIGINAL_DST, 28)
        return socket.inet_ntop(socket.AF_INET6, raw[8:24]), int.from_bytes(raw[2:4])
    return "", 0
