"""Has sandboxes prepared as their pools say, before the pod keeper reports them ready."""

import asyncio
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass

import structlog

from sandfleet.claimer.agent_setup.initializer import pause_after
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.state.pools import Pools
from sandfleet.claimer.state.sandbox_index import SandboxIndex
from sandfleet.claimer.state.sandbox_writer import SandboxWriter
from sandfleet.claimer.state.snapshots import Snapshots
from sandfleet.envd.caller import AgentRefused, AgentUnavailable, StillPreparing
from sandfleet.envd.preparation import Stage
from sandfleet.kube import KubeError
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.resources.keys.agent_keys import AgentKeys
from sandfleet.resources.sandboxes.pauses import annotating
from sandfleet.resources.sandboxes.preparation import PREPARING, PreparationOutcome
from sandfleet.runtime.sandboxes.pod_dialer import PodDialer
from sandfleet.runtime.sandboxes.snapshots import restore
from sandfleet.runtime.tasks import Spawn, race
from sandfleet.runtime.telemetry.event_stream import Events

# For an agent or a snapshot keeper that does not answer. A sandbox that was handed out waits for ever.
PATIENCE_SECONDS = 60

log = structlog.get_logger()


@dataclass(eq=False)
class Preparer:
    """Every replica drives every preparation. Each step can be repeated, and the agent runs each once."""

    index: SandboxIndex
    writer: SandboxWriter
    pools: Pools
    snapshots: Snapshots
    keys: AgentKeys
    dialer: PodDialer
    lacks_link: Callable[[str], bool]
    events: Events
    spawn: Spawn

    def __post_init__(self) -> None:
        self._under_way: set[str] = set()

    def on_sandbox_change(self, _: CachedSandbox | None, new: CachedSandbox | None) -> None:
        if new and _is_due(new) and new.id not in self._under_way:
            self._under_way.add(new.id)
            self.spawn(self._drive(new.id))

    async def finish(self, sandbox: CachedSandbox, boot: str) -> PreparationOutcome:
        """For one whose files were restored in that start of its agent. After `AgentUnavailable`, repeat."""
        has_owners_files = sandbox.handed_out or sandbox.is_for_snapshot  # They must stay in reach (G12).
        try:
            async with self.dialer.agent(sandbox) as agent:
                if agent.identity.boot != boot:
                    raise AgentUnavailable("its container restarted after the restore")
                answer = await agent.prepare(await self.keys.signer(), lenient=has_owners_files)
        except AgentRefused as error:
            return _outcome(sandbox, str(error), is_usable=False)
        return _outcome(sandbox, answer["problem"], is_usable=answer["usable"])

    def report(self, sandbox: CachedSandbox, outcome: PreparationOutcome) -> None:
        if outcome.problem:
            message = f"{sandbox.key.name} was not prepared: {outcome.problem}"
            self.events.emit("preparation_failed", message, reason=Code.SETUP_FAILED, **sandbox.about())

    async def _drive(self, sandbox_id: str) -> None:
        try:
            while (sandbox := self.index.by_id.first(sandbox_id)) and _is_due(sandbox):
                await race(self._keep_trying(sandbox), self._until_overtaken(sandbox))
        finally:
            self._under_way.discard(sandbox_id)

    async def _keep_trying(self, sandbox: CachedSandbox) -> None:
        failing_since = None
        for tries in itertools.count():
            try:
                is_late = failing_since is not None and time.monotonic() > failing_since + PATIENCE_SECONDS
                await self._write(
                    sandbox, await self._try(sandbox, is_last=is_late and not sandbox.handed_out)
                )
                return
            except StillPreparing:
                failing_since = None
                continue
            except (AgentUnavailable, KubeError, SandfleetError):
                # A lost link is no fault of the sandbox's, or of its pool's.
                is_excused = self.lacks_link(sandbox.key.cluster)
                failing_since = None if is_excused else failing_since or time.monotonic()
            except Exception:  # One bad sandbox must not stop the claimer.
                log.exception("a preparation failed unexpectedly", sandbox=sandbox.id)
            await asyncio.sleep(pause_after(tries))

    async def _try(self, sandbox: CachedSandbox, *, is_last: bool) -> PreparationOutcome:
        try:
            async with self.dialer.agent(sandbox) as agent:
                identity = agent.identity
            if identity.stage == Stage.LACKS_FILES:
                await self._restore(sandbox, identity.boot)
            return await self.finish(sandbox, identity.boot)
        except (AgentUnavailable, SandfleetError) as error:
            is_final = isinstance(error, SandfleetError) and not error.retryable
            if isinstance(error, StillPreparing) or not (is_last or is_final):
                raise
            why = error.message if isinstance(error, SandfleetError) else str(error)
            return _outcome(sandbox, why, is_usable=False)

    async def _restore(self, sandbox: CachedSandbox, boot: str) -> None:
        wanted = sandbox.preparation and sandbox.preparation.snapshot
        if not wanted:
            raise SandfleetError(Code.WRONG_STATE, "a restore into it was left half done")
        try:
            owner = await self._owner_of(sandbox)
            snapshot = await self.snapshots.find_held(owner, wanted)
            await restore(self.snapshots.bus, snapshot, owner, sandbox, boot, for_preparation=True)
        except SandfleetError as error:
            async with self.dialer.agent(sandbox) as agent:
                if agent.identity.stage != Stage.LACKS_FILES:  # Another replica was quicker.
                    return
            message = f"its pool's snapshot was not restored: {error.message}"
            raise SandfleetError(error.code, message, error.retryable) from error

    async def _owner_of(self, sandbox: CachedSandbox) -> str:
        """The snapshot must be this owner's. A claimed sandbox may outlive its pool."""
        if sandbox.holder:
            return sandbox.holder.claim.owner
        key, cache = sandbox.key._replace(name=sandbox.pool), self.pools.cache
        pool = sandbox.pool and (cache.get(key) or await cache.get_live(key))
        if not (pool and pool.owner):
            raise SandfleetError(Code.INVALID, "only a pool with spec.owner can name a snapshot")
        return pool.owner

    async def _write(self, began_with: CachedSandbox, outcome: PreparationOutcome) -> None:
        while latest := self._still_due(began_with):
            if await self.writer.write(latest.key, latest.version, annotating(outcome.annotation())):
                self.report(latest, outcome)
                return
            await self.index.cache.get_live_json(latest.key)

    async def _until_overtaken(self, sandbox: CachedSandbox) -> None:
        with self.index.changes.watching(sandbox.key) as changed:
            while self._still_due(sandbox):
                await changed.wait()
                changed.clear()

    def _still_due(self, sandbox: CachedSandbox) -> CachedSandbox | None:
        """The sandbox as it is now, if the same container still waits."""
        latest = self.index.by_id.first(sandbox.id)
        is_same = latest and (latest.pod_uid, latest.restarts) == (sandbox.pod_uid, sandbox.restarts)
        return latest if latest and is_same and _is_due(latest) else None


def _is_due(sandbox: CachedSandbox) -> bool:
    is_waiting = sandbox.reason == PREPARING and not (sandbox.deleting or sandbox.is_prepared_by_restorer)
    return is_waiting and sandbox.prepared_in(sandbox.pod_uid, sandbox.restarts) is None


def _outcome(sandbox: CachedSandbox, problem: str | None, *, is_usable: bool) -> PreparationOutcome:
    assert sandbox.pod_uid
    return PreparationOutcome(
        pod_uid=sandbox.pod_uid, restarts=sandbox.restarts, is_usable=is_usable, problem=problem
    )
