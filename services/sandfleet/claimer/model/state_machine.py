"""A claim's state machine: `next_step` says what comes next.

A warm claim takes Begin, FindPool, Check, Acquire, StoreIntent, Lock, HandOut and Answer.
One of a template also takes FindTemplate, and one of a pool with the firewall ConfirmRules.
One of a pool with the agent takes Initialise, or SetUp if the agent did not answer before the lock.
One from a snapshot also takes FindSnapshot, MatchImage, Restore, SetUp and ConfirmRestore.
"""

from collections.abc import Sequence

from sandfleet.claimer.model import steps
from sandfleet.claimer.model.agent_plan import lacking, needs_only_init
from sandfleet.claimer.model.claim_state import Candidate, ClaimState, EmptyPool
from sandfleet.claimer.model.failures import failure_of, setup_failed, too_many_creates
from sandfleet.claimer.model.pause_terms import refuse_pauses
from sandfleet.claimer.model.record import CANCELLED, NO_RECORD, RELEASE_OVERLAP_SECONDS, Intent, Record
from sandfleet.claimer.model.recovery import recovered_record
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.replies import State, Step
from sandfleet.resources.sandboxes.firewall import FIREWALL_UNAVAILABLE
from sandfleet.resources.sandboxes.network_holds import NETWORK_HOLDS, NETWORK_REFUSALS
from sandfleet.resources.sandboxes.readiness import why_not_ready
from sandfleet.resources.sandboxes.sandbox import START_FAILED

# Stock that is there may still be taken this long after the deadline, so the shortest timeout gets its try.
LAST_CHANCE_SECONDS = 5
STALE_RECHECK_SECONDS = 1
# The first failure may be the sandbox's fault. A second is taken for the request's.
MAX_SANDBOXES_SPENT = 2


def next_step(
    state: ClaimState, locked: Sequence[CachedSandbox], now: float, *, silent_member: str | None = None
) -> steps.Work | steps.Answer | steps.HandBack:
    """What a claimer does next for a claim, whether it began that claim or took over from a dead claimer.

    The runner takes the step, notes what it found in `state.seen`, and asks again. A claimer that takes over
    starts with only `state.record`: it has seen nothing, and knows of no lock that is lost.

    `locked` are the cached sandboxes that carry a lock of this claim. `silent_member` is the member cluster
    that the record uses, if that cluster does not answer.
    """
    record, seen = state.record, state.seen
    if state.just_read and (repaired := _repaired(state, locked, now)):
        return steps.Repair(repaired)
    if not record.pending:
        return _after_recovery(state, locked, now) or _when_not_pending(state)
    if not state.claim.has_digest(record.digest):
        return _conflict(state)
    if seen.refusal:
        is_admitted_elsewhere = seen.refusal.code == Code.OVERLOADED and record.admitted
        return steps.HandBack() if is_admitted_elsewhere else _fail(record, seen.refusal)
    # An agent may be out of reach while its API server answers, when only the former is behind a connector.
    is_stuck = not seen.sandbox or seen.agent_failure is not None
    if silent_member and (seen.kubernetes_failed or is_stuck):
        return steps.LeaveMember(silent_member)
    if seen.kubernetes_failed:
        return _fail(record, state.timeout()) if now >= record.deadline else steps.Retry()
    if not (intent := record.intent):
        return _towards_intent(state, now)
    if sandbox := seen.sandbox:
        if sandbox.in_setup:
            return _in_setup(state, sandbox, intent, now)
        if _may_lack_init(state, sandbox) and (step := _towards_init(state, sandbox, intent, now)):
            return step
        if sandbox.firewall and not seen.are_rules_confirmed:
            return steps.ConfirmRules(sandbox)
        is_unconfirmed = record.restored_boot and not seen.is_restore_confirmed
        return steps.ConfirmRestore(sandbox) if is_unconfirmed else steps.HandOut(sandbox)
    if not state.locks.is_lost(intent):
        # The intent's author may have died before its write, or after it. Either way the same write is
        # repeated: it is guarded by the sandbox's version, so at most one copy lands. Lock then sets
        # `seen.sandbox`, or proves the lock lost. Once it is too late to write, Lock only looks: if the lock
        # is not there, the claim fails with `timeout`, and storing that abandons the lock.
        last = (
            max(record.deadline, intent.ready_by)
            if intent.ready_by
            else record.deadline + LAST_CHANCE_SECONDS
        )
        return steps.Lock(intent, may_write=now <= last)
    if record.step == Step.WAITING_READY:
        return steps.Abandon(f"{intent.name} did not get ready: it was deleted")
    return _towards_intent(state, now)


def _repaired(state: ClaimState, locked: Sequence[CachedSandbox], now: float) -> Record | None:
    """The record to store, if NATS has lost a lock that Kubernetes shows or that this run has tried."""
    stored = state.entry.record
    if recovered := recovered_record(locked, stored, now):
        return recovered
    return stored if stored and state.locks.is_missing_from(stored) else None


def _after_recovery(
    state: ClaimState, locked: Sequence[CachedSandbox], now: float
) -> steps.Initialise | steps.Answer | None:
    """The sandbox may have been handed out, so it is kept whatever becomes of its init."""
    record, seen = state.record, state.seen
    if not (record.is_recovered and record.intent and state.claim.has_digest(record.digest)):
        return None
    sandbox = next((each for each in locked if each.locked_by(record.intent)), None)
    if not sandbox or sandbox.deleting or not _may_lack_init(state, sandbox):
        return None
    if not (seen.agent_failure or seen.kubernetes_failed or seen.refusal):
        return steps.Initialise(sandbox, now)
    if seen.are_rules_confirmed:  # Only the init is missing, and a gateway can ask for that.
        return None
    failure = seen.agent_failure or seen.refusal
    why = failure.message if failure else state.last_kubernetes_error
    error = SandfleetError(Code.UNAVAILABLE, f"sandbox {sandbox.id} is claimed, but {why}")
    return steps.Answer(NO_RECORD.failed(error.info))


def _when_not_pending(state: ClaimState) -> steps.Answer | steps.Fail | steps.Begin:
    claim, record, stored_at = state.claim, state.record, state.entry.stored_at
    if record.cancelled:
        return steps.Answer(record)
    if record.release_requested and claim.submitted_at <= stored_at + RELEASE_OVERLAP_SECONDS:
        return steps.Fail(record.begun(claim.digest, None, None, 0).failed(CANCELLED))
    if record.sandbox:
        return steps.Answer(record) if claim.has_digest(record.digest) else _conflict(state)
    # A request that was sent after a failure is tried afresh; a redelivered one is not. Nor is one that has
    # used up its sandboxes.
    if (
        record.error
        and claim.has_digest(record.digest)
        and (claim.submitted_at <= stored_at or record.failures)
    ):
        return steps.Answer(record)
    return steps.Begin()


def _towards_intent(state: ClaimState, now: float) -> steps.Work:
    record, seen = state.record, state.seen
    if not seen.pool:
        if now > record.deadline + LAST_CHANCE_SECONDS:
            return _fail(record, state.timeout())
        if state.claim.request.template and not record.pool:
            return steps.FindTemplate()
        return (
            steps.FindSnapshot() if state.claim.request.snapshot and not seen.snapshot else steps.FindPool()
        )
    if len(record.failures) >= (1 if state.options.reserve_failed_sandbox else MAX_SANDBOXES_SPENT):
        return _fail(record, setup_failed(record.failures))
    if not seen.is_checked:
        return steps.Check()
    if seen.candidate:
        return _with_candidate(state, seen.candidate, now)
    if seen.empty_pool:
        return _on_empty_pool(state, seen.empty_pool, now)
    return steps.Acquire(steps.Source.NEW if record.cold_name else steps.Source.WARM)


def _on_empty_pool(state: ClaimState, empty: EmptyPool, now: float) -> steps.Work:
    record, options = state.record, state.options
    if options.create_on_no_stock and empty.can_create and not empty.was_late:
        return steps.Acquire(steps.Source.NEW)
    if empty.was_late and state.is_queued_to_create:
        return _fail(record, too_many_creates())
    if empty.was_late or not options.wait:
        why = f" ({empty.problem})" if empty.problem else ""
        return _fail(record, SandfleetError(Code.NO_STOCK, f"pool {state.claim.request.pool} is empty{why}"))
    return steps.AwaitFreshCache(min(record.deadline, now + STALE_RECHECK_SECONDS))


def _with_candidate(state: ClaimState, candidate: Candidate, now: float) -> steps.Work:
    record, options, request, sandbox = state.record, state.options, state.claim.request, candidate.sandbox
    if problem := lacking(request, sandbox.features):
        message = f"the stock is still of an older template, in which {problem}"
        return _fail(record, SandfleetError(Code.NO_STOCK, message))
    is_spoilt = sandbox.preparation and sandbox.preparation.changes_files and not sandbox.is_for_snapshot
    if request.snapshot and is_spoilt:
        message = "snapshot: the stock is still of an older template, whose preparation has changed its files"
        return _fail(record, SandfleetError(Code.NO_STOCK, message))
    if options.idle_seconds and not sandbox.runs_agent:
        message = "pauseWhenIdleSeconds: the stock is still of an older template, without the agent"
        return _fail(record, SandfleetError(Code.NO_STOCK, message))
    about = f"the stock of pool {sandbox.pool}"
    if refusal := refuse_pauses(request, options, about, sandbox.can_keep, sandbox.has_volumes):
        return _fail(record, refusal)
    if request.snapshot and not state.seen.is_image_matched:
        return steps.MatchImage(candidate)
    ready_by = now + options.wait_ready_seconds
    if not sandbox.available(now) or (request.image and sandbox.images[:1] != (request.image,)):
        if now >= record.deadline:  # The claim would spend a sandbox that it has no time to wait for.
            return _fail(record, state.timeout())
        return steps.StoreIntent(candidate, min(ready_by, record.deadline))
    if sandbox.runs_agent and not request.skip_init_runtime:
        ready_by = min(ready_by, max(record.deadline, now + LAST_CHANCE_SECONDS))
        # Only a sandbox in setup can be kept as failed.
        is_simple = needs_only_init(request) and not options.reserve_failed_sandbox
        return steps.StoreIntent(candidate, ready_by, probes_agent=is_simple)
    return steps.StoreIntent(candidate, ready_by=None)


def _may_lack_init(state: ClaimState, sandbox: CachedSandbox) -> bool:
    """Of one that is handed over, which does not show whether its lock did that or a second write."""
    if state.seen.is_set_up or not (sandbox.agent_plan and sandbox.holder) or sandbox.holder.reserved:
        return False
    return needs_only_init(state.claim.request)


def _towards_init(state: ClaimState, sandbox: CachedSandbox, intent: Intent, now: float) -> steps.Work | None:
    """None if the sandbox is to be handed out although its agent does not answer.

    Another run's sandbox may be in use, with NATS having lost the outcome, so silence is no reason to
    delete it (G4).
    """
    failure, ready_by = state.seen.agent_failure, intent.ready_by or now
    if not failure:
        return steps.Initialise(sandbox, ready_by)
    may_yet_answer = now < ready_by and sandbox.state(now) is State.RUNNING
    if state.own_lock == intent.lock or failure.retry_at is None or may_yet_answer:
        return _in_setup(state, sandbox, intent, now)
    return None


def _in_setup(state: ClaimState, sandbox: CachedSandbox, intent: Intent, now: float) -> steps.Work:
    record, agent, health = state.record, state.seen.agent_failure, sandbox.state(now)
    ready_by = intent.ready_by or sandbox.ready_by or 0
    if health is State.RUNNING and not agent:
        must_restore = state.claim.request.snapshot and not state.seen.is_restored
        return steps.Restore(sandbox, ready_by) if must_restore else steps.SetUp(sandbox, ready_by)
    if record.step != Step.WAITING_READY:
        return steps.AnnounceSetup(sandbox, intent.lock_type)
    if sandbox.reason in NETWORK_REFUSALS:  # Another sandbox would fare no better.
        refusal = SandfleetError(Code.SETUP_FAILED, failure_of(sandbox))
        return steps.IfUnchanged(sandbox, _fail(record, refusal))
    cannot_start = health is State.ENDED or sandbox.reason in (START_FAILED, FIREWALL_UNAVAILABLE)
    is_hopeless = cannot_start or (agent is not None and agent.retry_at is None)
    if not is_hopeless and now < ready_by:
        return steps.AwaitReady(min(agent.retry_at, ready_by) if agent and agent.retry_at else ready_by)
    can_be_kept = sandbox.in_setup and not sandbox.deleting and sandbox.reason not in NETWORK_HOLDS
    if state.options.reserve_failed_sandbox and can_be_kept:
        return steps.IfUnchanged(sandbox, steps.KeepFailed(sandbox))
    why = agent.message if agent else why_not_ready(sandbox)
    is_out_of_time = not is_hopeless and ready_by >= record.deadline
    if intent.lock_type == "create" and is_out_of_time and not record.failures:
        # A sandbox that was created for the claim has cost the pool nothing, so the caller may try again.
        timeout = SandfleetError(Code.TIMEOUT, f"{sandbox.key.name} was not ready in time: {why}")
        return steps.IfUnchanged(sandbox, _fail(record, timeout))
    return steps.IfUnchanged(sandbox, steps.Abandon(failure_of(sandbox, why), sandbox.id))


def _fail(record: Record, error: SandfleetError) -> steps.Fail:
    if record.failures and error.retryable:  # A retry would spend more sandboxes on the same request.
        error = setup_failed(record.failures)
    return steps.Fail(record.failed(error.info))


def _conflict(state: ClaimState) -> steps.Answer:
    error = SandfleetError(Code.CONFLICT, f"claim {state.claim.key.id} was made before with another body")
    return steps.Answer(NO_RECORD.failed(error.info))
