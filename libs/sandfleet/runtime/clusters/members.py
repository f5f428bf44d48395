"""Keeps a service connected to the member clusters that it works in."""

import asyncio
from collections.abc import Callable, Sequence
from typing import NoReturn

import structlog

from sandfleet.kube import HUB, CredentialsError, KubeError
from sandfleet.resources.fleet.connections import name_problem, read_connection
from sandfleet.resources.fleet.members import Member
from sandfleet.resources.names import PEDIA_CLUSTERS
from sandfleet.runtime.caching.cache_set import CacheSet
from sandfleet.runtime.clusters.connections import Clusters
from sandfleet.runtime.tasks import wait_for_event

RETRY_SECONDS = 2

log = structlog.get_logger()


def _is_valid(member: Member) -> bool:
    return not member.deleting and not name_problem(member.name)


class MemberClusters:
    """Follows the PediaClusters, and connects the wanted members. A silent member delays no other member."""

    def __init__(
        self,
        clusters: Clusters,
        caches: CacheSet,
        wanted: Callable[[Member], bool],
        *,
        system_namespace: str,
        probe_seconds: float,
        optional: bool,
    ) -> None:
        """When the answers of `wanted` change for a reason other than the PediaCluster, call `review`."""
        self._clusters = clusters
        self._caches = caches
        self._wanted = wanted
        self._system_namespace = system_namespace
        self._probe_seconds = probe_seconds
        self._connected: dict[str, tuple[str, str | None]] = {}
        """The UID and the connection revision of each connected member."""
        self._due = asyncio.Event()
        self.problems: dict[str, str] = {}
        """Why a wanted member cannot be connected to."""
        self.cache = caches.add(PEDIA_CLUSTERS, Member.read, where=HUB.__eq__, optional=optional)
        self._valid = self.cache.index(lambda member: member.name if _is_valid(member) else None)
        self._all: Sequence[Member] | None = None
        self.cache.on_change(self._on_change)

    def get(self, name: str) -> Member | None:
        return self._valid.first(name)

    def all(self) -> Sequence[Member]:
        """In the order of their names. It is the same object for as long as no member changes."""
        if self._all is None:
            self._all = [member for key in sorted(self.cache.keys()) if (member := self.get(key.name))]
        return self._all

    def _on_change(self, *_: Member | None) -> None:
        self._all = None
        self.review()

    def is_direct(self, cluster: str) -> bool:
        """Whether the hub dials the cluster's Pods at their addresses. Never those of an unknown one."""
        return cluster == HUB or ((member := self.get(cluster)) is not None and not member.has_connector)

    def has_left(self, name: str) -> bool:
        """Whether the cluster is removed or no longer wanted, as opposed to unreachable.

        The answer is as old as `cache`, so check that the cache is fresh before deleting anything.
        """
        member = self.get(name)
        return name not in self._clusters and not (member and self._wanted(member)) and self.cache.loaded(HUB)

    def review(self) -> None:
        self._due.set()

    async def run(self) -> NoReturn:
        while True:
            self._due.clear()
            await self._adjust()
            await (wait_for_event(self._due, RETRY_SECONDS) if self.problems else self._due.wait())

    async def _adjust(self) -> None:
        wanted = {member.name: member for member in self.all() if self._wanted(member)}
        for name, (uid, _) in list(self._connected.items()):
            if name not in wanted or wanted[name].uid != uid:
                del self._connected[name]
                await self._clusters.disconnect(name)
        problems = {}
        for name, member in wanted.items():
            try:
                await self._connect(member)
            except (CredentialsError, KubeError) as error:
                problems[name] = str(error)
                if isinstance(error, CredentialsError) and name in self._connected:
                    # Credentials that have been replaced, even by bad ones, are no longer ours to use.
                    self._connected[name] = member.uid, None
                    await self._clusters.revoke(name, str(error))
                if self.problems.get(name) != problems[name]:
                    log.info("cannot connect", cluster=name, why=problems[name])
        self.problems = problems
        self._caches.adjust()

    async def _connect(self, member: Member) -> None:
        if member.is_new and member.name not in self._connected:
            return  # It is joining, which is no problem. Its first status brings another round.
        if not member.connection_revision:
            raise CredentialsError("cluster-synchro has not accepted its credentials")
        if self._connected.get(member.name) == (member.uid, member.connection_revision):
            return
        whole = await self.cache.get_live_json(member.key)
        if whole is None or whole["metadata"]["uid"] != member.uid:
            return  # That change brings another round.
        connection, _ = await read_connection(self._clusters.kube(HUB), self._system_namespace, whole)
        await self._clusters.connect(member.name, connection, probe_seconds=self._probe_seconds)
        self._connected[member.name] = member.uid, member.connection_revision
