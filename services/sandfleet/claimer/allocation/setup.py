"""The steps between the lock on a sandbox that needs setup and its hand-over, or giving it up."""

import asyncio
import contextlib
from collections.abc import Awaitable, Iterator
from dataclasses import dataclass

from sandfleet.bus import BusError
from sandfleet.claimer.agent_setup.initializer import AgentInitializer, pause_after
from sandfleet.claimer.agent_setup.preparer import Preparer
from sandfleet.claimer.allocation.claim_run import ClaimRun
from sandfleet.claimer.metrics import timed
from sandfleet.claimer.model.agent_plan import SetupProblem
from sandfleet.claimer.model.claim_patches import hand_over_patch
from sandfleet.claimer.model.claim_state import AgentFailure
from sandfleet.claimer.model.failures import failure_of
from sandfleet.claimer.model.locks import LockHistory
from sandfleet.claimer.model.pause_terms import saves_on_expiry
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.network.pusher import Pusher
from sandfleet.claimer.state.sandbox_index import SandboxIndex
from sandfleet.claimer.state.sandbox_writer import SandboxWriter
from sandfleet.envd.caller import AgentUnavailable
from sandfleet.kube import KubeError
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.replies import State
from sandfleet.resources.sandboxes.preparation import PreparationOutcome
from sandfleet.resources.sandboxes.readiness import why_not_ready

# For an agent whose sandbox got ready at the last moment, or whose claimer died.
LAST_TRY_SECONDS = 2
# The least that a firewall is given to answer.
PUSH_SECONDS = 5


@dataclass(frozen=True)
class Setup:
    """All that a setup goes by is in the record and on the Sandbox, so any claimer can carry it on."""

    index: SandboxIndex
    writer: SandboxWriter
    agents: AgentInitializer
    preparer: Preparer
    firewalls: Pusher

    async def probe_during(self, work: Awaitable[None], run: ClaimRun, sandbox: CachedSandbox) -> None:
        """The probe tells the agent nothing, so it needs no lock."""
        run.connections = contextlib.AsyncExitStack()
        probing = asyncio.create_task(self.agents.probe(sandbox, run.connections))
        try:
            await work
            run.probed = await probing
        finally:
            probing.cancel()

    async def initialise(self, run: ClaimRun, sandbox: CachedSandbox, ready_by: float) -> None:
        """Its owner can list its token already, so the init, which admits that token, comes last (G14)."""
        pushing = asyncio.create_task(self.enforce(run, sandbox, ready_by)) if sandbox.firewall else None
        run.agent_tries += 1
        try:
            with _noting_failure(run), timed(run.stopwatch.metrics, "init_runtime_seconds"):
                variables = await self.agents.keep_variables(sandbox, run.claim.request.env_vars)
                if pushing and not await pushing:
                    return
                run.seen.are_rules_confirmed = True
                if sandbox.pause or sandbox.state(run.now()) is not State.RUNNING:
                    raise AgentUnavailable(why_not_ready(sandbox))
                async with asyncio.timeout(max(ready_by - run.now(), LAST_TRY_SECONDS)):
                    await self.agents.init(sandbox, variables, run.probed)
                run.seen.is_set_up = True
        finally:
            if pushing:
                pushing.cancel()

    async def set_up(self, run: ClaimRun, sandbox: CachedSandbox, ready_by: float) -> None:
        """The rules are pushed while the agent is initialised. Nobody has its token before the hand-over."""
        pushing = asyncio.create_task(self.enforce(run, sandbox, ready_by)) if sandbox.firewall else None
        try:
            prepared = await self._set_up_agent(run, sandbox, ready_by)
            if not run.seen.agent_failure and (pushing is None or await pushing):
                await self._hand_over(run, sandbox, failed=False, prepared=prepared)
        finally:
            if pushing:
                pushing.cancel()

    async def enforce(self, run: ClaimRun, sandbox: CachedSandbox, ready_by: float) -> bool:
        """Whether the sandbox's network rules are in force (G14). If not, the setup has failed."""
        try:
            await self.firewalls.enforce(sandbox, max(ready_by - run.now(), PUSH_SECONDS), is_new=False)
        except SandfleetError as error:
            run.seen.agent_failure = AgentFailure(error.message, retry_at=None)
            return False
        return True

    async def confirm_rules(self, run: ClaimRun, sandbox: CachedSandbox) -> None:
        """For a sandbox that its lock has handed over, or that failed its setup and is to be kept."""
        seconds = min(run.options.wait_ready_seconds, run.record.deadline - run.now())
        try:
            await self.firewalls.enforce(sandbox, max(seconds, PUSH_SECONDS), is_new=False)
        except SandfleetError as error:
            failure = failure_of(sandbox, error.message)
            await self.abandon(run, failure, sandbox.id)
            await self.writer.end(sandbox, "abandoned", failure)
        else:
            run.seen.are_rules_confirmed = True

    async def _set_up_agent(
        self, run: ClaimRun, sandbox: CachedSandbox, ready_by: float
    ) -> PreparationOutcome | None:
        prepared = None
        with _noting_failure(run):
            if sandbox.agent_plan:
                run.agent_tries += 1
                async with asyncio.timeout(max(ready_by - run.now(), LAST_TRY_SECONDS)):
                    variables, boot = run.claim.request.env_vars, run.record.restored_boot
                    if sandbox.preparation and boot:
                        prepared = await self.preparer.finish(sandbox, boot)
                        if not prepared.is_usable:
                            raise SetupProblem(prepared.problem)
                    must_save = saves_on_expiry(run.options, sandbox)
                    await self.agents.run(
                        sandbox, variables, run.stopwatch.metrics, boot, must_save=must_save
                    )
        return prepared

    async def announce(self, run: ClaimRun, sandbox: CachedSandbox, lock_type: str) -> None:
        await run.save(run.record.setting_up())
        message = f"locked {sandbox.key.name}, and waits for it to get ready"
        run.emit("claim_setting_up", message, sandbox=sandbox.id, reason=lock_type)

    async def keep_failed(self, run: ClaimRun, sandbox: CachedSandbox) -> None:
        with contextlib.suppress(SetupProblem):  # For when an update gets the sandbox going.
            await self.agents.keep_variables(sandbox, run.claim.request.env_vars)
        if agent := run.seen.agent_failure:  # The Sandbox does not show why.
            await run.save(run.record.keeping_failed(failure_of(sandbox, agent.message)))
        await self._hand_over(run, sandbox, failed=True)

    async def abandon(self, run: ClaimRun, failure: str, sandbox_id: str | None) -> None:
        await run.save(run.record.abandoning(failure))
        run.agent_tries = 0
        run.emit("sandbox_setup_failed", failure, reason=Code.SETUP_FAILED, sandbox=sandbox_id)
        await self.remove_abandoned(run, failure)
        run.read_again()

    async def remove_abandoned(self, run: ClaimRun, why: str) -> None:
        """Now, so that they are gone when the caller hears. What fails here is left to `LockCollector`."""
        for sandbox in self.index.by_claim[run.claim.key]:
            if (sandbox.in_setup or sandbox.agent_plan) and LockHistory.is_abandoned(sandbox, run.record):
                with contextlib.suppress(KubeError, BusError):
                    await self.writer.end(sandbox, "abandoned", why)

    async def _hand_over(
        self,
        run: ClaimRun,
        sandbox: CachedSandbox,
        *,
        failed: bool,
        prepared: PreparationOutcome | None = None,
    ) -> None:
        patch = hand_over_patch(
            run.options, run.now(), failed=failed, runs_agent=sandbox.runs_agent, prepared=prepared
        )
        if written := await self.writer.write(sandbox.key, sandbox.version, patch):
            run.seen.sandbox, run.seen.is_set_up = written, True
            if prepared:
                self.preparer.report(written, prepared)
        else:
            await self.index.cache.get_live_json(sandbox.key)
            run.read_again()


@contextlib.contextmanager
def _noting_failure(run: ClaimRun) -> Iterator[None]:
    try:
        yield
    except SetupProblem as problem:
        run.seen.agent_failure = AgentFailure(str(problem), retry_at=None)
    except (AgentUnavailable, TimeoutError) as error:
        is_slow = isinstance(error, TimeoutError)
        why = "its agent did not finish init and the mounts in time" if is_slow else str(error)
        run.seen.agent_failure = AgentFailure(why, run.now() + pause_after(run.agent_tries))
