"""The claims that run on this claimer, and the news that wakes them."""

from collections.abc import Callable, Iterator

import structlog

from sandfleet import tracing
from sandfleet.claimer.allocation.claim_run import ClaimRun
from sandfleet.claimer.allocation.runner import ClaimRunner
from sandfleet.claimer.metrics import CLAIMS
from sandfleet.claimer.model.record import ClaimKey
from sandfleet.claimer.model.request import SubmittedClaim
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.state.peers import BatchReleased
from sandfleet.claimer.state.record_store import NoRoomForRecord
from sandfleet.kube import Key
from sandfleet.messages.actors import Actor
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.replies import ClaimResult, SandboxInfo
from sandfleet.runtime.signals import Signal

log = structlog.get_logger()


class ActiveClaims:
    """Runs claims for the frontends, and wakes those that a piece of news may concern."""

    def __init__(self, runner: ClaimRunner, new_run: Callable[[SubmittedClaim], ClaimRun]) -> None:
        self._runner = runner
        self._new_run = new_run
        self._runs: dict[ClaimKey, set[ClaimRun]] = {}
        self.finished: Signal[[ClaimKey, str | None]] = Signal()
        """With the id of the sandbox that the claim was handed, if any."""
        self.served: Signal[[SandboxInfo, Actor]] = Signal()
        """With who asked, which may be for the second time."""
        self.begun_in_batch: Signal[[ClaimRun]] = Signal()
        self.ended_in_batch: Signal[[ClaimRun, ClaimResult | None]] = Signal()

    async def outcome(self, claim: SubmittedClaim) -> ClaimResult | None:
        """None if there is no room here for a claim that another claimer has admitted."""
        run, key = self._new_run(claim), claim.key
        self._runs.setdefault(key, set()).add(run)
        result: ClaimResult | None = None
        if claim.request.batch:
            self.begun_in_batch.emit(run)
        try:
            with tracing.span("serve claim", claim.trace, "server") as span:
                span.describe(owner=key.owner, claim=key.id, batch=claim.request.batch)
                result = await self._runner.run(run)
                span.describe(namespace=run.claim.request.namespace, pool=run.claim.request.pool)
                if result and result.sandbox:
                    span.describe(sandbox=result.sandbox.id, cluster=result.sandbox.cluster)
                if result and result.error:
                    span.fail(result.error.code)
        except NoRoomForRecord as error:
            refusal = SandfleetError(Code.OVERLOADED, str(error)).info
            result = ClaimResult(id=key.id, status="failed", error=refusal)
            CLAIMS.labels(refusal.code).inc()
            run.emit("claim_failed", refusal.message, reason=refusal.code)
        except Exception as error:
            # Ending the process would hand the same request to the next claimer, and end that too.
            log.exception("claim failed unexpectedly", owner=key.owner, claim=key.id)
            failure = SandfleetError(Code.UNAVAILABLE, f"internal error: {type(error).__name__}")
            result = ClaimResult(id=key.id, status="failed", error=failure.info)
        finally:
            self._runs[key].remove(run)
            if not self._runs[key]:
                del self._runs[key]
            if claim.request.batch:
                self.ended_in_batch.emit(run, result)
        if result and result.sandbox:
            self.served.emit(result.sandbox, claim.actor)
        self.finished.emit(key, result.sandbox.id if result and result.sandbox else None)
        return result

    def is_running(self, key: ClaimKey) -> bool:
        return key in self._runs

    def is_waiting(self, key: ClaimKey) -> bool:
        return any(run.has_wait_slot for run in self._runs.get(key, ()))

    def waiting(self) -> Iterator[SubmittedClaim]:
        return (run.claim for run in self._all() if run.has_wait_slot)

    def waiting_runs(self) -> Iterator[ClaimRun]:
        return (run for run in self._all() if run.has_wait_slot)

    def wake(self, key: ClaimKey) -> None:
        for run in self._runs.get(key, ()):
            run.wake.set()

    def wake_all(self, pool: Key | None = None) -> None:
        """Each claim then reads its record, and chooses its clusters, again."""
        for run in self._all():
            if pool in (None, run.claim.pool_key):
                run.wake.set()

    def on_batch_released(self, news: BatchReleased) -> None:
        for run in self._all():
            if (run.claim.owner, run.claim.request.batch) == (news.owner, news.batch):
                run.wake.set()

    def on_sandbox_change(self, old: CachedSandbox | None, new: CachedSandbox | None) -> None:
        # It may be in setup here, or another claimer may have served a copy of a claim that waits here.
        for sandbox in (old, new):
            if sandbox and sandbox.holder:
                self.wake(sandbox.holder.claim)

    def _all(self) -> Iterator[ClaimRun]:
        return (run for copies in self._runs.values() for run in copies)
