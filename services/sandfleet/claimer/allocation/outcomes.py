"""Stores a claim's outcome, and turns it into a result."""

import asyncio
from dataclasses import dataclass

from sandfleet.claimer import metrics
from sandfleet.claimer.allocation.claim_run import ClaimRun
from sandfleet.claimer.allocation.setup import PUSH_SECONDS
from sandfleet.claimer.model.record import Record
from sandfleet.claimer.network.pusher import Pusher
from sandfleet.claimer.state.demand import DemandMeter
from sandfleet.claimer.state.nats_clock import NatsClock
from sandfleet.claimer.state.presenter import SandboxPresenter
from sandfleet.messages.errors import SandfleetError
from sandfleet.messages.replies import ClaimMetrics, ClaimResult


@dataclass(frozen=True)
class Outcomes:
    presenter: SandboxPresenter
    nats_clock: NatsClock
    demand: DemandMeter
    firewalls: Pusher

    async def settle(self, run: ClaimRun, outcome: Record) -> None:
        """Only the claimer that wins this write counts the outcome and announces it."""
        measured = run.stopwatch.metrics
        measured.total_seconds = max(self.nats_clock.now() - run.claim.submitted_at, 0)
        measured.lock_type = outcome.intent.lock_type if outcome.intent else None
        await run.save(outcome.measured(measured))
        # The reply is published in this turn of the event loop, and leaves in the next.
        loop = asyncio.get_running_loop()
        loop.call_soon(loop.call_soon, self._announce, run, outcome, measured)

    def _announce(self, run: ClaimRun, outcome: Record, measured: ClaimMetrics) -> None:
        error, sandbox = outcome.error, outcome.sandbox
        metrics.observe(error.code if error else "claimed", measured)
        if error:
            run.emit(
                "claim_failed", error.message, reason=error.code, sandbox=sandbox.id if sandbox else None
            )
        elif sandbox:
            place = run.claim.pool_key._replace(cluster=sandbox.cluster)
            if not run.is_cold:
                self.demand.count(place, warm=measured.lock_type == "update")
            self.demand.count_served(place, run.claim.owner)
            run.emit(
                "claimed", f"got {sandbox.name} in {measured.total_seconds * 1000:.0f} ms", sandbox=sandbox.id
            )

    async def answer(self, run: ClaimRun, record: Record) -> ClaimResult:
        """The result shows the sandbox as it is now, and with its token."""
        sandbox, locked = None, run.seen.sandbox
        if record.sandbox:
            if not locked and (error := await self._why_unconfined(record.sandbox.id)):
                return ClaimResult(id=run.claim.key.id, status="failed", error=error.info)
            sandbox = (
                self.presenter.describe(locked) if locked else await self.presenter.describe_served(record)
            )
        status = "failed" if record.error else "claimed"
        return ClaimResult(
            id=run.claim.key.id, status=status, sandbox=sandbox, error=record.error, metrics=record.metrics
        )

    async def _why_unconfined(self, sandbox_id: str) -> SandfleetError | None:
        """A record may have been recovered from a lock alone, whose claimer died before its push.

        A sandbox whose agent is initialised had its rules before it was handed over.
        """
        sandbox = self.firewalls.index.by_id.first(sandbox_id)
        try:
            if sandbox and not sandbox.agent_plan:
                await self.firewalls.enforce(sandbox, PUSH_SECONDS, is_new=False)
        except SandfleetError as error:
            return SandfleetError(error.code, f"sandbox {sandbox_id} is claimed, but {error.message}")
        return None
