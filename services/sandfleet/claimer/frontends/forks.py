"""The verb fork: one private snapshot, and an ordinary claim from it for each child."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from sandfleet.claimer.agent_setup.initializer import AgentInitializer
from sandfleet.claimer.allocation.active_claims import ActiveClaims
from sandfleet.claimer.model.agent_plan import SetupProblem, lacking
from sandfleet.claimer.model.fork import child_request, fork_digest
from sandfleet.claimer.model.record import NO_RECORD, ClaimKey, Record
from sandfleet.claimer.model.request import SubmittedClaim
from sandfleet.claimer.model.snapshot import CachedSnapshot, failure_of, object_name
from sandfleet.claimer.operations.lifecycle import PendingReply
from sandfleet.claimer.operations.release import Releases
from sandfleet.claimer.operations.snapshots import SnapshotOperations
from sandfleet.claimer.state.nats_clock import NatsClock
from sandfleet.claimer.state.presenter import SandboxPresenter
from sandfleet.claimer.state.sandbox_finder import SandboxFinder
from sandfleet.claimer.state.snapshots import Snapshots
from sandfleet.kube import KubeError
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.placeholders import check_placeholders
from sandfleet.messages.replies import ClaimResult
from sandfleet.messages.reports import BatchStoppedRequest
from sandfleet.messages.requests import ClaimRequest
from sandfleet.messages.snapshots import ForkReply, ForkRequest
from sandfleet.resources.sandboxes.checkpoint import Phase
from sandfleet.runtime.audit.callers import current_actor
from sandfleet.runtime.sandboxes.snapshots import release
from sandfleet.runtime.signals import Signal
from sandfleet.runtime.tasks import Spawn

SAVE_SECONDS = 3600
MAX_FORKS_PER_OWNER = 100
NO_ROOM_SECONDS = 1
POLL_SECONDS = 0.25
# By how much a child's outcome may follow its timeout.
LATE_SECONDS = 10
# A reply must fit NATS's default limit of 1 MiB.
MAX_REPLY_BYTES = 768 << 10


@dataclass(eq=False)
class Forks:
    """A fork has no record of its own. Its Checkpoint and its children's records let any claimer go on.

    A child's outcome is final, and no snapshot is taken once a child has begun. So all children have the
    same files, however many copies of the request come.
    """

    operations: SnapshotOperations
    snapshots: Snapshots
    claims: ActiveClaims
    releases: Releases
    finder: SandboxFinder
    presenter: SandboxPresenter
    agents: AgentInitializer
    nats_clock: NatsClock
    spawn: Spawn
    now: Callable[[], float]

    def __post_init__(self) -> None:
        self._under_way: dict[tuple[str, str], asyncio.Task[list[ClaimResult] | Exception]] = {}
        self.stopped: Signal[[str, str, BatchStoppedRequest]] = Signal()
        """With the owner, and what the ids of the children's claims begin with."""

    async def fork(self, owner: str, request: ForkRequest) -> PendingReply:
        check_placeholders(request.network)
        key = owner, fork_digest(request)
        if key not in self._under_way:
            if sum(other == owner for other, _ in self._under_way) >= MAX_FORKS_PER_OWNER:
                raise SandfleetError(Code.OVERLOADED, f"{owner} has {MAX_FORKS_PER_OWNER} forks under way")
            self._under_way[key] = self.spawn(self._run(owner, request))
        return partial(self._reply, owner, request, self._under_way[key])

    async def _reply(
        self, owner: str, request: ForkRequest, forking: asyncio.Task[list[ClaimResult] | Exception]
    ) -> ForkReply:
        await asyncio.wait([forking], timeout=request.wait_seconds)
        if not forking.done():
            name = object_name("fork", owner, request.id)
            sizes = (each.size_bytes for each in self.snapshots.cached(owner) if each.key.name == name)
            return ForkReply(id=request.id, done=False, saved_bytes=max(sizes, default=0))
        if isinstance(outcome := forking.result(), Exception):
            raise outcome
        reply = ForkReply(id=request.id, done=True, children=outcome)
        if len(reply.encode()) > MAX_REPLY_BYTES:
            for sandbox in filter(None, (child.sandbox for child in outcome)):
                sandbox.labels, sandbox.annotations, sandbox.network = {}, {}, None
        return reply

    async def _run(self, owner: str, request: ForkRequest) -> list[ClaimResult] | Exception:
        try:
            return await self._children(owner, request)
        except Exception as error:  # For whoever waits. Raised here, it would end the claimer.
            return error
        finally:
            del self._under_way[owner, fork_digest(request)]

    async def _children(self, owner: str, request: ForkRequest) -> list[ClaimResult]:
        began_at, digest = self.nats_clock.now(), fork_digest(request)
        keys = [ClaimKey(owner, f"{request.id}-{index}") for index in range(request.count)]
        records = [await self._record(key) for key in keys]
        for key, record in zip(keys, records, strict=True):
            if record.digest not in (None, digest):
                problem = (
                    f"a child's id, {key.id}, was used before by a claim, or by a fork with another body"
                )
                raise SandfleetError(Code.CONFLICT, problem)
        if all(map(_has_outcome, records)):
            return [await self._stored(key, None) for key in keys]
        has_begun = any(record.digest for record in records)
        try:
            inherited, source_id, snapshot = await self._prepare(owner, request, may_save=not has_begun)
        except SandfleetError as error:
            if error.code in (Code.UNAVAILABLE, Code.OVERLOADED, Code.CONFLICT):
                raise
            await self._wait_for_other_claimer(owner, request, keys)
            if not has_begun and (await self._record(keys[0])).digest != digest:
                raise
            return [await self._stored(key, error) for key in keys]
        # From when the fork began, so that a release of its batch during the save cancels the children.
        timeout = self.nats_clock.now() - began_at + request.timeout_seconds

        async def child(key: ClaimKey) -> ClaimResult:
            if (await self._record(key)).error:
                return await self._stored(key, None)
            own = inherited.model_copy(
                update={"id": key.id, "snapshot": snapshot.id, "timeout_seconds": timeout}
            )
            claim = SubmittedClaim(
                owner, own, digest, 0, began_at, forked_from=source_id, actor=current_actor.get()
            )
            while (result := await self.claims.outcome(claim)) is None:
                await asyncio.sleep(NO_ROOM_SECONDS)
            return result

        children = await asyncio.gather(*map(child, keys))
        with contextlib.suppress(KubeError):  # The hold lapses by itself.
            await release(self.snapshots.hub, snapshot, request.id)
        return children

    async def _prepare(
        self, owner: str, request: ForkRequest, *, may_save: bool
    ) -> tuple[ClaimRequest, str, CachedSnapshot]:
        """Returns what the children inherit, the source's id, and the complete snapshot."""
        source, name = await self.operations.source(owner, request), object_name("fork", owner, request.id)
        try:
            inherited = child_request(request, source, await self.agents.keep_variables(source, {}))
        except SetupProblem as problem:
            raise SandfleetError(Code.SETUP_FAILED, f"sandbox {source.id}: {problem}") from problem
        if refusal := lacking(inherited, source.features):
            raise SandfleetError(Code.INVALID, refusal)
        snapshot = await self.snapshots.made_as(owner, name)
        if snapshot is None and not may_save:
            raise SandfleetError(Code.NOT_FOUND, f"fork {request.id} has ended without this child")
        if snapshot is None:
            until = self.now() + SAVE_SECONDS + request.timeout_seconds
            snapshot = await self.snapshots.create(
                owner, name, source, {"private": True}, (request.id, until)
            )
        if snapshot.source_id != source.id:
            raise SandfleetError(Code.CONFLICT, f"the id {request.id} was used before with another body")
        snapshot = await self.snapshots.wait(snapshot, SAVE_SECONDS)
        if snapshot.phase is Phase.FAILED:
            failure = failure_of(snapshot)
            error = SandfleetError(
                failure.code, f"{failure.message}; fork again with a new id", retryable=False
            )
        elif not snapshot.is_finished:
            await self.snapshots.delete(snapshot)
            error = SandfleetError(Code.TIMEOUT, f"sandbox {source.id} was not saved within {SAVE_SECONDS} s")
        else:
            return inherited, source.id, snapshot
        stop = BatchStoppedRequest.at(
            error.info, request.batch or request.id, request.count, source.home_namespace
        )
        self.stopped.emit(owner, request.id, stop)
        raise error

    async def _wait_for_other_claimer(self, owner: str, request: ForkRequest, keys: list[ClaimKey]) -> None:
        """One that began the fork while its source ran needs that no more, and may still be going on."""
        snapshot = await self.snapshots.made_as(owner, object_name("fork", owner, request.id))
        if snapshot is None:
            return
        try:
            snapshot = await self.snapshots.wait(snapshot, SAVE_SECONDS)
        except SandfleetError as error:
            if error.code != Code.CANCELLED:
                raise
            return  # The snapshot goes when the fork ends.
        if snapshot.phase is not Phase.SUCCEEDED:
            return
        give_up_at = (snapshot.completed_at or 0) + request.timeout_seconds + LATE_SECONDS
        for key in keys:
            while not _has_outcome(record := await self._record(key)):
                if self.now() > max(give_up_at, record.deadline + LATE_SECONDS):
                    break
                await asyncio.sleep(POLL_SECONDS)

    async def _record(self, key: ClaimKey) -> Record:
        return (await self.finder.load_claim(key))[0].record or NO_RECORD

    async def _stored(self, key: ClaimKey, cause: SandfleetError | None) -> ClaimResult:
        """With a `cause`, the fork cannot go on, and a child that has no outcome fails with that."""
        was_cancelled = cause is not None and await self.releases.cancel_if_pending(key)
        record = await self._record(key)
        if record.sandbox:
            sandbox = await self.presenter.describe_served(record)
            return ClaimResult(id=key.id, status="claimed", sandbox=sandbox, metrics=record.metrics)
        error = cause.info if cause and (was_cancelled or not record.error) else record.error
        return ClaimResult(id=key.id, status="failed", error=error, metrics=record.metrics)


def _has_outcome(record: Record) -> bool:
    return bool(record.sandbox or record.error)
