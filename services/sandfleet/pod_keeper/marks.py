"""A Pod's marks: annotations against eviction, and labels that say who has claimed it. Pure."""

import sys
from typing import NamedTuple, Self

from sandfleet.kube import Json
from sandfleet.resources import names
from sandfleet.resources.sandboxes.sandbox import Sandbox

# As Cluster Autoscaler and Karpenter read it. Warm Pods have it too: a claim writes only to the Sandbox, so
# a mark that waited for the claim would come after the hand-over.
NO_EVICTION = {
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    "karpenter.sh/do-not-disrupt": "true",
}
CLAIM_LABELS = (names.CLAIMED_LABEL, names.OWNER_LABEL, names.CLAIM_LABEL, names.BATCH_LABEL)


class Marks(NamedTuple):
    """The values of `CLAIM_LABELS` and of `NO_EVICTION`'s keys, in their order."""

    labels: tuple[str | None, ...]
    annotations: tuple[str | None, ...]

    @classmethod
    def read(cls, meta: Json) -> Self:
        labels, annotations = meta.get("labels") or {}, meta.get("annotations") or {}
        return cls(
            tuple(_shared(labels.get(key)) for key in CLAIM_LABELS),
            tuple(_shared(annotations.get(key)) for key in NO_EVICTION),
        )


def missing_marks(sandbox: Sandbox, present: Marks) -> dict[str, dict[str, str]]:
    """The labels and annotations to set. Until it is claimed, those that the Pod has already stand."""
    held = ("true", sandbox.owner, sandbox.claim, sandbox.batch)
    parts = {
        "labels": zip(CLAIM_LABELS, held if sandbox.locked else ("false",), present.labels, strict=False),
        "annotations": zip(NO_EVICTION, NO_EVICTION.values(), present.annotations, strict=True),
    }
    return {
        part: {key: new for key, new, old in rows if new and new != old and (old is None or sandbox.locked)}
        for part, rows in parts.items()
    }


def _shared(value: object) -> str | None:
    return None if value is None else sys.intern(str(value))
