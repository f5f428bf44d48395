"""Both ends of links in the test's own process, and plain servers to reach through them."""

import asyncio
import contextlib
import functools
import socket
import struct

from sandfleet.bus import Bus
from sandfleet.connector.credentials import LinkCredentials
from sandfleet.connector.destinations import open_connection
from sandfleet.connector.links import Links
from sandfleet.connector.settings import ConnectorSettings
from sandfleet.connector_server.listener import Listener
from sandfleet.connector_server.members import Members
from sandfleet.connector_server.proxy import Proxy
from sandfleet.connector_server.replicas import Replicas
from sandfleet.link.targets import API_TARGETS, split_target
from sandfleet.resources.fleet.connector import Credential, Enrolment, password_hash
from sandfleet.resources.keys.signing import Keyring
from sandfleet.runtime import event_loop
from sandfleet.runtime.clusters.dialing import dial_through_connector
from tests.support.waiting import eventually

KEYS = f"k1:{'x' * 32}"
LOOPBACK = "127.0.0.1"
PASSWORD = "of-every-member"
PASSWORD_HASHES = (password_hash(PASSWORD),)
MAX_HANDSHAKES = 4
MAX_LINKS = 3
MAX_STREAMS = 8


def on_uvloop(test):
    """Runs a test on the services' own event loop, and fails it if a callback has raised."""

    @functools.wraps(test)
    def run(*arguments, **fixtures):
        async def checked():
            asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
            async with asyncio.timeout(120):
                await test(*arguments, **fixtures)

        errors = []
        event_loop.run(checked())
        assert errors == []

    return run


def write_credentials(directory, own, hub):
    directory.mkdir(exist_ok=True)
    for name, text in (own.files | {"ca.crt": hub.certificate}).items():
        (directory / name).write_text(text)
    return directory


class Peer:
    """One end of a TCP connection, with nothing buffered in this process."""

    def __init__(self, connection):
        self.socket = connection
        self._loop = asyncio.get_running_loop()

    async def send(self, data):
        await self._loop.sock_sendall(self.socket, data)

    async def receive(self, size=1 << 40):
        """Fewer bytes only at the end."""
        data = bytearray()
        while len(data) < size and (
            more := await self._loop.sock_recv(self.socket, min(size - len(data), 1 << 20))
        ):
            data += more
        return bytes(data)

    async def exchange(self, other):
        for sender, receiver in ((self, other), (other, self)):
            await sender.send(b"hello")
            assert await receiver.receive(5) == b"hello"

    def end(self):
        self.socket.shutdown(socket.SHUT_WR)

    def reset(self):
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.socket.close()


class Port(contextlib.ExitStack):
    """A listening port, which closes every connection that was made to it."""

    def __init__(self, ip=LOOPBACK):
        super().__init__()
        self._socket = self.enter_context(socket.create_server((ip, 0)))
        self._socket.setblocking(False)
        self.address = self._socket.getsockname()

    async def connect_through(self, proxy, cluster="edge"):
        """The caller's end, and the server's."""
        ours = self.enter_context(await dial_through_connector(proxy, Keyring(KEYS), cluster, *self.address))
        return Peer(ours), await self.accept()

    async def accept(self):
        connection, _ = await asyncio.get_running_loop().sock_accept(self._socket)
        return Peer(self.enter_context(connection))


class Hub(contextlib.AsyncExitStack):
    """One replica's two ports, with the member `edge`."""

    async def __aenter__(self):
        self.credential, self.edge = Credential.new(), Credential.new()
        self.members = Members(MAX_LINKS)
        self.members.present(self.credential)
        self.enrol(edge=[self.edge])
        self.replicas = Replicas(Bus(f"nats://{LOOPBACK}:1"), "replica", self.members)  # Never connected.
        self.carrier = Proxy(Keyring(KEYS), self.members, self.replicas, MAX_STREAMS)
        self.links, self.calls = (
            Listener(f"{LOOPBACK}:0", "tests", serve, max_unauthenticated=MAX_HANDSHAKES)
            for serve in (self.members.accept, self.carrier.serve)
        )
        for listener in (self.links, self.calls):
            self.push_async_callback(listener.aclose)
        self.callback(self.enrol)
        self.proxy = f"{LOOPBACK}:{self.calls.port}"
        self.port = self.enter_context(Port())
        return self

    def enrol(self, **credentials):
        self.members.enrol(
            {
                name: (name, Enrolment(True, tuple(each.certificate for each in listed), PASSWORD_HASHES))
                for name, listed in credentials.items()
            }
        )

    def ready_links(self, member="edge"):
        return [link for link in self.members.get(member).links if link.is_ready]

    def spawn(self, work):
        task = asyncio.create_task(work)
        self.callback(task.cancel)
        return task

    def connector(self, directory, own=None, trusted=None, port=None):
        """With one link, and no judgement of addresses. `self.port` is its API server."""

        async def connect(target):
            address, port = self.port.address if target in API_TARGETS else split_target(target)
            return await open_connection(str(address), port)

        write_credentials(directory, own or self.edge, trusted or self.credential)
        hub = f"{LOOPBACK}:{port or self.links.port}"
        settings = ConnectorSettings(hub=hub, credentials_dir=directory, drain_delay_seconds=0)
        credentials = LinkCredentials(directory)
        links = Links(settings, credentials, connect, self.spawn)
        self.callback(links.abort)
        self.spawn(links.keep_one())
        self.spawn(credentials.follow(links.review))
        return links

    async def linked(self, directory, **options):
        before, links = len(self.ready_links()), self.connector(directory, **options)
        await eventually(lambda: links.ready and len(self.ready_links()) > before)
        return links

    async def connect(self):
        return await self.port.connect_through(self.proxy)
