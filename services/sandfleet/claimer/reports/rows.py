"""A claim's row, from its facts. Pure."""

from collections.abc import Sequence

from sandfleet.claimer.model.record import KEPT_SECONDS
from sandfleet.claimer.reports.facts import Attempt, Facts, Kind, Sighting, Stop, Use
from sandfleet.claimer.reports.verdicts import PENDING, Judgement, judge_failure, judge_run
from sandfleet.messages.base import moment
from sandfleet.messages.errors import Code
from sandfleet.messages.replies import State
from sandfleet.messages.reports import Peak, ReportRow, Verdict

WAITING, FAILED = "waiting", "failed"
# Past its timeout by this much, a claim would have an outcome if any claimer still had it.
LATE_SECONDS = 60


def deciding_attempt(facts: Facts) -> tuple[str, Attempt] | None:
    """The latest, except that nothing follows a sandbox for as long as its claim's id is remembered."""

    def rank(attempt: tuple[str, Attempt]) -> tuple[bool, float, bool]:
        kind, each = attempt
        at = each.submitted_at if kind == Kind.WAITING else each.at
        return kind != Kind.REFUSED, at + KEPT_SECONDS * (kind == Kind.SERVED), kind != Kind.WAITING

    return max(facts.attempts, key=rank, default=None)


def row_of(
    claim: str, facts: Facts, held: Sighting | None, now: float, forced_at: Sequence[float] = ()
) -> ReportRow | None:
    """`held` is the claim's sandbox, if that exists. None if the facts show no claim."""
    kind, attempt = deciding_attempt(facts) or (None, None)
    waits = kind == Kind.WAITING and attempt and now < attempt.submitted_at + attempt.timeout + LATE_SECONDS
    # Until the outcome, a sandbox that is locked for the claim may yet be given up.
    sandbox = None if waits else _sandbox_of(facts, held, attempt, has_failed=kind == Kind.FAILED)
    if attempt is None and sandbox is None:
        return None
    row, judgement = ReportRow(claim=claim, state=WAITING, verdict=Verdict.PENDING), PENDING
    if attempt:
        row.submitted_at, row.namespace = moment(attempt.submitted_at), attempt.namespace
        row.pool, row.cluster = attempt.pool, attempt.cluster
    if sandbox:
        judgement = judge_run(sandbox, [each for each in facts.incidents if each.sandbox == sandbox.sandbox])
        row.state, row.sandbox, row.ended_as = sandbox.state, sandbox.sandbox, sandbox.reason
        row.cluster, row.namespace, row.pool = sandbox.cluster, sandbox.namespace, sandbox.pool
        row.claimed_at, row.ended_at = moment(sandbox.claimed_at), moment(sandbox.ended_at)
        row.peak = _peak([each for each in facts.uses if each.sandbox == sandbox.sandbox])
        if attempt and kind == Kind.SERVED:
            # A claimer that took the claim over does not know that it had found the pool empty.
            was_cold = any(
                k == Kind.WAITING and each.warm is False and _same(each, attempt)
                for k, each in facts.attempts
            )
            row.wait_seconds, row.warm = _waited(attempt, attempt.at), False if was_cold else attempt.warm
            judgement = judge_failure(attempt) if attempt.code else judgement
    elif attempt and kind == Kind.WAITING:
        if waits:
            row.wait_seconds = _waited(attempt, now)
        else:
            row.state, judgement = (
                FAILED,
                Judgement.of("vanished", "its time is up, and no outcome is stored"),
            )
    elif attempt:
        row.state, row.ended_as, judgement = FAILED, attempt.code, judge_failure(attempt, forced_at)
        row.wait_seconds, row.ended_at = _waited(attempt, attempt.at), moment(attempt.at)
    row.verdict, row.reason, row.message = judgement.verdict.value, judgement.reason, judgement.message
    row.run_again = judgement.run_again
    return row


def unsent_row(claim: str, stop: Stop) -> ReportRow:
    """For a claim that never arrived. It has the verdict of the error at which its sender stopped."""
    cause = judge_failure(Attempt(submitted_at=stop.at, at=stop.at, code=stop.code))
    # Whether that error was the claim's own doing does not show here.
    verdict = Verdict.UNKNOWN if stop.code in (Code.SETUP_FAILED, Code.DATA_LOSS) else cause.verdict
    return ReportRow(
        claim=claim,
        state=FAILED,
        verdict=verdict.value,
        reason="not_sent",
        message=f"its sender had stopped at {stop.code}: {stop.message}",
        run_again=stop.code != Code.CANCELLED,
        namespace=stop.namespace,
        ended_at=moment(stop.at),
        ended_as=stop.code,
    )


def last_seen(claim: str, attempt: Attempt, state: State, reason: str | None = None) -> Sighting:
    """For a sandbox of which only its claim's outcome tells."""
    return Sighting(
        sandbox=attempt.sandbox or "",
        claim=claim,
        cluster=attempt.cluster or "",
        namespace=attempt.namespace or "",
        pool=attempt.pool or "",
        state=state.value,
        claimed_at=attempt.at,
        reason=reason,
    )


def _sandbox_of(
    facts: Facts, held: Sighting | None, attempt: Attempt | None, *, has_failed: bool
) -> Sighting | None:
    # One that still runs was released by a request that failed, or its cluster has come back.
    # One whose Pod ended just as it was released has both endings.
    endings = sorted(facts.endings, key=lambda each: each.reason in ("released", "expired", "deleted"))
    known = [*endings, held] if held and held.state == State.ENDED else [held, *endings]
    if attempt and attempt.sandbox:
        own = next((each for each in known if each and each.sandbox == attempt.sandbox), None)
        return own or last_seen("", attempt, State.ENDED).model_copy(update={"message": _NO_ENDING})
    handed_out = (each for each in known if each and each.reason != "abandoned")
    return None if has_failed else max(handed_out, key=lambda each: each.claimed_at or 0, default=None)


_NO_ENDING = "its sandbox is gone, and nothing says how it ended"


def _same(one: Attempt, other: Attempt) -> bool:
    return abs(one.submitted_at - other.submitted_at) < 1


def _waited(attempt: Attempt, until: float) -> float:
    return round(max(until - attempt.submitted_at, 0), 4)


def _peak(uses: Sequence[Use]) -> Peak | None:
    if not uses:
        return None
    return Peak(
        memory_bytes=max(each.memory_bytes for each in uses),
        cpus=max(each.cpus for each in uses),
        cpu_seconds=round(sum(each.cpu_seconds for each in uses), 3),
        measured_at=moment(max(each.at for each in uses)),
    )
