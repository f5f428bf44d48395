"""snapshot, snapshots and delete-snapshot."""

import heapq
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from sandfleet.claimer.audit.sandboxes import SandboxAudit
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.model.snapshot import CachedSnapshot, describe, failure_of, object_name
from sandfleet.claimer.operations.lifecycle import PendingReply
from sandfleet.claimer.state.owners import Owners
from sandfleet.claimer.state.sandbox_index import SandboxIndex
from sandfleet.claimer.state.snapshots import Snapshots
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.replies import GetReply, State
from sandfleet.messages.requests import GetRequest
from sandfleet.messages.snapshots import (
    DeleteSnapshotRequest,
    SnapshotReply,
    SnapshotRequest,
    SnapshotsReply,
    SnapshotsRequest,
    page_token_of,
)
from sandfleet.resources.sandboxes.checkpoint import Phase
from sandfleet.resources.schemas.checkpoint_models import NEVER
from sandfleet.runtime.audit.callers import current_actor


@dataclass(frozen=True)
class SnapshotOperations:
    """Creates and deletes Checkpoints for owners. The snapshot keeper does the saving, and has the quotas."""

    get: Callable[[str, GetRequest], Awaitable[GetReply]]
    index: SandboxIndex
    owners: Owners
    snapshots: Snapshots
    audit: SandboxAudit

    async def take(self, owner: str, request: SnapshotRequest) -> PendingReply:
        name, ttl = object_name("snapshot", owner, request.id), _ttl_of(request)
        snapshot = await self.snapshots.made_as(owner, name)
        if snapshot is None:
            spec = {"snapshotName": request.name, "ttlAfterFinished": ttl}
            given = {field: value for field, value in spec.items() if value}
            snapshot = await self.snapshots.create(owner, name, await self.source(owner, request), given)
            self.audit.snapshot_requested(snapshot, current_actor.get())
        if snapshot.deleting:
            message = f"the earlier snapshot of request {request.id} is still being deleted"
            raise SandfleetError(Code.UNAVAILABLE, message)
        source = request.sandbox or (await self.get(owner, request)).sandbox.id
        if (snapshot.source_id, snapshot.name, snapshot.ttl) != (source, request.name, ttl):
            raise SandfleetError(Code.CONFLICT, f"request {request.id} was made before with another body")
        return partial(self._outcome, owner, snapshot, request.wait_seconds)

    async def source(self, owner: str, request: GetRequest) -> CachedSandbox:
        """The sandbox that the request names, if its files can be saved now."""
        info = (await self.get(owner, request)).sandbox
        self.owners.policy(owner).check_namespace(owner, info.namespace)
        sandbox = self.index.by_id.first(info.id)
        if info.state != State.RUNNING or not (sandbox and sandbox.holder):
            why = f" ({info.reason})" if info.reason else ""
            message = f"sandbox {info.id} is {info.state}{why}, and only a running one can be saved"
            is_passing = info.state in (State.STARTING, State.UNREACHABLE)
            raise SandfleetError(Code.WRONG_STATE, message, retryable=is_passing)
        if not sandbox.agent_plan:
            message = f"sandbox {info.id} has no initialised agent (spec.agent), which a save needs"
            raise SandfleetError(Code.INVALID, message)
        return sandbox

    async def list_snapshots(self, owner: str, request: SnapshotsRequest) -> SnapshotsReply:
        owned = await self.snapshots.current(owner)
        if not owned:  # An empty list must not hide that there can be none.
            await self.snapshots.check_keeper()
        wanted = (
            describe(each, owned)
            for each in owned
            if each.is_listed
            and request.namespace in (None, each.key.namespace)
            and request.sandbox in (None, each.source_id)
        )
        older = (
            info for info in wanted if not request.page_token or page_token_of(info) < request.page_token
        )
        found = heapq.nlargest(request.limit + 1, older, key=page_token_of)
        page = found[: request.limit]
        return SnapshotsReply(
            snapshots=page, next_page_token=page_token_of(page[-1]) if len(found) > len(page) else None
        )

    async def delete(self, owner: str, request: DeleteSnapshotRequest) -> SnapshotReply:
        snapshot = await self.snapshots.find(owner, request.snapshot, request.namespace)
        info = describe(snapshot, self.snapshots.cached(owner))
        await self.snapshots.delete(snapshot)
        return SnapshotReply(snapshot=info)

    async def _outcome(self, owner: str, snapshot: CachedSnapshot, seconds: float) -> SnapshotReply:
        snapshot = await self.snapshots.wait(snapshot, seconds)
        if snapshot.phase is Phase.FAILED:
            await self.snapshots.delete(snapshot)  # So that a repeat tries afresh, as a claim's does.
            failure = failure_of(snapshot)
            # Clients repeat these two by themselves, and would stop the sandbox for one save after another.
            is_repeated = failure.code in (Code.UNAVAILABLE, Code.OVERLOADED)
            raise SandfleetError(failure.code, failure.message, failure.retryable and not is_repeated)
        return SnapshotReply(snapshot=describe(snapshot, self.snapshots.cached(owner)))


def _ttl_of(request: SnapshotRequest) -> str | None:
    if request.keep_forever:
        return NEVER
    return f"{math.ceil(request.retention_seconds)}s" if request.retention_seconds else None
