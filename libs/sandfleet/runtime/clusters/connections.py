"""Keeps a service connected to the member clusters that it works in, and knows which of them answer."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import structlog

from sandfleet.kube import HUB, CredentialsError, Key, Kube, KubeError
from sandfleet.kube.inline import Connection
from sandfleet.resources.fleet.connections import name_problem, read_connection
from sandfleet.resources.fleet.members import Member
from sandfleet.resources.names import PEDIA_CLUSTERS
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.settings import KubeSettings
from sandfleet.runtime.tasks import wait_for_event

RETRY_SECONDS = 2
PROBE_SECONDS = 2
PROBE_TIMEOUT_SECONDS = 3

log = structlog.get_logger()


@dataclass
class _Connected:
    uid: str
    revision: str | None
    connection: Connection | None
    """None once its credentials have been replaced by unusable ones."""
    probing: asyncio.Task[NoReturn]
    failures: int = 0


class Members:
    """Puts them into `runtime.clusters`. Connecting asks the hub alone, so a silent member delays none."""

    def __init__(
        self,
        runtime: Runtime[KubeSettings],
        wanted: Callable[[Member], bool],
        *,
        probe_seconds: float = PROBE_SECONDS,
        optional: bool = False,
    ) -> None:
        """When the answers of `wanted` change for a reason other than the PediaCluster, call `review`."""
        self._runtime = runtime
        self._wanted = wanted
        self._probe_seconds = probe_seconds
        self._connected: dict[str, _Connected] = {}
        self._due = asyncio.Event()
        self.on_health_change: Callable[[str], None] = lambda _: None
        self.problems: dict[str, str] = {}
        """Why a wanted member cannot be connected to."""
        self.cache = runtime.cache(PEDIA_CLUSTERS, Member.read, where=HUB.__eq__, optional=optional)
        self.cache.on_change(lambda *_: self.review())

    def get(self, name: str) -> Member | None:
        member = self.cache.get(Key(HUB, "", name))
        return member if member and not member.deleting and not name_problem(name) else None

    def all(self) -> list[Member]:
        return [member for key in sorted(self.cache.keys()) if (member := self.get(key.name))]

    def failures(self, name: str) -> int:
        """Of its probes, in a row."""
        return self._connected[name].failures if name in self._connected else 0

    def doubt(self, name: str, why: str) -> None:
        """Takes it for unreachable until its next probe."""
        if name in self._connected and name not in self._runtime.unreachable:
            self._runtime.unreachable[name] = why
            self.on_health_change(name)

    def review(self) -> None:
        self._due.set()

    async def run(self) -> NoReturn:
        try:
            while True:
                self._due.clear()
                await self._adjust()
                await (wait_for_event(self._due, RETRY_SECONDS) if self.problems else self._due.wait())
        finally:
            await asyncio.gather(*(self._runtime.clusters[name].close() for name in self._connected))

    async def _adjust(self) -> None:
        wanted = {member.name: member for member in self.all() if self._wanted(member)}
        for name, connected in list(self._connected.items()):
            if name not in wanted or wanted[name].uid != connected.uid:
                await self._disconnect(name)
        problems = {}
        for name, member in wanted.items():
            try:
                await self._connect(member)
            except (CredentialsError, KubeError) as error:
                problems[name] = str(error)
                if isinstance(error, CredentialsError) and name in self._connected:
                    # The old ones are no longer ours to use, but what is known of the member stays.
                    self._connected[name].connection = self._connected[name].revision = None
                    await self._runtime.clusters[name].close()
                if self.problems.get(name) != problems[name]:
                    log.info("cannot connect", cluster=name, why=problems[name])
        self.problems = problems
        self._runtime.adjust_caches()

    async def _connect(self, member: Member) -> None:
        runtime, name, connected = self._runtime, member.name, self._connected.get(member.name)
        if not member.connection_revision:
            raise CredentialsError("cluster-synchro has not accepted its credentials")
        if connected and connected.revision == member.connection_revision:
            return
        whole = await self.cache.fetch(member.key)
        if whole is None or whole["metadata"]["uid"] != member.uid:
            return  # That news brings another round.
        connection, _ = await read_connection(runtime.kube(HUB), runtime.settings.system_namespace, whole)
        former = None
        if not connected or connected.connection != connection:
            kube = Kube(connection.credentials(), None, f"sandfleet-{runtime.service.name}")
            former, runtime.clusters[name] = runtime.clusters.get(name), kube
        probing = connected.probing if connected else runtime.spawn(self._probe(name))
        self._connected[name] = _Connected(member.uid, member.connection_revision, connection, probing)
        runtime.adjust_caches()
        if former:
            await former.close()

    async def _disconnect(self, name: str) -> None:
        self._connected.pop(name).probing.cancel()
        self._runtime.unreachable.pop(name, None)
        kube = self._runtime.clusters.pop(name)
        self._runtime.adjust_caches()
        await kube.close()

    async def _probe(self, name: str) -> NoReturn:
        """While it fails, calls to the member fail at once, so that nothing queues behind them."""
        while True:
            kube = self._runtime.clusters[name]
            try:
                await kube.check_ready(PROBE_TIMEOUT_SECONDS)
            except KubeError as error:
                why = self.problems.get(name) or str(error).partition("\n")[0]
                self._connected[name].failures += 1
                kube.suspend(f"cluster {name} does not answer: {why}")
                self.doubt(name, why)
            else:
                self._connected[name].failures = 0
                kube.resume()
                if self._runtime.unreachable.pop(name, None):
                    self.on_health_change(name)
            await asyncio.sleep(self._probe_seconds)


def serve_hosts(runtime: Runtime[KubeSettings], *, probe_seconds: float = PROBE_SECONDS) -> Members:
    """Has the service's caches and reconciler cover the members that host sandboxes, beside the hub."""
    members = Members(
        runtime, lambda member: member.has_sandboxes, probe_seconds=probe_seconds, optional=True
    )
    runtime.spawn(members.run())
    return members
