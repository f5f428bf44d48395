"""Finds a claimed sandbox, also when the cache lags or the sandbox has ended."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sandfleet.claimer.model.locks import LockHistory
from sandfleet.claimer.model.record import ClaimKey, Entry, Record
from sandfleet.claimer.model.recovery import recovered_record
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.state.clusters import ClusterSelection
from sandfleet.claimer.state.record_store import RecordStore
from sandfleet.claimer.state.relist import Relister
from sandfleet.claimer.state.sandbox_index import SandboxIndex
from sandfleet.claimer.state.unstored import Endings
from sandfleet.kube import KubeError
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.replies import SandboxInfo

LOOK_FOR_SECONDS = 10


@dataclass(frozen=True)
class SandboxFinder:
    """Asks the cache, then the endings, and then Kubernetes, before it calls a sandbox unknown."""

    index: SandboxIndex
    relister: Relister
    clusters: ClusterSelection
    records: RecordStore
    endings: Endings
    now: Callable[[], float]

    async def find(
        self, owner: str | None, sandbox_id: str, *, also_unverified: bool = False
    ) -> CachedSandbox | SandboxInfo | None:
        """The sandbox that the owner holds, or else how it ended. None stands for any owner."""
        ended = None if self.index.by_id.count(sandbox_id) else await self.ending(owner, sandbox_id)
        if not ended and not self.index.by_id.count(sandbox_id):
            try:
                left_out = await self.relister.relist_owner(owner, LOOK_FOR_SECONDS)
            except KubeError:
                if not self.index.by_id.count(sandbox_id):
                    raise
            else:
                await self._check_not_missed(owner, sandbox_id, left_out)
        sandbox = await self._locked(sandbox_id)
        if sandbox and owner in (None, sandbox.owner) and (sandbox.holder or also_unverified):
            return sandbox
        return ended or await self.ending(owner, sandbox_id)

    async def _check_not_missed(self, owner: str | None, sandbox_id: str, left_out: Sequence[str]) -> None:
        """A member that was not listed spoils the answer, but only for an id that was handed out there."""
        if self.index.by_id.count(sandbox_id) or not left_out:
            return
        if (member := await self.records.cluster_of(owner, sandbox_id)) in left_out:
            raise SandfleetError(
                Code.UNAVAILABLE, f"sandbox {sandbox_id} is in {member}, which does not answer"
            )

    async def _locked(self, sandbox_id: str) -> CachedSandbox | None:
        sandbox = self.index.by_id.first(sandbox_id)
        if sandbox and not sandbox.locked:  # News of its claim may still be on the way.
            sandbox = await self.index.cache.get_live(sandbox.key)
        return sandbox if sandbox and sandbox.id == sandbox_id and sandbox.locked else None

    def doubt_of_absence(self, name: str) -> SandfleetError | None:
        """Why a sandbox that was not found may exist all the same."""
        if unknown := self.clusters.unknown():
            return SandfleetError(
                Code.UNAVAILABLE, f"sandbox {name} may be in {unknown[0]}, which cannot be listed"
            )
        return None

    def no_such_sandbox(self, owner: str | None, name: str) -> SandfleetError:
        """None stands for an administrator."""
        if doubt := self.doubt_of_absence(name):
            return doubt
        message = f"{owner} has no sandbox {name}" if owner else f"no sandbox has the id {name}"
        if owner and self.index.by_claim.count(ClaimKey(owner, name)):
            message += ", but has a claim of that id: give it as the claim (--claim)"
        return SandfleetError(Code.NOT_FOUND, message)

    async def served_by(self, record: Record) -> CachedSandbox | None:
        """The sandbox that a claim has locked, if it still exists."""
        assert record.intent
        if self.clusters.has_left(record.intent.cluster):
            return None
        sandbox = self.index.cache.get(record.intent.key)
        if not (sandbox and sandbox.locked_by(record.intent)) or (record.sandbox and sandbox.in_setup):
            sandbox = await self.index.cache.get_live(record.intent.key)
        return sandbox if sandbox and sandbox.locked_by(record.intent) else None

    async def ending(self, owner: str | None, sandbox_id: str) -> SandboxInfo | None:
        """None stands for any owner."""
        ended = await self.endings.find(sandbox_id)
        return ended if ended and owner in (None, ended.owner) else None

    async def load_claim(self, key: ClaimKey) -> tuple[Entry[Record], bool]:
        """The claim's record, and whether it had to be recovered from a lock that NATS has lost."""
        entry = await self.records.load(key)
        if recovered := recovered_record(self.index.by_claim[key], entry.record, self.now()):
            return entry._replace(record=LockHistory().account(entry.record, recovered)), True
        return entry, False
