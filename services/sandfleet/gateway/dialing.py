"""Opens a connection to a port of a sandbox: directly, or through its agent's tunnel."""

import contextlib
import ipaddress
import socket
from collections.abc import Iterator
from dataclasses import dataclass

from sandfleet.egress.pod import PORTS as FIREWALL_PORTS
from sandfleet.envd import tunnel
from sandfleet.envd.identity import Identity
from sandfleet.envd.pod import AGENT_PORT
from sandfleet.envd.shared_network import may_be_the_machines, wildcard_problem
from sandfleet.envd.signing import SIGNATURE_HEADER
from sandfleet.envd.waking import refuses_as_paused
from sandfleet.gateway.address import Refusal
from sandfleet.gateway.agent_socket import AgentSocket, NotThere, Paused, no_agent
from sandfleet.gateway.claimers import Claimers
from sandfleet.kube import HUB
from sandfleet.messages.internal import Route
from sandfleet.resources.keys.signing import Keyring
from sandfleet.runtime.sandboxes.pod_dialer import Connectors, dial_directly


class PortClosed(NotThere):
    def __init__(self, port: int) -> None:
        super().__init__(f"the port is not open: {port}")


class WildcardServer(Refusal):
    def __init__(self, to: "Destination") -> None:
        problem = f"sandbox {to.route.id} runs, but {wildcard_problem(to.port)}"
        super().__init__(502, problem, sandboxId=to.route.id, port=to.port)


class Unroutable(NotThere):
    def __init__(self, route: Route) -> None:
        super().__init__(
            f"the gateway cannot reach its address {route.ip}: are the pods of {route.cluster} routable?"
        )


class NotConnected(NotThere):
    def __init__(self, route: Route, cause: OSError) -> None:
        super().__init__(f"the gateway cannot reach it through the connector of {route.cluster}: {cause}")


@dataclass(slots=True)
class Destination:
    route: Route
    port: int
    for_viewer: bool = False
    loopback: bool = False
    """Whether a server that listens only on the sandbox's loopback will do."""


@dataclass(frozen=True, slots=True)
class Dialed:
    connection: socket.socket
    on_loopback: bool = False


class Dialer:
    """Raises `NotThere` or `Refusal`."""

    def __init__(self, keys: Keyring, claimers: Claimers, connectors: Connectors) -> None:
        self._keys = keys
        self._claimers = claimers
        self._connectors = connectors

    async def dial(self, to: Destination) -> Dialed:
        route = to.route
        if route.firewall and to.port in FIREWALL_PORTS:
            raise Refusal(400, f"{to.port} is a port of the sandbox's firewall, which cannot be reached")
        if not route.agent:
            return Dialed(await self._connect_to_port(to))
        try:
            connection = await self._connect(route, AGENT_PORT)
        except PortClosed as error:
            raise no_agent(route, str(error)) from None
        with _closing_on_error(connection):
            agent = AgentSocket(connection, route)
            identity = await agent.identify()
            if identity.paused:
                raise Paused
            if to.port == AGENT_PORT:
                if not identity.initialised:
                    await self._claimers.initialise(route.id)
                    if not (await agent.identify()).initialised:
                        raise NotThere("its agent is not initialised: it has restarted again")
                return Dialed(connection)
            # The agent judges whether a sandbox is idle, so it must see every connection of one that may be.
            if not identity.tunnels or (has_own_address(route) and not route.pauses_when_idle):
                try:
                    direct = await self._connect_checked(agent, to)
                except PortClosed:
                    if not (identity.tunnels and to.loopback):
                        raise
                else:
                    connection.close()
                    return Dialed(direct)
            return Dialed(connection, await self._open_tunnel(agent, identity, to))

    async def _open_tunnel(self, agent: AgentSocket, identity: Identity, to: Destination) -> bool:
        """Returns whether the server listens on loopback alone."""
        sandbox, headers = to.route.id, {"Connection": "Upgrade", "Upgrade": tunnel.PROTOCOL}
        if identity.initialised:  # With its first token, whatever has been revoked since, under any key.
            tokens = (self._keys.token(sandbox, key_id) for key_id in self._keys.key_ids)
            headers[tunnel.PROOF_HEADER] = ",".join(tunnel.proof(token, identity) for token in tokens)
        else:
            headers[SIGNATURE_HEADER] = await self._claimers.tunnel_ticket(sandbox, identity)
        query = f"port={to.port}&loopback={to.loopback}&viewer={to.for_viewer}".lower()
        head = await agent.get(f"{tunnel.TUNNEL_PATH}?{query}", headers)
        if head.status == 101:
            return tunnel.LOOPBACK_HEADER in head.headers
        if refuses_as_paused(head.status, head.headers):
            raise Paused
        if head.status == 502:
            raise PortClosed(to.port)
        if head.status == 409:
            raise WildcardServer(to)
        if head.status == 429:
            raise Refusal(429, f"sandbox {sandbox} has as many connections open as its agent allows")
        self._claimers.forget_ticket(sandbox)
        raise NotThere(f"its agent refused the tunnel with HTTP {head.status}")

    async def _connect_checked(self, agent: AgentSocket, to: Destination) -> socket.socket:
        """If the agent answers both before and after, no other Pod can have had the address in between."""
        connection = await self._connect_to_port(to)
        with _closing_on_error(connection):
            await agent.identify()
        return connection

    async def _connect_to_port(self, to: Destination) -> socket.socket:
        connection = await self._connect(to.route, to.port)
        with _closing_on_error(connection):
            if may_be_the_machines(to.route.ip or "", to.port):
                raise WildcardServer(to)
        return connection

    async def _connect(self, route: Route, port: int) -> socket.socket:
        assert route.ip
        try:
            if route.connector:
                return await self._connectors.dial(route.cluster, route.ip, port)
            return await dial_directly(route.ip, port)
        except OSError as error:
            if route.cluster == HUB or isinstance(error, ConnectionRefusedError):
                raise PortClosed(port) from None
            raise (NotConnected(route, error) if route.connector else Unroutable(route)) from None


def has_own_address(route: Route) -> bool:
    """A local stack's Pods have addresses of the machine's loopback, where its own servers answer too."""
    return not ipaddress.ip_address(route.ip or "").is_loopback


@contextlib.contextmanager
def _closing_on_error(connection: socket.socket) -> Iterator[None]:
    try:
        yield
    except BaseException:
        connection.close()
        raise
