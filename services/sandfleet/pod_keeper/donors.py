"""Which warm sandbox may give its Pod to one that resumes, and the writes that move it. Pure."""

import orjson

from sandfleet.kube import Json
from sandfleet.pod_keeper.marks import missing_marks
from sandfleet.pod_keeper.pods import Pod, owned_by
from sandfleet.pod_keeper.status import KeptSandbox
from sandfleet.resources import names
from sandfleet.resources.sandboxes.templates import InvalidSpec, template_of

# A container that has started with one of these would go on with the donor's, as in a subPathExpr.
_IDENTITY_FIELDS = ("metadata.name", f"metadata.labels['{names.SANDBOX_ID_LABEL}']")


def needed_revision(spec: Json) -> str | None:
    """Of the spec as it is now, since edits leave the revision's label alone. None if no donor will do."""
    try:
        template = template_of(spec, None)
    except InvalidSpec:
        return None
    text = orjson.dumps(template.pod).decode()
    reads_identity = any(f'"fieldPath":"{field}"' in text for field in _IDENTITY_FIELDS)
    return None if template.volumes or reads_identity else template.revision


def can_donate(donor: KeptSandbox, pod: Pod, sandbox: KeptSandbox, revision: str | None, now: float) -> bool:
    """Stock has never been locked, so nobody has initialised its agent or had a token for it."""
    is_stock = donor.warm_pool_id is not None and donor.pool == sandbox.pool and donor.available(now)
    has_deadline = donor.shutdown_at is not None or donor.pause_at is not None
    is_its_pod = (pod.uid, pod.sandbox_uid) == (donor.pod_uid, donor.uid)
    is_equivalent = (
        donor.revision == revision
        and pod.applied.rest == sandbox.template_digest
        and pod.applied.images == sandbox.wanted_images
        and not pod.applied.replaced
        and _can_take_saved_state(pod, sandbox)
    )
    # Only a restore keeps it unready until a claimer has replaced the donor's rules with its own.
    if sandbox.firewall and not sandbox.awaits_restore:
        return False
    return is_stock and not has_deadline and is_its_pod and pod.ready and not pod.deleting and is_equivalent


def _can_take_saved_state(pod: Pod, sandbox: KeptSandbox) -> bool:
    """A tag may have moved since the pause."""
    if not (sandbox.awaits_restore and sandbox.saved and sandbox.pause):
        return True
    return not sandbox.pause.needs_exact_image and sandbox.saved.digest in ("", *pod.digests)


def take_patch(sandbox: KeptSandbox) -> Json:
    """For the donor. Losing its owner makes the pool refill, and puts it beyond any claim or scale-down."""
    return {
        "metadata": {
            "ownerReferences": None,
            "labels": {names.POOL_LABEL: None, names.CLAIMED_LABEL: None},
            "annotations": {names.RECIPIENT_ANNOTATION: f"{sandbox.key.name}/{sandbox.uid}"},
        }
    }


def pod_patch(sandbox: KeptSandbox, pod: Pod) -> Json:
    """One write, so that the Pod always has one owner, and no policy finds it under another's labels."""
    marks = missing_marks(sandbox, pod.marks)
    return {
        "metadata": {
            "ownerReferences": owned_by(sandbox),
            "labels": marks["labels"] | {names.SANDBOX_ID_LABEL: sandbox.id},
            "annotations": marks["annotations"],
        }
    }
