"""The ways into and out of a sandbox's own network."""

import asyncio
import logging
import os
import re
import socket
import struct
import subprocess
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack, asynccontextmanager, suppress
from functools import partial
from ipaddress import ip_address
from pathlib import Path

from sandfleet.devstack.host_ports import HOST_ADDRESS
from sandfleet.devstack.node.sandbox.namespaces import ANSWER_SECONDS, Namespaces, end, entering
from sandfleet.devstack.node.sandbox.relay import RELAY_BYTES, Dial, Streams, relaying
from sandfleet.devstack.uplink import Uplink
from sandfleet.egress.pod import CONTROL_PORT
from sandfleet.envd.pod import AGENT_PORT

DNS_ADDRESS = "169.254.1.1"  # pasta passes its queries to the machine's first resolver.
LISTENER_NAME = "sandfleet-node"
FIREWALL_LISTENER_NAME = "sandfleet-node-firewall"
MAX_RELAYED_CONNECTIONS = 256
MAX_AGENT_CONNECTIONS = 2048  # As many as the agent takes.
PEER = struct.Struct("iII")
# pasta would otherwise join the two loopbacks, in both directions.
NO_FORWARDING = ("--no-map-gw", *(f"--{way}=none" for way in ("tcp-ports", "udp-ports", "tcp-ns", "udp-ns")))

log = logging.getLogger(__name__)


def machine_addresses() -> list[str]:
    """A sandbox takes them for its own, so that none leads to a server that listens on all of them."""
    found = re.findall(r"([\d.]+)\n\s+/32 host LOCAL", Path("/proc/net/fib_trie").read_text())
    with suppress(FileNotFoundError):
        lines = Path("/proc/net/if_inet6").read_text().splitlines()
        found6 = (ip_address(bytes.fromhex(line.split()[0])) for line in lines)
        found += [str(address) for address in found6 if not address.is_link_local]
    return sorted({address for address in found if not ip_address(address).is_loopback})


def resolver_config(machines: str) -> str:
    """The machine's, less the resolvers on its loopback, which only pasta can reach."""
    kept = [line for line in machines.splitlines() if not re.match(r"\s*nameserver\s+(127\.|::1\b)", line)]
    return "\n".join([f"nameserver {DNS_ADDRESS}", *kept, ""])


@asynccontextmanager
async def way_out(namespaces: Namespaces, pasta: str, uplink: Uplink | None) -> AsyncIterator[None]:
    """pasta turns the Pod's packets into ordinary connections. It ends even if the node is killed."""
    owner = "0:0" if uplink else f"{os.geteuid()}:{os.getegid()}"  # Root's would otherwise become `nobody`.
    async with AsyncExitStack() as undo:
        # It opens /dev/stdout, which the event loop's own pipes, being sockets, do not allow.
        reading, writing = os.pipe()
        with os.fdopen(writing, "wb") as theirs:
            output = asyncio.StreamReader()
            transport, _ = await asyncio.get_running_loop().connect_read_pipe(
                lambda: asyncio.StreamReaderProtocol(output), os.fdopen(reading, "rb")
            )
            undo.callback(transport.close)
            process = await asyncio.create_subprocess_exec(
                *(entering(uplink.holder.pid, ["--net"]) if uplink else ()),
                *("setpriv", "--pdeathsig=KILL"),
                *(pasta, "--foreground", "--quiet", "--config-net", "--pid=/dev/stdout"),
                f"--runas={owner}",
                *([f"--dns-host={uplink.resolver}"] if uplink else ()),
                *(*NO_FORWARDING, f"--dns-forward={DNS_ADDRESS}", str(namespaces.pid)),
                stdin=subprocess.DEVNULL,
                stdout=theirs,
                stderr=theirs,
            )
        undo.push_async_callback(end, process)
        await _until_started(output)
        undo.callback(asyncio.create_task(_discard(output)).cancel)
        yield


async def _until_started(output: asyncio.StreamReader) -> None:
    """pasta writes its pid once the network is set up."""
    said = b""
    async with asyncio.timeout(ANSWER_SECONDS):
        while not (line := await output.readline()).strip().isdigit():
            if not line:
                raise OSError(f"pasta: {' '.join(said.decode(errors='replace').splitlines()[-2:])}")
            said += line


async def _discard(output: asyncio.StreamReader) -> None:
    while await output.read(RELAY_BYTES):
        pass


def agent_listener(namespaces: Namespaces, ip: str) -> AbstractAsyncContextManager[None]:
    """Hands the agent a socket that listens in the machine's network, so that nothing relays its requests."""
    return _handing_over(namespaces, LISTENER_NAME, (ip, AGENT_PORT), lambda _: True)


def firewall_listener(namespaces: Namespaces, ip: str) -> AbstractAsyncContextManager[None]:
    """The same for the firewall. Any process of the Pod can ask, but no other is its namespaces' root."""

    def is_firewall(asker: socket.socket) -> bool:
        pid, _, _ = PEER.unpack(asker.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, PEER.size))
        return Path(f"/proc/{pid}/ns/user").samefile(f"/proc/{namespaces.pid}/ns/user")

    return _handing_over(namespaces, FIREWALL_LISTENER_NAME, (ip, CONTROL_PORT), is_firewall)


@asynccontextmanager
async def _handing_over(
    namespaces: Namespaces, name: str, address: tuple[str, int], may_have: Callable[[socket.socket], bool]
) -> AsyncIterator[None]:
    """We keep no copy, so connections are refused while nobody has the socket."""

    def hand_over() -> None:
        try:
            with requests.accept()[0] as asker:
                if may_have(asker):
                    with socket.create_server(address) as listener:
                        socket.send_fds(asker, [b"\0"], [listener.fileno()])
        except OSError as error:
            log.warning("Cannot give the Pod at %s its port %d: %s", *address, error)

    loop = asyncio.get_running_loop()
    with await namespaces.new_socket(socket.AF_UNIX) as requests:
        requests.bind(f"\0{name}")
        requests.listen()
        loop.add_reader(requests.fileno(), hand_over)
        try:
            yield
        finally:
            loop.remove_reader(requests.fileno())


@asynccontextmanager
async def agent_relay(namespaces: Namespaces, ip: str) -> AsyncIterator[None]:
    """For a sandbox with a firewall, which a socket of the machine's network would let it get around."""

    async def dial() -> Streams:
        with ExitStack() as undo:
            inside = undo.enter_context(await namespaces.new_socket(socket.AF_INET))
            await asyncio.get_running_loop().sock_connect(inside, (ip, AGENT_PORT))
            undo.pop_all()
        return await asyncio.open_connection(sock=inside)

    with socket.create_server((ip, AGENT_PORT)) as listener:
        async with relaying({listener: dial}, MAX_AGENT_CONNECTIONS):
            yield


@asynccontextmanager
async def host_ports(namespaces: Namespaces, ports: Sequence[int]) -> AsyncIterator[None]:
    """Relays these ports of `HOST_ADDRESS` to the machine's loopback."""
    with ExitStack() as listeners:
        routes: dict[socket.socket, Dial] = {}
        for port in ports:
            listener = listeners.enter_context(await namespaces.new_socket(socket.AF_INET))
            listener.bind((HOST_ADDRESS, port))
            routes[listener] = partial(asyncio.open_connection, "localhost", port)
        async with relaying(routes, MAX_RELAYED_CONNECTIONS):
            yield
