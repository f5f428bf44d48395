"""A claim's record as Kubernetes tells it, for when NATS has lost some or all of it."""

from collections.abc import Sequence

from sandfleet.claimer.model.claim_patches import SAFETY_SHUTDOWN_SECONDS
from sandfleet.claimer.model.failures import failure_of, setup_failed
from sandfleet.claimer.model.locks import LockHistory
from sandfleet.claimer.model.record import NO_RECORD, Record
from sandfleet.claimer.model.sandbox import CachedSandbox, intent_for


def recovered_record(locked: Sequence[CachedSandbox], record: Record | None, now: float) -> Record | None:
    """None unless one of the sandboxes that are `locked` for the claim shows a lock that `record` has lost.

    That one may have been handed out, so it becomes the outcome. If it is still in setup, the setup goes on.
    """
    held = {sandbox.holder.lock: sandbox for sandbox in locked if sandbox.holder}
    unknown = [lock for lock in held if lock.text not in LockHistory.known_to(record)]
    if not unknown or (record and (record.sandbox or record.cancelled)):
        return None
    if record and record.intent and any(lock.text == record.intent.lock for lock in held):
        return None
    # The latest, since an earlier one was abandoned. Versions do not compare across clusters.
    lock = max(
        unknown, key=lambda lock: (not held[lock].in_setup, held[lock].claimed_at or 0, held[lock].version)
    )
    sandbox = held[lock]
    deadline = (sandbox.shutdown_at or 0) - SAFETY_SHUTDOWN_SECONDS
    begun = (record or NO_RECORD).begun(lock.digest, sandbox.home_namespace, sandbox.pool, deadline)
    if sandbox.holder and sandbox.holder.snapshot:
        begun = begun.restoring(sandbox.holder.snapshot, begun.namespace, begun.pool)
    pending = begun.locking(intent_for(sandbox, lock.text, "update", sandbox.ready_by)).setting_up()
    return pending if sandbox.in_setup else served(pending, sandbox, now).recovered()


def served(record: Record, sandbox: CachedSandbox, now: float) -> Record:
    """The outcome of a claim whose sandbox has been handed over."""
    error = None
    if sandbox.holder and sandbox.holder.reserved:
        failure = record.failures[-1] if record.failures else failure_of(sandbox)
        error = setup_failed([f"{failure}; it is kept as {sandbox.id}"]).info
    return record.served(sandbox.summary(now), error)
