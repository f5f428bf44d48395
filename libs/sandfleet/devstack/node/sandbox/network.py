"""The ways into and out of a sandbox's own network."""

import asyncio
import logging
import os
import re
import socket
import subprocess
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from functools import partial
from ipaddress import ip_address
from pathlib import Path

from sandfleet.devstack.node.sandbox.namespaces import ANSWER_SECONDS, Namespaces, end
from sandfleet.envd.pod import AGENT_PORT

# Not an address that the agent dials for a preview, which therefore cannot lead to the machine.
HOST_ADDRESS = "127.0.0.254"
DNS_ADDRESS = "169.254.1.1"  # pasta passes its queries to the machine's first resolver.
LISTENER_NAME = "sandfleet-node"
MAX_RELAYED_CONNECTIONS = 256
RELAY_BYTES = 64 * 2**10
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
async def way_out(namespaces: Namespaces, pasta: str) -> AsyncIterator[None]:
    """pasta turns the Pod's packets into ordinary connections. It ends even if the node is killed."""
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
                *("setpriv", "--pdeathsig=KILL"),
                *(pasta, "--foreground", "--quiet", "--config-net", "--pid=/dev/stdout"),
                f"--runas={os.geteuid()}:{os.getegid()}",  # Root's would otherwise become `nobody`.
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


@asynccontextmanager
async def way_in(namespaces: Namespaces, ip: str) -> AsyncIterator[None]:
    """Hands the agent a socket that listens in the machine's network, so that nothing relays its requests.

    We keep no copy, so connections are refused while no agent runs.
    """

    def hand_over() -> None:
        try:
            with door.accept()[0] as agent, socket.create_server((ip, AGENT_PORT)) as listener:
                socket.send_fds(agent, [b"\0"], [listener.fileno()])
        except OSError as error:
            log.warning("Cannot give the agent at %s its port: %s", ip, error)

    loop = asyncio.get_running_loop()
    with await namespaces.new_socket(socket.AF_UNIX) as door:
        door.bind(f"\0{LISTENER_NAME}")
        door.listen()
        loop.add_reader(door.fileno(), hand_over)
        try:
            yield
        finally:
            loop.remove_reader(door.fileno())


@asynccontextmanager
async def host_ports(namespaces: Namespaces, ports: Sequence[int]) -> AsyncIterator[None]:
    """Relays these ports of `HOST_ADDRESS` to the machine's loopback."""
    relays: set[asyncio.Task[None]] = set()

    async def relay(port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError):
            from_server, to_server = await asyncio.open_connection("localhost", port)
            with closing(to_server):
                await asyncio.gather(_copy(reader, to_server), _copy(from_server, writer))

    def accept(port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(relays) >= MAX_RELAYED_CONNECTIONS:
            writer.close()
            return
        relays.add(task := asyncio.create_task(relay(port, reader, writer)))
        task.add_done_callback(relays.discard)

    def end_relays() -> None:
        """One whose server keeps its side open would outlive the Pod, and hold the Pod's network."""
        for task in relays:
            task.cancel()

    async with AsyncExitStack() as servers:
        servers.callback(end_relays)
        for port in ports:
            listener = servers.enter_context(await namespaces.new_socket(socket.AF_INET))
            listener.bind((HOST_ADDRESS, port))
            servers.callback((await asyncio.start_server(partial(accept, port), sock=listener)).close)
        yield


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while chunk := await reader.read(RELAY_BYTES):
            writer.write(chunk)
            await writer.drain()
        writer.write_eof()
    except (OSError, RuntimeError):  # uvloop raises the second for a connection that is closed.
        writer.transport.abort()
