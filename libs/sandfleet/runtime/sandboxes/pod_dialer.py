"""The one way in which a service of the hub connects to a sandbox's Pod."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import partial

from sandfleet.egress import caller as firewall_caller
from sandfleet.envd import caller as agent_caller
from sandfleet.envd.dial import Dial
from sandfleet.resources.keys.signing import Keyring
from sandfleet.resources.sandboxes.sandbox import Sandbox
from sandfleet.runtime.clusters.dialing import dial_through_connector

CONNECT_SECONDS = 2


@dataclass(frozen=True)
class Connectors:
    """The way to the Pods of members that have a connector."""

    server: str | None
    keys: Keyring

    async def dial(self, cluster: str, ip: str, port: int) -> socket.socket:
        """Raises `ConnectionRefusedError` only for a closed port, and otherwise says what is wrong."""
        if not self.server:
            raise OSError(f"{cluster} has a connector, but this service was given no --connector-server")
        return await dial_through_connector(self.server, self.keys, cluster, ip, port)


async def dial_directly(ip: str, port: int) -> socket.socket:
    connection = socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET)
    try:
        connection.setblocking(False)
        async with asyncio.timeout(CONNECT_SECONDS):
            await asyncio.get_running_loop().sock_connect(connection, (ip, port))
    except BaseException:
        connection.close()
        raise
    return connection


@dataclass(frozen=True)
class PodDialer:
    """An address means nothing without its cluster: behind a connector, it may also be a hub Pod's."""

    connectors: Connectors
    is_direct: Callable[[str], bool]

    def agent(self, sandbox: Sandbox) -> AbstractAsyncContextManager[agent_caller.AgentConnection]:
        if not (sandbox.ip and sandbox.pod_uid):
            raise agent_caller.AgentUnavailable("its Pod has no address")
        return agent_caller.connect(sandbox.ip, sandbox.pod_uid, dial=self._dial_in(sandbox.key.cluster))

    def firewall(
        self, cluster: str, ip: str, pod_uid: str
    ) -> AbstractAsyncContextManager[firewall_caller.FirewallConnection]:
        return firewall_caller.connect(ip, pod_uid, dial=self._dial_in(cluster))

    def _dial_in(self, cluster: str) -> Dial | None:
        return None if self.is_direct(cluster) else partial(self.connectors.dial, cluster)
