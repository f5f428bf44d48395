"""The marks that make an object ours, and the labels and annotations that a copy carries."""

from collections.abc import Mapping
from typing import NamedTuple

from sandfleet.kube import HUB, Json
from sandfleet.resources.fleet.offloading import DESTINATION_LABEL, ORIGIN_LABEL
from sandfleet.resources.names import SOURCE_ANNOTATION

# So that a key is removed with its source's, while one that the member added stays.
KEYS_ANNOTATION = "sandfleet.io/copied-keys"

Entries = dict[str, str]


class Origin(NamedTuple):
    """The source of a copy. Labels alone would not do, since controllers pass them on to other objects."""

    member: str
    kind: str
    namespace: str
    """In the hub."""
    name: str
    uid: str


def origin_of(cluster: str, obj: Json, hub_id: str) -> Origin | None:
    labels = obj["metadata"].get("labels", {})
    if labels.get(ORIGIN_LABEL) != hub_id:
        return None
    member = labels.get(DESTINATION_LABEL, "")
    parts = obj["metadata"].get("annotations", {}).get(SOURCE_ANNOTATION, "").split("/")
    return Origin(member, *parts) if len(parts) == 4 and cluster in (HUB, member) else None


def marked(origin: Origin, hub_id: str, labels: Entries, annotations: Entries, present: Json | None) -> Json:
    """The fields that give an object these labels and annotations, and our marks."""
    had_labels, had_annotations = ((present or {}).get("metadata", {}).get(part, {}) for part in _PARTS)
    label_keys, _, annotation_keys = had_annotations.get(KEYS_ANNOTATION, "").partition(";")
    marks = {SOURCE_ANNOTATION: "/".join(origin[1:])}
    annotations = _without(annotations, f"{SOURCE_ANNOTATION},{KEYS_ANNOTATION}")
    if labels or annotations:
        marks[KEYS_ANNOTATION] = f"{','.join(sorted(labels))};{','.join(sorted(annotations))}"
    return {
        "metadata/labels": _without(had_labels, label_keys)
        | labels
        | {ORIGIN_LABEL: hub_id, DESTINATION_LABEL: origin.member},
        "metadata/annotations": _without(had_annotations, f"{annotation_keys},{KEYS_ANNOTATION}")
        | annotations
        | marks,
    }


_PARTS = ("labels", "annotations")


def _without(entries: Mapping[str, str], keys: str) -> Entries:
    dropped = set(keys.split(","))
    return {key: value for key, value in entries.items() if key not in dropped}
