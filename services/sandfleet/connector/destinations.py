"""What the hub may open in this member: sandboxes' Pods, and perhaps the API server."""

import asyncio
import contextlib
import ipaddress
import socket

from yarl import URL

from sandfleet.connector.api_relay import ApiRelay
from sandfleet.connector.metrics import STREAMS
from sandfleet.connector.pods import SandboxPods
from sandfleet.envd.shared_network import may_be_the_machines, wildcard_problem
from sandfleet.kube import Kube
from sandfleet.link.refusals import ConnectorError, Forbidden, PortClosed, Unreachable
from sandfleet.link.sockets import tune
from sandfleet.link.targets import API_TARGETS, join_target, split_target
from sandfleet.runtime.settings import is_loopback

CONNECT_SECONDS = 2


def why_never(address: ipaddress.IPv4Address | ipaddress.IPv6Address, *, on_loopback: bool) -> str | None:
    """For the addresses that no Pod's status can make a sandbox's."""
    if isinstance(address, ipaddress.IPv6Address) and address.ipv4_mapped:
        return "an IPv4 address in IPv6's form"
    if address.is_link_local:
        return "a link-local address"
    if address.is_multicast or address.is_unspecified:
        return "no single host's address"
    return "a loopback address" if address.is_loopback and not on_loopback else None


class Destinations:
    def __init__(
        self, kube: Kube, pods: SandboxPods, *, api_server: bool, relay: ApiRelay | None = None
    ) -> None:
        self._api_url = URL(kube.server)
        self._pods = pods
        self._relay = relay
        self._carries_api = api_server
        # Only a cluster on this very machine, as in the local stack, has Pods there.
        self._on_loopback = is_loopback(self._api_url.host or "")

    async def connect(self, target: str) -> socket.socket:
        """Raises a `ConnectorError`."""
        try:
            connection = await (self._to_api_server() if target in API_TARGETS else self._to_sandbox(target))
        except ConnectorError as error:
            STREAMS.labels(type(error).__name__).inc()
            raise
        STREAMS.labels("Opened").inc()
        return connection

    async def _to_api_server(self) -> socket.socket:
        if not self._carries_api:
            raise Forbidden("the connector carries no calls to its API server: it runs without --api-server")
        connection = await self._dial_api_server()
        return await self._relay.in_front_of(connection) if self._relay else connection

    async def _dial_api_server(self) -> socket.socket:
        host, port = self._api_url.host or "", self._api_url.port or 443
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except OSError:
            raise Unreachable(f"the connector cannot find the address of its API server {host}") from None
        *others, last = (str(each[4][0]) for each in found)
        for address in others:
            with contextlib.suppress(ConnectorError):
                return await open_connection(address, port)
        return await open_connection(last, port)

    async def _to_sandbox(self, target: str) -> socket.socket:
        address, port = split_target(target)
        if kind := why_never(address, on_loopback=self._on_loopback):
            raise Forbidden(f"{address} is {kind}, which a connector never opens")
        if not await self._pods.has(str(address)):
            raise Forbidden(f"{address} is no sandbox Pod's address, and a connector opens no other")
        connection = await open_connection(str(address), port)
        if may_be_the_machines(str(address), port):
            connection.close()
            raise Forbidden(wildcard_problem(port))
        return connection


async def open_connection(address: str, port: int) -> socket.socket:
    target = join_target(address, port)
    try:
        with contextlib.ExitStack() as on_failure:
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            connection = on_failure.enter_context(socket.socket(family))
            tune(connection)
            async with asyncio.timeout(CONNECT_SECONDS):
                await asyncio.get_running_loop().sock_connect(connection, (address, port))
            on_failure.pop_all()
            return connection
    except ConnectionRefusedError:
        raise PortClosed(f"nothing listens on {target}") from None
    except OSError as error:
        cause = error.strerror or "no answer in time"
        raise Unreachable(f"the connector cannot reach {target}: {cause}") from None
