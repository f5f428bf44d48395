"""The far end of exec, attach and port-forward, which the local stack's nodes lack.

It speaks just enough SPDY for kubectl. It never reads a stream's headers, and goes by the order of streams.
"""

import asyncio
import contextlib
import struct
import zlib
from urllib.parse import parse_qs, urlsplit

from sandfleet.devstack.cluster import Cluster
from sandfleet.devstack.node.logs import server_tls
from sandfleet.devstack.state import State
from sandfleet.kube.resource import NODES

SYN_STREAM, SYN_REPLY, PING, FIN = 1, 2, 6, 1


class SpdyKubelet:
    """While it is open, a cluster's API server takes it for its node's kubelet. It echoes all input."""

    def __init__(self, fleet, member):
        self._kube, self._node = fleet.members[member], f"{member}-node"
        self._cluster = Cluster(fleet.stack.directory, State.load(fleet.stack.directory), member)
        self.calls = []
        """The path and the query of each."""

    async def __aenter__(self):
        tls = server_tls(self._cluster.certificate, self._cluster.key, self._cluster.client_certificate)
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0, ssl=tls)
        self._own = (await self._kube.get(NODES, "", self._node))["status"]["daemonEndpoints"]
        await self._point_at({"kubeletEndpoint": {"Port": self._server.sockets[0].getsockname()[1]}})
        return self

    async def __aexit__(self, *_):
        self._server.close()
        await self._point_at(self._own)

    async def _point_at(self, endpoints):
        status = {"status": {"daemonEndpoints": endpoints}}
        await self._kube.patch(NODES, "", self._node, status, subresource="status")

    async def _serve(self, reader, writer):
        with contextlib.suppress(OSError, EOFError, asyncio.CancelledError), contextlib.closing(writer):
            target = urlsplit((await reader.readuntil(b"\r\n\r\n")).decode().split()[1])
            query = parse_qs(target.query, keep_blank_values=True)
            self.calls.append((target.path, query))
            is_forward = target.path.startswith("/portForward")
            protocol = "portforward.k8s.io" if is_forward else "v4.channel.k8s.io"
            writer.write(b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: SPDY/3.1\r\n")
            writer.write(f"X-Stream-Protocol-Version: {protocol}\r\n\r\n".encode())
            wanted = [name for name in ("input", "output", "error", "tty") if name in query]
            await _echo(reader, writer, ["status", "input"] if is_forward else ["status", *wanted])


async def _echo(reader, writer, roles):
    """The stream `tty` carries the terminal's sizes, which are echoed too."""
    streams, headers = {}, zlib.compressobj()

    def send(role, data=b"", flags=0):
        writer.write(struct.pack("!II", streams[role], flags << 24 | len(data)) + data)

    def send_control(kind, body):
        writer.write(struct.pack("!HHI", 0x8003, kind, len(body)) + body)

    while True:
        first, second = struct.unpack("!II", await reader.readexactly(8))
        body = await reader.readexactly(second & 0xFFFFFF)
        if first == 0x8003 << 16 | SYN_STREAM:
            streams[roles[len(streams)]] = int.from_bytes(body[:4])
            send_control(SYN_REPLY, body[:4] + headers.compress(bytes(4)) + headers.flush(zlib.Z_SYNC_FLUSH))
        elif first == 0x8003 << 16 | PING:
            send_control(PING, body)
        elif first in (streams.get("input"), streams.get("tty")):
            send("output" if "output" in roles else "input", body)
            if second >> 24 & FIN and first == streams["input"]:
                if "output" in roles:
                    send("status", b'{"status": "Success"}')
                for role in streams:
                    send(role, flags=FIN)
        await writer.drain()
