"""Keeps a service connected to the member clusters that it works in."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import structlog

from sandfleet.kube import HUB, CredentialsError, Key, Kube, KubeError
from sandfleet.kube.inline import Connection
from sandfleet.resources.connections import name_problem, read_connection
from sandfleet.resources.members import Member
from sandfleet.resources.names import PEDIA_CLUSTERS
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.settings import KubeSettings
from sandfleet.runtime.tasks import wait_for_event

RETRY_SECONDS = 2

log = structlog.get_logger()


@dataclass
class _Connected:
    uid: str
    revision: str | None
    connection: Connection


class Members:
    """Puts them into `runtime.clusters`. Connecting asks the hub alone, so a silent member delays none."""

    def __init__(self, runtime: Runtime[KubeSettings], wanted: Callable[[Member], bool]) -> None:
        """When the answers of `wanted` change for a reason other than the PediaCluster, call `review`."""
        self._runtime = runtime
        self._wanted = wanted
        self._connected: dict[str, _Connected] = {}
        self._due = asyncio.Event()
        self.problems: dict[str, str] = {}
        """Why a wanted member is not connected."""
        self.cache = runtime.cache(PEDIA_CLUSTERS, Member.read, where=HUB.__eq__)
        self.cache.on_change(lambda *_: self.review())

    def get(self, name: str) -> Member | None:
        member = self.cache.get(Key(HUB, "", name))
        return member if member and not member.deleting and not name_problem(name) else None

    def all(self) -> list[Member]:
        return [member for key in sorted(self.cache.keys()) if (member := self.get(key.name))]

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
                if isinstance(error, CredentialsError):
                    await self._disconnect(name)
                if self.problems.get(name) != problems[name]:
                    log.info("cannot connect", cluster=name, why=problems[name])
        self.problems = problems
        self._runtime.adjust_caches()

    async def _connect(self, member: Member) -> None:
        runtime, connected = self._runtime, self._connected.get(member.name)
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
            former, runtime.clusters[member.name] = runtime.clusters.get(member.name), kube
        self._connected[member.name] = _Connected(member.uid, member.connection_revision, connection)
        runtime.adjust_caches()
        if former:
            await former.close()

    async def _disconnect(self, name: str) -> None:
        if self._connected.pop(name, None):
            kube = self._runtime.clusters.pop(name)
            self._runtime.adjust_caches()
            await kube.close()
