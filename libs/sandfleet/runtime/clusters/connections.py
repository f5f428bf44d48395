"""The one owner of a process's Kubernetes clients, and of what is known about their health."""

import asyncio
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NoReturn

from sandfleet.bus.ticks import until_tick
from sandfleet.kube import HUB, Kube, KubeError, Unavailable
from sandfleet.kube.inline import Connection
from sandfleet.runtime.clusters.probe import Probe
from sandfleet.runtime.signals import Signal

PROBE_TIMEOUT_SECONDS = 3
# Longer than a write may take.
IDLE_AFTER_SECONDS = 45
IDLE_PROBE_SECONDS = 60


@dataclass
class _Client:
    probe: Probe
    connection: Connection | None = None
    revoked: str | None = None
    """Why its credentials may no longer be used."""
    probing: asyncio.Task[NoReturn] | None = None
    unreachable: str | None = None
    used_at: float = -math.inf

    def is_idle(self) -> bool:
        return self.unreachable is None and time.monotonic() - self.used_at > IDLE_AFTER_SECONDS


class Clusters:
    """The connected clusters: the hub, and any members. Iterating gives their names."""

    def __init__(
        self, hub: Kube | None, user_agent: str, tasks: asyncio.TaskGroup, *, probes_idle: bool = True
    ) -> None:
        """Without `probes_idle`, a member that answers and that nobody is calling is probed once a minute."""
        self._probes_idle = probes_idle
        self._clients = {HUB: _Client(Probe(hub, PROBE_TIMEOUT_SECONDS))} if hub else {}
        self._user_agent = user_agent
        self._tasks = tasks
        self.changed: Signal[[]] = Signal()
        """A member has been connected or disconnected."""
        self.health_changed: Signal[[str]] = Signal()
        """The named member has stopped answering, or answers again."""

    def __contains__(self, name: str) -> bool:
        return name in self._clients

    def __iter__(self) -> Iterator[str]:
        return iter(self._clients)

    def kube(self, name: str) -> Kube:
        client = self._client(name)
        client.used_at = time.monotonic()
        return client.probe.kube

    def is_reachable(self, name: str) -> bool:
        return name in self._clients and self._clients[name].unreachable is None

    def why_unreachable(self, name: str) -> str | None:
        """None unless the cluster is connected and does not answer."""
        return self._clients[name].unreachable if name in self._clients else None

    def failures(self, name: str) -> int:
        """How many probes in a row have failed."""
        return self._clients[name].probe.failures if name in self._clients else 0

    def uses(self, name: str, connection: Connection) -> bool:
        client = self._clients.get(name)
        return client is not None and client.connection == connection and not client.revoked

    def mark_unreachable(self, name: str, why: str) -> None:
        """Until the member's next probe succeeds."""
        if (client := self._clients.get(name)) and client.probing and client.unreachable is None:
            client.unreachable = why
            self.health_changed.emit(name)

    async def connect(self, name: str, connection: Connection, *, probe_seconds: float | None = None) -> Kube:
        """Makes or replaces a member's client, without calling the member. Raises `CredentialsError`.

        Without `probe_seconds` the member is not probed, and so always counts as reachable.
        """
        if not self.uses(name, connection):
            probe = Probe(Kube(connection.credentials(), None, self._user_agent), PROBE_TIMEOUT_SECONDS)
            client = self._clients.setdefault(name, _Client(probe))
            former, client.probe = client.probe, probe
            client.connection, client.revoked = connection, None
            if probe_seconds and not client.probing:
                client.probing = self._tasks.create_task(self._probe(name, client, probe_seconds))
            self.changed.emit()
            if former is not probe:
                await former.kube.close()
        return self._client(name).probe.kube

    async def revoke(self, name: str, why: str) -> None:
        """Closes a member's client. The member stays connected, so that caches keep what they know."""
        if client := self._clients.get(name):
            client.revoked = why
            await client.probe.kube.close()

    async def disconnect(self, name: str) -> None:
        """Forgets a member. The hub stays."""
        if name != HUB and (client := self._clients.pop(name, None)):
            if client.probing:
                client.probing.cancel()
            self.changed.emit()
            await client.probe.kube.close()

    async def close(self) -> None:
        await asyncio.gather(*(client.probe.kube.close() for client in self._clients.values()))

    def _client(self, name: str) -> _Client:
        if name not in self._clients:
            raise Unavailable(f"cluster {name} is not connected")
        return self._clients[name]

    async def _probe(self, name: str, client: _Client, seconds: float) -> NoReturn:
        """While the probe fails, calls to the member fail at once, so that nothing queues behind them."""
        while True:
            probe, kube = client.probe, client.probe.kube
            try:
                await probe.check()
            except KubeError as error:
                why = client.revoked or str(error).partition("\n")[0]
                kube.suspend(f"cluster {name} does not answer: {why}")
                self.mark_unreachable(name, why)
            else:
                was_unreachable, client.unreachable = client.unreachable, None
                kube.resume()
                if was_unreachable is not None:
                    self.health_changed.emit(name)
            due_at = time.monotonic() + IDLE_PROBE_SECONDS
            await asyncio.sleep(until_tick(seconds))
            while (
                not self._probes_idle
                and client.probe is probe
                and client.is_idle()
                and time.monotonic() < due_at
            ):
                await asyncio.sleep(until_tick(seconds))
