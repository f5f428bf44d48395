"""Which of a pool's templates is its last good one. Pure."""

from sandfleet.kube import Json
from sandfleet.pool_scaler.plan import PoolSandboxes
from sandfleet.resources.sandboxes.firewall import defaults_of
from sandfleet.resources.sandboxes.sandbox import Sandbox
from sandfleet.resources.sandboxes.templates import Template


def was_edited_at_size_zero(status: Json, sandboxes: PoolSandboxes, revision: str) -> bool:
    """There was nothing to roll then, and whoever scales it up expects the new template."""
    was_settled = status.get("currentRevision") == status.get("updateRevision")
    return was_settled and not status.get("replicas") and not sandboxes.of_other_revisions(revision)


def without_defaults(sandboxes: PoolSandboxes, wanted: Template) -> list[Sandbox]:
    """Those that go at once, since a claim that gives no rules would not get the pool's with them."""
    if (defaults := defaults_of(wanted.firewall)) is None:
        return []
    older = sandboxes.of_other_revisions(wanted.revision)
    return [each for each in older if not (each.firewall and each.firewall.defaults == defaults)]


def good_after(
    good: Template | None, wanted: Template, sandboxes: PoolSandboxes, *, proven: bool
) -> Template | None:
    """`wanted` takes over when its rollout is complete. A pool's first template has only to get ready."""
    if sandboxes.of_other_revisions(wanted.revision):
        return good
    return wanted if proven or (good is None and sandboxes.available) else good
