"""The loop that takes a claim from wherever its record stands to an outcome."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from typing import assert_never

from sandfleet import tracing
from sandfleet.bus import BusError, SequenceConflict
from sandfleet.claimer.allocation.checks import ClaimChecks
from sandfleet.claimer.allocation.claim_run import ClaimRun
from sandfleet.claimer.allocation.locker import Locker
from sandfleet.claimer.allocation.outcomes import Outcomes
from sandfleet.claimer.allocation.restorer import Restorer
from sandfleet.claimer.allocation.setup import Setup
from sandfleet.claimer.allocation.sources.source import SandboxSource
from sandfleet.claimer.model import steps
from sandfleet.claimer.model.recovery import served
from sandfleet.claimer.model.state_machine import next_step
from sandfleet.claimer.state.clusters import ClusterSelection
from sandfleet.claimer.state.nats_clock import NatsClock
from sandfleet.claimer.state.sandbox_index import SandboxIndex
from sandfleet.claimer.state.templates import Templates
from sandfleet.kube import KubeError
from sandfleet.messages.errors import SandfleetError
from sandfleet.messages.replies import ClaimResult, Step

RETRY_SECONDS = 0.25


@dataclass(frozen=True)
class ClaimRunner:
    """Asks `next_step` what to do, and has the right part do it. It decides nothing itself."""

    index: SandboxIndex
    clusters: ClusterSelection
    checks: ClaimChecks
    sources: Mapping[steps.Source, SandboxSource]
    locker: Locker
    setup: Setup
    restorer: Restorer
    outcomes: Outcomes
    nats_clock: NatsClock
    templates: Templates

    async def run(self, run: ClaimRun) -> ClaimResult | None:
        """None if there is no room here for a claim that another claimer has admitted."""
        try:
            with run.held, run.reservation:
                result = await self._loop(run)
        finally:
            run.wake.end_wait()
            await run.disconnect()
        if result and result.error:
            await self.setup.remove_abandoned(run, result.error.message)
        if result and not run.record.pending:  # If it is, this was a conflict, and they are another body's.
            for source in self.sources.values():
                await source.clean_up(run)
            if run.held_snapshot:
                await self.restorer.let_go(run)
        return result

    async def _loop(self, run: ClaimRun) -> ClaimResult | None:
        while True:
            try:
                if run.must_read:
                    await run.read()
                    if not run.record.sandbox:
                        has_record = run.entry.record is not None
                        run.seen.refusal = await self.checks.released(run.claim, has_record=has_record)
                member = run.record.member_in_use
                silent = member if member and self.clusters.is_unreachable(member) else None
                step = next_step(run, self.index.by_claim[run.claim.key], run.now(), silent_member=silent)
                run.just_read = False
                if isinstance(step, steps.Answer):
                    return await self.outcomes.answer(run, step.record)
                if isinstance(step, steps.HandBack):
                    return None
                await self._try(run, step)
            except BusError as error:
                run.read_again()
                if not isinstance(error, SequenceConflict):
                    await asyncio.sleep(RETRY_SECONDS)

    async def _try(self, run: ClaimRun, step: steps.Work) -> None:
        """A step's error becomes an observation, for `next_step` to judge."""
        raised = True
        run.stopwatch.start()
        try:
            with tracing.child(type(step).__name__):
                await self._take(run, step)
            raised = False
        except SandfleetError as error:
            run.seen.refusal = error
        except KubeError as error:
            run.seen.kubernetes_failed, run.last_kubernetes_error = True, str(error)
            # A failure in setup may be the hub's or the request's, and leaving the member for that would
            # cost one warm sandbox after another.
            if isinstance(step, steps.Acquire | steps.Lock) and (member := run.record.member_in_use):
                self.clusters.doubt(member, str(error))
        finally:
            run.stopwatch.stop(step, run, raised=raised)

    async def _take(self, run: ClaimRun, step: steps.Work) -> None:
        match step:
            case steps.Begin():
                run.begin(
                    self.nats_clock.as_hub_time(run.claim.submitted_at) + run.claim.request.timeout_seconds
                )
            case steps.FindTemplate():
                request = run.claim.request
                found = await self.templates.find(run.claim.owner, request.namespace, request.template or "")
                run.revise(run.record.of_template(*found))
            case steps.FindSnapshot():
                await self.restorer.find(run)
            case steps.MatchImage():
                await self.restorer.match_image(run, step.candidate.sandbox)
            case steps.Restore():
                await self.restorer.restore(run, step.sandbox, step.ready_by)
            case steps.ConfirmRestore():
                await self.restorer.confirm(run, step.sandbox)
            case steps.ConfirmRules():
                await self.setup.confirm_rules(run, step.sandbox)
            case steps.FindPool():
                run.seen.pool, run.seen.options = await self.checks.find_pool(run.claim)
            case steps.Check():
                assert run.seen.pool
                await self.checks.check(run.claim, run.seen.pool, run.options)
                run.seen.is_checked = True
            case steps.Acquire():
                await self.sources[step.source].acquire(run)
            case steps.StoreIntent():
                await self.checks.policies.check(run.claim, step.candidate.sandbox)
                storing = self.locker.store_intent(run, step.candidate, step.ready_by)
                await (
                    self.setup.probe_during(storing, run, step.candidate.sandbox)
                    if step.probes_agent
                    else storing
                )
            case steps.Lock():
                run.seen.options = run.seen.options or self.checks.options(run.claim)
                if run.record.snapshot and not run.has_inherited:
                    await self.restorer.recall_rules(run)
                await self.locker.lock(run, step.intent, may_write=step.may_write)
            case steps.HandOut():
                await self.checks.still_wanted(run.claim)
                await self.outcomes.settle(run, served(run.record, step.sandbox, run.now()))
            case steps.Fail():
                await self.outcomes.settle(run, step.record)
            case steps.Repair():
                await run.save(step.record)
            case steps.SetUp():
                await self.setup.set_up(run, step.sandbox, step.ready_by)
            case steps.Initialise():
                await self.setup.initialise(run, step.sandbox, step.ready_by)
            case steps.AnnounceSetup():
                await self.setup.announce(run, step.sandbox, step.lock_type)
            case steps.KeepFailed():
                await self.setup.keep_failed(run, step.sandbox)
            case steps.Abandon():
                await self.setup.abandon(run, step.failure, step.sandbox_id)
            case steps.IfUnchanged():
                live = await self.index.cache.get_live(step.sandbox.key)
                if live and live.version == step.sandbox.version:
                    await self._take(run, step.then)
                else:
                    run.read_again()
            case steps.LeaveMember():  # A lock that has landed there is removed when the member is back.
                run.emit("claim_moved", f"gives up on {step.member}, which does not answer")
                await run.save(run.record.abandoning())
                run.read_again()
            case steps.AwaitReady():
                run.reserve_wait_slot()
                await run.wait(step.until)
                run.read_again()
            case steps.AwaitFreshCache():
                run.wake.clear()  # The stock's answer has set it.
                await run.wait_for_stock(Step.WAITING_FOR_STOCK, step.until)
                run.read_again()
            case steps.Retry():
                run.read_again()
                await asyncio.sleep(RETRY_SECONDS)
            case _:
                assert_never(step)
