"""Freezes, saves, thaws and restores sandboxes, as far as each Sandbox says that this is still to do."""

import asyncio
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import structlog

from sandfleet import tracing
from sandfleet.claimer.agent_setup.initializer import AgentInitializer
from sandfleet.claimer.agent_setup.preparer import Preparer
from sandfleet.claimer.model import pause as patches
from sandfleet.claimer.model.agent_plan import SetupProblem
from sandfleet.claimer.model.pause import Work, next_work
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.model.snapshot import CachedSnapshot, failure_of
from sandfleet.claimer.network.pusher import Pusher
from sandfleet.claimer.state.owners import Owners
from sandfleet.claimer.state.sandbox_index import SandboxIndex
from sandfleet.claimer.state.sandbox_writer import SandboxWriter
from sandfleet.claimer.state.snapshots import Snapshots
from sandfleet.envd.caller import (
    AgentError,
    AgentRefused,
    AgentTooOld,
    AgentUnavailable,
    ContainerRestarted,
    NotIdle,
    StillPreparing,
)
from sandfleet.envd.identity import Identity
from sandfleet.envd.preparation import Stage
from sandfleet.envd.snapshots import MAX_SECONDS
from sandfleet.kube import HUB, Json, Key, KubeError
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.replies import ClaimMetrics
from sandfleet.resources.sandboxes.checkpoint import Phase
from sandfleet.resources.sandboxes.pauses import annotating, back_to_paused, new_pause_id
from sandfleet.resources.sandboxes.sandbox import FROZEN, NOT_RESTORED
from sandfleet.resources.sandboxes.traces import trace_of
from sandfleet.resources.schemas.checkpoint_models import NEVER
from sandfleet.runtime.backoff import backoff_seconds
from sandfleet.runtime.sandboxes.snapshots import restore
from sandfleet.runtime.tasks import Spawn, race
from sandfleet.runtime.telemetry.event_stream import Events

# How long a save waits for an agent or a snapshot keeper that does not answer.
PATIENCE_SECONDS = 20
# The longest that the snapshot keeper allows a save, and as long again for its turn.
SAVE_SECONDS = 2 * MAX_SECONDS
FREEZES_AT_ONCE_PER_OWNER = 32
PUSH_SECONDS = 5
FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 0.05, 5
FIRST_RESAVE_SECONDS, LONGEST_RESAVE_SECONDS = 2, 300

log = structlog.get_logger()


Event = tuple[str, str, str | None]
"""Its kind, what it says of the sandbox, and its reason."""


class Outcome(NamedTuple):
    patch_for: Callable[[CachedSandbox], Json]
    event: Event | None = None


@dataclass(eq=False)
class _Progress:
    """What this replica knows beyond the Sandbox."""

    is_thawed: bool = False
    problem: str | None = None
    tries: int = 0
    failing_since: float | None = None


@dataclass(eq=False)
class PauseDriver:
    """Every replica drives every pause. Each step can be repeated, and ends in a guarded write (G12)."""

    index: SandboxIndex
    writer: SandboxWriter
    owners: Owners
    snapshots: Snapshots
    agents: AgentInitializer
    preparer: Preparer
    firewalls: Pusher
    events: Events
    spawn: Spawn
    now: Callable[[], float]

    def __post_init__(self) -> None:
        self._under_way: dict[str, _Progress] = {}
        self._freezes = weakref.WeakValueDictionary[str | None, asyncio.Semaphore]()

    def on_sandbox_change(self, old: CachedSandbox | None, new: CachedSandbox | None) -> None:
        if new and (progress := self._under_way.get(new.id)):
            progress.is_thawed &= old is not None and old.pause == new.pause
        elif new and next_work(new):
            self._under_way[new.id] = _Progress()
            self.spawn(self._drive(new.id))

    def has_thawed(self, sandbox: CachedSandbox) -> bool:
        """Whether its agent serves again, which spares a resume the wait for the last write."""
        return sandbox.id in self._under_way and self._under_way[sandbox.id].is_thawed

    def problem_of(self, sandbox: CachedSandbox) -> str | None:
        return self._under_way[sandbox.id].problem if sandbox.id in self._under_way else None

    async def _drive(self, sandbox_id: str) -> None:
        try:
            while (sandbox := self.index.by_id.first(sandbox_id)) and (work := next_work(sandbox)):
                await self._advance(sandbox, work)
        finally:
            del self._under_way[sandbox_id]

    async def _advance(self, sandbox: CachedSandbox, work: Work) -> None:
        progress, outcomes = self._under_way[sandbox.id], list[Outcome]()

        async def attempt() -> None:
            outcomes.append(await self._do(sandbox, work))

        try:
            with tracing.child(work.name.lower(), trace_of(sandbox, self.now())) as span:
                span.describe(sandbox=sandbox.id)
                await race(attempt(), self._until_overtaken(sandbox))
                for outcome in outcomes:
                    await self._write(sandbox, outcome)
        except Exception as error:  # Unexpected ones too: one bad sandbox must not stop the claimer.
            if not isinstance(error, AgentError | KubeError | SandfleetError):
                log.exception("a step of a pause failed unexpectedly", sandbox=sandbox.id)
            if isinstance(error, StillPreparing):  # The agent has made us wait already.
                progress.tries = 0
            progress.problem = error.message if isinstance(error, SandfleetError) else str(error)
            seconds = backoff_seconds(
                progress.tries, first=FIRST_RETRY_SECONDS, longest=LONGEST_RETRY_SECONDS
            )
            progress.tries += 1
            await race(asyncio.sleep(seconds), self._until_overtaken(sandbox))
        if not self._at_same_stage(sandbox):
            progress.problem, progress.tries, progress.failing_since = None, 0, None

    async def _do(self, sandbox: CachedSandbox, work: Work) -> Outcome:
        match work:
            case Work.BEGIN:
                policy = self.owners.policy(sandbox.owner or "")
                return Outcome(lambda latest: patches.begin_patch(latest, policy, new_pause_id(), self.now()))
            case Work.SAVE:
                return await self._freeze_and_save(sandbox)
            case Work.END:
                return Outcome(patches.end_patch)
            case Work.THAW:
                return await self._thaw(sandbox)
            case Work.RESTORE:
                return await self._restore(sandbox)

    async def _freeze_and_save(self, sandbox: CachedSandbox) -> Outcome:
        pause, progress = sandbox.pause, self._under_way[sandbox.id]
        assert pause
        if pause.failed_at is not None:
            wait = backoff_seconds(
                pause.failures - 1, first=FIRST_RESAVE_SECONDS, longest=LONGEST_RESAVE_SECONDS
            )
            await asyncio.sleep(pause.failed_at + wait - self.now())
        try:
            await self._freeze(sandbox)
            snapshot = await self._save(sandbox)
        except NotIdle:
            event: Event = "pause_called_off", "is in use again, and runs on", None
            return Outcome(lambda latest: patches.call_off_patch(latest, self.now()), event)
        except AgentTooOld as error:
            why = str(error)
            event = "pause_failed", f"can keep only its volumes: {why}", Code.INVALID
            return Outcome(lambda latest: patches.cannot_save_patch(latest, why, self.now()), event)
        except ContainerRestarted:
            return self._after_restart()
        except AgentRefused as error:
            return self._not_saved(SandfleetError(Code.SETUP_FAILED, str(error)))
        except (AgentUnavailable, KubeError, SandfleetError) as error:
            failure = (
                error if isinstance(error, SandfleetError) else SandfleetError(Code.UNAVAILABLE, str(error))
            )
            if failure.code == Code.OVERLOADED:  # It only waits for its turn.
                progress.failing_since = None
                raise
            progress.failing_since = progress.failing_since or time.monotonic()
            if failure.retryable and time.monotonic() < progress.failing_since + PATIENCE_SECONDS:
                raise
            return self._not_saved(failure)
        if snapshot.phase is not Phase.SUCCEEDED:
            return self._not_saved(failure_of(snapshot))
        return Outcome(lambda latest: patches.saved_patch(latest, snapshot, self.now()))

    async def _freeze(self, sandbox: CachedSandbox) -> None:
        assert sandbox.pause
        if sandbox.pod_uid != sandbox.pause.pod_uid:
            raise AgentRefused("the Pod that was to be frozen is gone")
        turns = self._freezes.setdefault(sandbox.owner, asyncio.Semaphore(FREEZES_AT_ONCE_PER_OWNER))
        async with turns, self.agents.dialer.agent(sandbox) as agent:
            check_container(sandbox, agent.identity)
            await agent.freeze(
                await self.agents.keys.signer(),
                sandbox.pause.id,
                sandbox.generation,
                sandbox.pause.idle_seconds,
            )

    async def _save(self, sandbox: CachedSandbox) -> CachedSnapshot:
        """Returns the Checkpoint once it has succeeded or failed."""
        assert sandbox.pause and sandbox.owner
        spec = {"private": True, "pauseOf": "/".join(sandbox.key), "ttlAfterFinished": NEVER}
        name = sandbox.pause.checkpoint_name
        known = self.snapshots.cache.get(Key(HUB, sandbox.home_namespace, name))
        snapshot = known or await self.snapshots.create(sandbox.owner, name, sandbox, spec)
        if (snapshot.source_id, snapshot.pause_of) != (sandbox.id, sandbox.key):
            raise SandfleetError(Code.CONFLICT, f"the Checkpoint {name} is another sandbox's")
        snapshot = await self.snapshots.wait(snapshot, SAVE_SECONDS)
        if not snapshot.is_finished:
            raise SandfleetError(
                Code.TIMEOUT, f"the save was not over after {SAVE_SECONDS} s", retryable=False
            )
        return snapshot

    def _not_saved(self, error: SandfleetError) -> Outcome:
        event = "pause_failed", f"could not save its files: {error.message}", error.code
        return Outcome(lambda latest: patches.failed_save_patch(latest, error, self.now()), event)

    def _after_restart(self) -> Outcome:
        event = "state_lost", "lost its processes: its container restarted while it was frozen", "restarted"
        return Outcome(lambda latest: patches.restarted_patch(latest, new_pause_id(), self.now()), event)

    async def _thaw(self, sandbox: CachedSandbox) -> Outcome:
        assert sandbox.pause
        if sandbox.pod_uid and sandbox.pod_uid == sandbox.pause.pod_uid:
            await self.firewalls.enforce(sandbox, PUSH_SECONDS)
            try:
                async with self.agents.dialer.agent(sandbox) as agent:
                    check_container(sandbox, agent.identity)
                    await agent.thaw(await self.agents.keys.signer(), sandbox.pause.id, sandbox.generation)
            except ContainerRestarted:
                return self._after_restart()
            except AgentTooOld:  # It has frozen nothing.
                return Outcome(patches.finished_patch)
            except AgentRefused as error:
                if not agent.identity.paused:
                    return Outcome(patches.finished_patch)
                why = str(error)
                event = "resume_failed", f"stays paused: {why}", NOT_RESTORED
                return Outcome(lambda latest: patches.failed_thaw_patch(latest, why), event)
            if agent.identity.initialised and self._at_same_stage(sandbox):
                self._under_way[sandbox.id].is_thawed = True
                self.index.changes.notify(sandbox.key)
        return Outcome(patches.finished_patch)

    async def _restore(self, sandbox: CachedSandbox) -> Outcome:
        await self.firewalls.enforce(sandbox, PUSH_SECONDS)  # A warm Pod still has its pool's rules.
        async with self.agents.dialer.agent(sandbox) as agent:
            identity = agent.identity
        try:
            if not _has_saved_files(sandbox, identity):
                saved = await self._saved_state(sandbox)
                await restore(self.snapshots.bus, saved, sandbox.owner or "", sandbox, identity.boot)
        except SandfleetError as error:
            if (failure := error).retryable:
                raise
            event = "resume_failed", f"did not get its saved files: {failure.message}", failure.code
            return Outcome(lambda latest: patches.failed_restore_patch(latest, failure, self.now()), event)
        try:
            if not sandbox.agent_plan:
                raise SetupProblem("no signing key of the claimer's verifies its lock")
            prepared = await self._prepare(sandbox, identity.boot)
            await self.agents.run(sandbox, {}, ClaimMetrics(), identity.boot)
        except SetupProblem as problem:
            why = f"its agent could not be set up again: {problem}"
            event = "resume_failed", f"stays paused: {why}", NOT_RESTORED
            return Outcome(lambda _: back_to_paused(NOT_RESTORED, why), event)
        if sandbox.pause and sandbox.pause.is_dumped:
            async with self.agents.dialer.agent(sandbox) as agent:
                has_processes = agent.identity.paused
            return Outcome(
                lambda latest: patches.merged(patches.restored_dump_patch(latest, has_processes), prepared)
            )
        return Outcome(lambda latest: patches.merged(patches.finished_patch(latest), prepared))

    async def _prepare(self, sandbox: CachedSandbox, boot: str) -> Json:
        """Returns the patch that notes the outcome."""
        if not sandbox.preparation:
            return {}
        outcome = await self.preparer.finish(sandbox, boot)
        if not outcome.is_usable:
            raise SetupProblem(outcome.problem)
        self.preparer.report(sandbox, outcome)
        return annotating(outcome.annotation())

    async def _saved_state(self, sandbox: CachedSandbox) -> CachedSnapshot:
        assert sandbox.saved
        key, cache = Key(HUB, sandbox.home_namespace, sandbox.saved.name), self.snapshots.cache
        found = cache.get(key) or await cache.get_live(key)
        if found is None or found.uid != sandbox.saved.uid:
            raise SandfleetError(Code.DATA_LOSS, f"its Checkpoint {key.name} is gone")
        return found

    async def _write(self, began_with: CachedSandbox, outcome: Outcome) -> None:
        while latest := self._at_same_stage(began_with):
            if await self.writer.write(latest.key, latest.version, outcome.patch_for(latest)):
                if outcome.event:
                    kind, what, reason = outcome.event
                    self.events.emit(kind, f"{latest.key.name} {what}", reason=reason, **latest.about())
                return
            await self.index.cache.get_live_json(latest.key)

    async def _until_overtaken(self, sandbox: CachedSandbox) -> None:
        with self.index.changes.watching(sandbox.key) as changed:
            while self._at_same_stage(sandbox):
                await changed.wait()
                changed.clear()

    def _at_same_stage(self, sandbox: CachedSandbox) -> CachedSandbox | None:
        """The sandbox as it is now, if nobody else has moved its pause on."""
        latest = self.index.by_id.first(sandbox.id)
        return latest if latest and _stage(latest) == _stage(sandbox) else None


def _has_saved_files(sandbox: CachedSandbox, agent: Identity) -> bool:
    """Nothing but the resume initialises the agent of its new Pod, or runs a start command there."""
    is_own_pod = sandbox.preparation is not None and sandbox.preparation.changes_files
    return agent.initialised or (is_own_pod and agent.stage in (Stage.BEGUN, Stage.PREPARED))


def check_container(sandbox: CachedSandbox, agent: Identity) -> None:
    """Keeps an empty container from being thawed or saved in place of the one whose files were saved.

    The agent tells of a restart only from its notes, which a reboot of the node wipes.
    """
    assert sandbox.pause
    if sandbox.saved is None or agent.initialised or agent.paused:
        return
    if sandbox.restarts > sandbox.pause.restarts:
        raise ContainerRestarted("its container has restarted")
    if not (sandbox.ready or sandbox.reason == FROZEN):  # Its status may be yet to count the restart.
        raise AgentUnavailable("its agent has restarted, and its Pod is not ready yet")


def _stage(sandbox: CachedSandbox) -> tuple[object, ...]:
    return next_work(sandbox), sandbox.pause, sandbox.pod_uid, sandbox.ip
