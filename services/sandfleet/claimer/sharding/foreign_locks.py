"""The locks in other shards' namespaces, for the claims whose record NATS no longer has (G2)."""

import asyncio
import contextlib
import math
import sys
import time
from collections.abc import Callable
from typing import NoReturn

from sandfleet.bus import Bus, BusError
from sandfleet.claimer.model.locks import LockHistory
from sandfleet.claimer.model.record import KEPT_SECONDS, ClaimKey, Entry, Record
from sandfleet.claimer.model.recovery import recovered_record
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.settings import ClaimerSettings
from sandfleet.claimer.state.clusters import ClusterSelection
from sandfleet.claimer.state.record_store import RecordStore
from sandfleet.kube import HUB, KubeError
from sandfleet.resources.names import CLAIM_LABEL, OWNER_LABEL
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.signals import KeyedLocks
from sandfleet.runtime.tasks import for_each, wait_for_event

# So a lock is listed before its record expires.
LIST_SECONDS = KEPT_SECONDS / 2
CHECK_SECONDS = 5
_ANY_NAMESPACE = ""


class ForeignLocks:
    """Notes where such locks were when the claimed sandboxes were last listed, in about 100 bytes each.

    A later lock has its record, since every loss of records is followed by another list.
    """

    def __init__(
        self, sandboxes: Cache[CachedSandbox], clusters: ClusterSelection, owns: Callable[[str], bool]
    ) -> None:
        self._sandboxes = sandboxes
        self._clusters = clusters
        self._owns = owns
        self._namespaces: dict[str, dict[int, str]] = {}
        """By cluster, and by the hash of the claim's key."""
        self._listed_at: dict[str, float] = {}
        self._listing: KeyedLocks[str] = KeyedLocks()
        self._due = asyncio.Event()
        clusters.changed.connect(self._due.set)
        clusters.connections.changed.connect(self._due.set)

    async def relist_claimed(self) -> None:
        """In place of `Relister.relist_claimed`. `run` makes up for a member that fails."""
        await self._clusters.wait_until_connected()
        self._listed_at.clear()
        connected = self._clusters.connected()
        await for_each(connected, self._list, at_once=len(connected))

    async def run(self) -> NoReturn:
        while True:
            await wait_for_event(self._due, CHECK_SECONDS)
            self._due.clear()
            for gone in self._namespaces.keys() - set(self._clusters.connected()):
                del self._namespaces[gone]
                self._listed_at.pop(gone, None)
            if HUB in self._namespaces:  # Until then `relist_claimed` is to come.
                due = list(filter(self._is_due, self._clusters.reachable()))
                with contextlib.suppress(KubeError):
                    await for_each(due, self._list, at_once=len(due))

    def may_have(self, key: ClaimKey) -> bool:
        code = hash(key)
        return any(code in namespaces for namespaces in self._namespaces.values())

    async def find(self, key: ClaimKey) -> list[CachedSandbox]:
        """Those that still exist in a reachable cluster."""
        found: list[CachedSandbox] = []
        for cluster in self._clusters.reachable():
            if (namespace := self._namespaces.get(cluster, {}).get(hash(key))) is not None:
                labels = f"{OWNER_LABEL}={key.owner},{CLAIM_LABEL}={key.id}"
                await self._sandboxes.relist(cluster, namespace, labels, on_item=found.append)
        return found

    def _is_due(self, cluster: str) -> bool:
        is_old = time.monotonic() > self._listed_at.get(cluster, -math.inf) + LIST_SECONDS
        return is_old and not self._listing[cluster].locked()

    async def _list(self, cluster: str) -> None:
        """Claims must not wait for a member, so only the hub's error is raised."""
        namespaces: dict[int, str] = {}

        def note(sandbox: CachedSandbox) -> None:
            if sandbox.holder and not self._owns(sandbox.home_namespace):
                code, namespace = hash(sandbox.holder.claim), sys.intern(sandbox.key.namespace)
                namespaces[code] = (
                    namespace if namespaces.get(code, namespace) == namespace else _ANY_NAMESPACE
                )

        async with self._listing[cluster]:
            self._listed_at.pop(cluster, None)
            try:
                await self._sandboxes.relist(cluster, "", CLAIM_LABEL, on_item=note)
            except KubeError:
                if cluster == HUB:
                    raise
            else:
                self._namespaces[cluster], self._listed_at[cluster] = namespaces, time.monotonic()


class ShardRecords(RecordStore):
    """Shows a claim whose record is lost as its lock in another shard tells it.

    So the same id for another namespace is a conflict, as it is on a claimer that caches every sandbox.
    """

    def __init__(
        self,
        bus: Bus,
        settings: ClaimerSettings,
        has_caches: Callable[[], bool],
        foreign: ForeignLocks,
        now: Callable[[], float],
    ) -> None:
        super().__init__(bus, settings, has_caches)
        self._foreign = foreign
        self._now = now

    async def blank(self, key: ClaimKey) -> Entry[Record]:
        entry = await super().blank(key)  # First, since it waits for the list that follows a loss.
        return await self.load(key) if self._foreign.may_have(key) else entry

    async def load(self, key: ClaimKey) -> Entry[Record]:
        entry = await super().load(key)
        if (entry.record and entry.record.sandbox) or not self._foreign.may_have(key):
            return entry
        try:
            recovered = recovered_record(await self._foreign.find(key), entry.record, self._now())
        except KubeError as error:
            raise BusError(f"the record of claim {key.id} cannot be recovered: {error}") from error
        return entry._replace(record=LockHistory().account(entry.record, recovered)) if recovered else entry
