"""Which of a pool's templates is its last good one. Pure."""

from sandfleet.kube import Json
from sandfleet.pool_scaler.plan import PoolSandboxes
from sandfleet.resources.sandboxes.templates import Template


def was_edited_at_size_zero(status: Json, sandboxes: PoolSandboxes, revision: str) -> bool:
    """There was nothing to roll then, and whoever scales it up expects the new template."""
    was_settled = status.get("currentRevision") == status.get("updateRevision")
    return was_settled and not status.get("replicas") and not sandboxes.of_other_revisions(revision)


def good_after(
    good: Template | None, wanted: Template, sandboxes: PoolSandboxes, *, proven: bool
) -> Template | None:
    """`wanted` takes over when its rollout is complete. A pool's first template has only to get ready."""
    if sandboxes.of_other_revisions(wanted.revision):
        return good
    return wanted if proven or (good is None and sandboxes.available) else good
