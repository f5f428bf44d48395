"""Holds an owner to its maxSandboxes across shards."""

import math
from collections.abc import Callable

from sandfleet.bus import BusError
from sandfleet.claimer.model.record import ClaimKey, Entry
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.sharding.model.counting import Tally, tally, total
from sandfleet.claimer.sharding.shards import Shards
from sandfleet.claimer.state.clusters import ClusterSelection
from sandfleet.claimer.state.owners import Owners
from sandfleet.claimer.state.quota import Quota, QuotaEntry, QuotaLedger, over_quota
from sandfleet.claimer.state.record_store import RecordStore
from sandfleet.claimer.state.sandbox_index import SandboxIndex
from sandfleet.kube import Key, KubeError
from sandfleet.messages.base import Model
from sandfleet.messages.errors import SandfleetError
from sandfleet.resources.names import OWNER_LABEL
from sandfleet.runtime.shard_scope import holds

COUNT = "count"
# A sandbox can also come without an admission, as with a member that is added again.
TRUSTED_SECONDS = 10


class Count(Model):
    owner: str
    claim: str
    admissions: list[QuotaEntry]
    but: tuple[str, ...] = ()
    """Shards whose namespaces another counts."""


class ShardQuota(Quota):
    """The ledger also holds a *ceiling*, which each admission raises by one, and no release lowers.

    Below the limit, that is enough. At the limit, the shards count what the owner really holds.
    """

    def __init__(
        self,
        records: RecordStore,
        index: SandboxIndex,
        now: Callable[[], float],
        shards: Shards,
        owners: Owners,
        clusters: ClusterSelection,
    ) -> None:
        super().__init__(records, index, now)
        self._shards = shards
        self._owners = owners
        self._clusters = clusters
        self._counted: dict[str, tuple[int, int | None]] = {}
        """The owners that were counted lately: after which reconnection, and under which policy."""
        self._bases: dict[str, tuple[int, int | None]] = {}
        """The same, for a ceiling that is yet to be stored."""
        self._trusted_until = -math.inf

    async def admit(
        self, key: ClaimKey, limit: int | None, sandbox: Key, uid: str = "", version: int = 0
    ) -> None:
        await super().admit(key, limit, sandbox, uid, version)
        if basis := self._bases.pop(key.owner, None):
            self._counted[key.owner] = basis

    async def count_own(self, question: Count) -> Tally:
        # It waits until Kubernetes has been listed, if NATS has been away.
        await self._records.blank(ClaimKey(question.owner, question.claim))
        await self._catch_up(question.owner)

        def counts(sandbox: CachedSandbox | None) -> bool:
            return not (sandbox and any(holds(other, sandbox.home_namespace) for other in question.but))

        def is_decided(admission: QuotaEntry) -> bool:
            return self._is_decided(admission) and counts(self._index.cache.get(Key(*admission.sandbox)))

        held = filter(counts, self._index.by_owner[question.owner])
        return tally(held, question.admissions, is_decided, question.claim, self._now())

    async def _check_room(
        self, key: ClaimKey, limit: int, entry: Entry[QuotaLedger], others: list[QuotaEntry]
    ) -> int | None:
        if self._now() > self._trusted_until:
            self._counted, self._trusted_until = {}, self._now() + TRUSTED_SECONDS
        # NATS may have lost the latest admissions, and an owner without a limit has none.
        basis = entry.generation, self._owners.version(key.owner)
        count = entry.record.ceiling if entry.record and self._counted.get(key.owner) == basis else None
        if count is None or count >= limit:
            count = total(await self._tallies(key, others), others, key.id)
            if count >= limit:
                raise over_quota(key.owner, limit, count)
        self._bases[key.owner] = basis
        return count + 1

    async def _tallies(self, key: ClaimKey, admissions: list[QuotaEntry]) -> list[Tally]:
        def question(but: tuple[str, ...]) -> bytes:
            return Count(owner=key.owner, claim=key.id, admissions=admissions, but=but).encode()

        try:
            return await self._shards.ask_all(COUNT, question, Tally, patience=0)
        except SandfleetError as why:
            try:
                return [await self._count_in_kubernetes(key, admissions)]
            except KubeError as error:  # The claim tries again until its deadline.
                raise BusError(f"{why.message}, and {error}") from error

    async def _count_in_kubernetes(self, key: ClaimKey, admissions: list[QuotaEntry]) -> Tally:
        """While a shard is away. It fails if a member does not answer, since that may have any number."""
        cache, decided, held = self._index.cache, set[int](), list[CachedSandbox]()
        for admission in admissions:
            if self._is_decided(admission) or await self._is_decided_live(admission):
                decided.add(id(admission))
        for cluster in {*self._clusters.connected(), *self._clusters.unknown()}:
            await cache.relist(cluster, "", f"{OWNER_LABEL}={key.owner}", on_item=held.append)
        verified = (sandbox for sandbox in held if sandbox.holder)
        return tally(verified, admissions, lambda each: id(each) in decided, key.id, self._now())

    async def _is_decided_live(self, admission: QuotaEntry) -> bool:
        sandbox = await self._index.cache.get_live(Key(*admission.sandbox))
        if not admission.uid:  # A sandbox that is missing may be yet to be created.
            return sandbox is not None and sandbox.locked
        return sandbox is None or (sandbox.uid, sandbox.version) != (admission.uid, admission.version)
