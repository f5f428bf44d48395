"""Notes what comes of each claim of a batch."""

import asyncio
import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass

import orjson

from sandfleet.claimer.allocation.claim_run import ClaimRun
from sandfleet.claimer.model.state_machine import LAST_CHANCE_SECONDS
from sandfleet.claimer.reports.facts import WHOLE, Attempt, BatchKey, Forced, Kind, Plan, Stop, shortened
from sandfleet.claimer.reports.journal import Journal
from sandfleet.claimer.state.nats_clock import NatsClock
from sandfleet.messages import subjects
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.labels import is_subdomain
from sandfleet.messages.replies import ClaimResult, Reply
from sandfleet.messages.reports import BatchBegunRequest, BatchStoppedRequest

# A claim that is quicker needs no note that it waits.
WAITING_SECONDS = 0.25
STORE_SECONDS = 1


@dataclass(eq=False)
class AttemptRecorder:
    journal: Journal
    nats_clock: NatsClock
    now: Callable[[], float]

    def __post_init__(self) -> None:
        self._running: dict[ClaimRun, tuple[float, asyncio.TimerHandle]] = {}
        """How long each had been queued, and the timer that notes its wait."""

    def on_begun(self, run: ClaimRun) -> None:
        claim = run.claim
        if claim.key.id.startswith(subjects.BUILD_CLAIM_PREFIX):
            return

        def note_waiting() -> None:
            attempt = self._attempt(run, self.now())
            attempt.warm = False if run.is_cold else None
            self.journal.note(
                _batch(run), claim.key.id, Kind.WAITING, attempt, attempt.namespace, replace=True
            )

        # A fork's child counts as submitted before the save.
        read_after = 0 if claim.forked_from else self.nats_clock.now() - claim.submitted_at
        self._running[run] = read_after, asyncio.get_running_loop().call_later(WAITING_SECONDS, note_waiting)

    def on_ended(self, run: ClaimRun, result: ClaimResult | None) -> None:
        if run in self._running:
            read_after, timer = self._running.pop(run)
            timer.cancel()
            if result:
                self._note_outcome(_batch(run), run, result, read_after)

    def on_rejected(self, owner: str, body: bytes, error: SandfleetError) -> None:
        """For a request that cannot be read, if it shows whose row it is."""
        with contextlib.suppress(ValueError, TypeError, KeyError):
            fields = dict(orjson.loads(body))
            batch, claim, namespace = fields["batch"], fields["id"], fields.get("namespace") or "default"
            if all(map(subjects.is_identifier, (owner, batch, claim))):
                now, message = self.now(), shortened(error.message)
                place = namespace if subjects.is_identifier(namespace) and is_subdomain(namespace) else None
                attempt = Attempt(submitted_at=now, at=now, namespace=place, code=error.code, message=message)
                self.journal.note(BatchKey(owner, batch), claim, Kind.REFUSED, attempt, place)

    def on_stopped(self, owner: str, stem: str, request: BatchStoppedRequest) -> None:
        """Nothing more will be sent of the claims <stem>-0 and up."""
        fields = request.model_dump(include={"count", "namespace", "code", "message"})
        stop, part = Stop(stem=stem, at=self.now(), **fields), f"{Kind.STOP}-{stem}"
        self.journal.note(BatchKey(owner, request.batch), WHOLE, part, stop, stop.namespace, replace=True)

    def on_forced(self, owner: str, batch: str) -> None:
        forced = Forced(at=self.now())
        self.journal.note(BatchKey(owner, batch), WHOLE, Kind.FORCED, forced, None, replace=True)

    async def batch_begun(self, owner: str, request: BatchBegunRequest) -> Reply:
        plan = Plan(stem=request.batch, count=request.count)
        self.journal.note(BatchKey(owner, request.batch), WHOLE, Kind.PLAN, plan, None, replace=True)
        return Reply()

    async def batch_stopped(self, owner: str, request: BatchStoppedRequest) -> Reply:
        self.on_stopped(owner, request.batch, request)
        await self.journal.flush(STORE_SECONDS)
        return Reply()

    def _note_outcome(self, batch: BatchKey, run: ClaimRun, result: ClaimResult, read_after: float) -> None:
        request, metrics, sandbox, error = run.claim.request, result.metrics, result.sandbox, result.error
        # The outcome was read from the record, and so is that of an earlier run or of a release.
        was_read = run.entry.stored_at != math.inf and not run.record.pending
        attempt = self._attempt(
            run, self.nats_clock.as_hub_time(run.entry.stored_at) if was_read else self.now()
        )
        if metrics and metrics.total_seconds:
            attempt.submitted_at = attempt.at - metrics.total_seconds
        if error:
            attempt.code, attempt.message = error.code, shortened(error.message)
            attempt.in_outage = _is_outage(run, error.code, error.message, read_after) or None
            attempt.asks_for_setup = (
                bool(request.dynamic_volumes_mount or run.submitted.request.image) or None
            )
            attempt.has_snapshot = bool(request.snapshot) or None
        if sandbox:
            if sandbox.batch != batch.name:
                return
            attempt.sandbox, attempt.cluster = sandbox.id, sandbox.cluster
            attempt.namespace, attempt.pool = sandbox.namespace, sandbox.pool
            if not (metrics and metrics.lock_type):  # Its record was rebuilt from its lock, without the wait.
                return
            is_cold = run.is_cold or metrics.lock_type != "update"
            attempt.warm = False if is_cold else None if was_read and metrics.wait_seconds else True
            part, is_news = f"{Kind.SERVED}-{sandbox.id}", False
        elif attempt.code == Code.CONFLICT:
            part, is_news = Kind.REFUSED, False
        else:
            part, is_news = Kind.FAILED, not was_read or run.claim.submitted_at <= run.entry.stored_at
        self.journal.note(batch, request.id, part, attempt, attempt.namespace, replace=is_news)

    def _attempt(self, run: ClaimRun, at: float) -> Attempt:
        request, record = run.claim.request, run.record
        return Attempt(
            submitted_at=min(self.nats_clock.as_hub_time(run.claim.submitted_at), at),
            at=at,
            timeout=request.timeout_seconds,
            namespace=record.namespace or request.namespace,
            pool=record.pool or request.pool or None,
            cluster=record.intent.cluster if record.intent else None,
        )


def _batch(run: ClaimRun) -> BatchKey:
    return BatchKey(run.claim.owner, run.claim.request.batch or "")


def _is_outage(run: ClaimRun, code: str, message: str, read_after: float) -> bool:
    if code == Code.CANCELLED:
        return read_after > LAST_CHANCE_SECONDS or "the e2b-api that" in message
    return read_after > LAST_CHANCE_SECONDS or bool(run.last_kubernetes_error)
