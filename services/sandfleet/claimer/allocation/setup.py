"""From a lock on a sandbox that needs setup to its hand-over, or to giving it up."""

import asyncio
import contextlib
import time

from sandfleet.bus import BusError
from sandfleet.claimer.agent_setup.initializer import pause_after
from sandfleet.claimer.allocation.claim_run import Progress
from sandfleet.claimer.model.agent_plan import SetupProblem
from sandfleet.claimer.model.claim_patches import hand_over_patch
from sandfleet.claimer.model.failures import failure_of, setup_failed
from sandfleet.claimer.model.request import ResolvedOptions
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.state.record_store import Record
from sandfleet.envd.caller import AgentUnavailable
from sandfleet.kube import KubeError, clock
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.replies import State, Step
from sandfleet.resources.sandboxes.readiness import why_not_ready
from sandfleet.resources.sandboxes.sandbox import START_FAILED

# The first failure may be the sandbox's fault. A second is taken for the request's.
MAX_SANDBOXES_SPENT = 2
# For an agent whose sandbox got ready at the last moment, or whose claimer died.
LAST_TRY_SECONDS = 2


class Setup:
    """All that it goes by is in the record and on the Sandbox, so any claimer can carry on."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._holdings = progress.parts.holdings
        self._waited = 0.0
        """For the current sandbox."""
        self._agent_tries = 0
        self._agent_problem = ""

    async def advance(self, sandbox: CachedSandbox, terms: ResolvedOptions) -> CachedSandbox | None:
        """The sandbox once it is handed over, or None for: read the record and go on."""
        progress, record = self._progress, self._progress.record
        assert record.intent
        ready_by, now = record.intent.ready_by or sandbox.ready_by or 0, clock.now()
        state = sandbox.state(now)
        is_hopeless, wake_at = state is State.ENDED or sandbox.reason == START_FAILED, ready_by
        if state is State.RUNNING:
            try:
                await self._set_up_agent(sandbox, ready_by)
            except (AgentUnavailable, SetupProblem) as problem:
                is_hopeless, self._agent_problem = isinstance(problem, SetupProblem), str(problem)
                now = clock.now()
                wake_at = min(now + pause_after(self._agent_tries), ready_by)
            else:
                return await self._hand_over(sandbox, terms, failed=False)
        if record.step != Step.WAITING_READY:
            await progress.save(record, step=Step.WAITING_READY)
            message = f"locked {sandbox.key.name}, and waits for it to get ready"
            progress.emit("claim_setting_up", message, sandbox=sandbox.id, reason=record.intent.lock_type)
        if not is_hopeless and now < ready_by:
            progress.take_seat(progress.record)
            waited = await progress.wait_until(wake_at)
            self._waited += waited
            progress.metrics.wait_ready_seconds += waited
            return None
        current = await self._holdings.cache.get_live(sandbox.key)
        if current is None or current.version != sandbox.version:
            return None
        why = self._agent_problem if state is State.RUNNING else why_not_ready(sandbox)
        if terms.reserve_failed_sandbox and not sandbox.deleting:
            with contextlib.suppress(SetupProblem):  # For when an update gets it going.
                await progress.parts.agents.keep_variables(sandbox, progress.order.request.env_vars)
            if state is State.RUNNING:  # The Sandbox does not show why.
                await progress.save(progress.record, failures=[failure_of(sandbox, why)])
            return await self._hand_over(sandbox, terms, failed=True)
        # It has cost the pool nothing, so the caller may try again.
        is_own = record.intent.lock_type == "create"
        if is_own and not is_hopeless and ready_by >= record.deadline and not record.failures:
            raise SandfleetError(Code.TIMEOUT, f"{sandbox.key.name} was not ready in time: {why}")
        await self.give_up(failure_of(sandbox, why), sandbox=sandbox.id)
        return None

    async def give_up(self, why: str, **about: str) -> None:
        progress, record = self._progress, self._progress.record
        await progress.save(record, failures=[*record.failures, why], intent=None, cold_name=None, step=None)
        progress.metrics.retries += 1
        progress.metrics.retry_cost_seconds += self._waited
        self._waited, self._agent_tries = 0, 0
        progress.emit("sandbox_setup_failed", why, reason=Code.SETUP_FAILED, **about)
        await self.remove_abandoned(why)

    async def remove_abandoned(self, why: str) -> None:
        """Now, so that they are gone when the caller hears. What fails here is left to the janitor."""
        for sandbox in self._holdings.by_claim[self._progress.order.key]:
            if (
                sandbox.in_setup
                and sandbox.holder
                and sandbox.holder.lock.text in self._progress.record.abandoned
            ):
                with contextlib.suppress(KubeError, BusError):
                    await self._holdings.end(sandbox, "abandoned", why)

    async def _set_up_agent(self, sandbox: CachedSandbox, ready_by: float) -> None:
        if not sandbox.agent_plan:
            return
        progress, started = self._progress, time.monotonic()
        self._agent_tries += 1
        try:
            async with asyncio.timeout(max(ready_by - clock.now(), LAST_TRY_SECONDS)):
                await progress.parts.agents.run(sandbox, progress.order.request.env_vars, progress.metrics)
        except TimeoutError:
            raise AgentUnavailable("its agent did not finish init and the mounts in time") from None
        finally:
            self._waited += time.monotonic() - started

    async def _hand_over(
        self, sandbox: CachedSandbox, terms: ResolvedOptions, *, failed: bool
    ) -> CachedSandbox | None:
        patch = hand_over_patch(terms, clock.now(), failed=failed, runs_agent=sandbox.runs_agent)
        written = await self._holdings.write(sandbox.key, sandbox.version, patch)
        if written is None:
            await self._holdings.cache.get_live_json(sandbox.key)
        return written


def check_budget(record: Record, terms: ResolvedOptions) -> None:
    if len(record.failures) >= (1 if terms.reserve_failed_sandbox else MAX_SANDBOXES_SPENT):
        raise setup_failed(record.failures)
