"""Which sandboxes reports tell of."""

from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.reports.facts import BatchKey
from sandfleet.messages import subjects


def batch_of(sandbox: CachedSandbox) -> BatchKey | None:
    """None unless it was handed out in a batch. Those in which templates are built do not count."""
    if not (sandbox.batch and sandbox.holder and sandbox.handed_out):
        return None
    owner, claim = sandbox.holder.claim
    # No lock covers the label, so it may be anything.
    if claim.startswith(subjects.BUILD_CLAIM_PREFIX) or not subjects.is_identifier(sandbox.batch):
        return None
    return BatchKey(owner, sandbox.batch)
