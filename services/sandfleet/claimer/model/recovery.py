"""A claim's record as Kubernetes tells it, for when NATS has lost some or all of it. Pure."""

from sandfleet.claimer.model.claim_patches import SAFETY_SHUTDOWN_SECONDS
from sandfleet.claimer.model.failures import failure_of, setup_failed
from sandfleet.claimer.model.sandbox import CachedSandbox, intent_for
from sandfleet.claimer.state.record_store import Record
from sandfleet.kube import clock
from sandfleet.messages.replies import ClaimMetrics, Step


def recovered_record(locked: list[CachedSandbox], record: Record | None) -> Record | None:
    """None unless one of the sandboxes that are `locked` for the claim shows a lock that `record` has lost.

    That one may have been handed out, so it becomes the outcome. If it is still in setup, the setup goes on.
    """
    held = {sandbox.holder.lock: sandbox for sandbox in locked if sandbox.holder}
    unknown = [lock for lock in held if record is None or lock.text not in record.locks]
    if not unknown or (record and (record.sandbox or record.cancelled)):
        return None
    if record and record.intent and any(lock.text == record.intent.lock for lock in held):
        return None
    # The latest, since an earlier one was abandoned. Versions do not compare across clusters.
    lock = max(
        unknown, key=lambda lock: (not held[lock].in_setup, held[lock].claimed_at or 0, held[lock].version)
    )
    sandbox = held[lock]
    pending = Record(
        digest=lock.digest,
        namespace=sandbox.home_namespace,
        pool=sandbox.pool,
        deadline=(sandbox.shutdown_at or 0) - SAFETY_SHUTDOWN_SECONDS,
        step=Step.WAITING_READY,
        admitted=True,
        intent=intent_for(sandbox, lock.text, "update", sandbox.ready_by),
    )
    return (
        pending
        if sandbox.in_setup
        else served(pending, sandbox).model_copy(update={"metrics": ClaimMetrics()})
    )


def served(record: Record, sandbox: CachedSandbox) -> Record:
    """The outcome of a claim whose sandbox has been handed over."""
    is_reserved = sandbox.holder is not None and sandbox.holder.reserved
    failure = record.failures[-1] if record.failures else failure_of(sandbox)
    error = setup_failed([f"{failure}; it is kept as {sandbox.id}"]).info if is_reserved else None
    return record.outcome(sandbox=sandbox.summary(clock.now()), error=error)
