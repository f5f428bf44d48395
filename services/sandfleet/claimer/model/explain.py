"""What a claim is doing, and what holds it up."""

from sandfleet.claimer.model.record import Record
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.messages.base import moment
from sandfleet.messages.replies import ClaimResult, Explanation, Step
from sandfleet.resources.sandboxes.readiness import why_not_ready

_DOING: dict[str, str] = {
    Step.WAITING_FOR_STOCK: "waits for a warm sandbox",
    Step.WAITING_TO_CREATE: "waits for a warm sandbox, or for its turn under the limit on new ones",
    Step.CREATING: "creates a sandbox, because the pool is empty",
    Step.LOCKING: "locks a sandbox",
    Step.WAITING_READY: "has locked a sandbox, and waits for it to get ready",
}


def explain_record(
    claim: str, record: Record, locked: CachedSandbox | None, pool_problem: str | None
) -> Explanation:
    step, cause = record.step or Step.WAITING_FOR_STOCK, None
    if record.error:
        status, step, message = "failed", Step.DONE, f"{record.error.code}: {record.error.message}"
    elif record.sandbox:
        status, step, message = "claimed", Step.DONE, f"got sandbox {record.sandbox.id}"
    else:
        step = Step.WAITING_READY if locked and locked.in_setup else step
        status, message = "waiting", _DOING.get(step, step)
        cause = why_not_ready(locked) if locked and step == Step.WAITING_READY else pool_problem
    return Explanation(
        claim=claim,
        status=status,
        step=step,
        message=message,
        cause=cause,
        namespace=record.namespace,
        pool=record.pool,
        deadline=moment(record.deadline) if record.pending else None,
        failures=list(record.failures),
    )


def explain_rejection(claim: str, result: ClaimResult) -> Explanation:
    """A request that is invalid gets a result, but no record."""
    message = f"{result.error.code}: {result.error.message}" if result.error else "got a sandbox"
    return Explanation(claim=claim, status=result.status, step=Step.DONE, message=message)
