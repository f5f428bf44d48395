"""The Pod Security labels of a remote namespace. The pods of its pools never meet the hub's admission."""

import contextlib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import orjson

from sandfleet.kube import Json
from sandfleet.reflector.model.items import Identity, identity
from sandfleet.resources.fleet.offloading import SCHEDULING_LABEL

PREFIX = "pod-security.kubernetes.io/"
MODES = ("enforce", "audit", "warn")
LEVELS = ("privileged", "baseline", "restricted")
LATEST = "latest"
ENFORCE = f"{PREFIX}enforce"
DEFAULT_LEVEL = "baseline"
# For each label that we have set: our value, and the member's own that it stands in for.
RECORD_ANNOTATION = "sandfleet.io/pod-security-labels"

Labels = Mapping[str, str]


@dataclass(slots=True)
class HubNamespace(Identity):
    labels: Labels
    is_scheduling_enabled: bool

    @classmethod
    def read(cls, cluster: str, obj: Json) -> Self:
        is_enabled = obj["metadata"].get("labels", {}).get(SCHEDULING_LABEL) == "true"
        return cls(*identity(cluster, obj), _labels_of(obj["metadata"]), is_enabled)


def changes(present: Json, in_hub: Labels, floor: str | None) -> Json:
    """A merge patch for this metadata of a remote namespace, or nothing if it is right."""
    labels, record = _labels_of(present), _record_of(present)
    # Any value but the one that we left is the member's own.
    replaced = {key: theirs for key, (ours, theirs) in record.items() if labels.get(key) == ours}
    own = {key: value for key, value in (labels | replaced).items() if value is not None}
    if not (floor or any(_rank(each.get(ENFORCE, LEVELS[0])) for each in (own, in_hub))):
        floor = DEFAULT_LEVEL
    wanted = own | _strictest(own, in_hub, {ENFORCE: floor} if floor else {})
    new_record = {key: (value, own.get(key)) for key, value in wanted.items() if value != own.get(key)}
    if (wanted, new_record) == (labels, record):
        return {}
    return {
        "labels": {key: wanted.get(key) for key in labels.keys() | wanted.keys()},
        "annotations": {RECORD_ANNOTATION: orjson.dumps(new_record).decode() if new_record else None},
    }


def _strictest(own: Labels, *others: Labels) -> dict[str, str]:
    """`privileged` demands nothing, and as a label it would override the member's default."""
    labels = {}
    for mode in MODES:
        level, version = PREFIX + mode, f"{PREFIX}{mode}-version"
        if asking := [each for each in (own, *others) if _rank(each.get(level, LEVELS[0]))]:
            labels[level] = max((each[level] for each in asking), key=_rank)
            # The member's own version may stand alone, for its default level.
            if pinned := [each[version] for each in (own, *asking) if version in each]:
                unpinned = [LATEST for each in asking if version not in each]
                labels[version] = max(pinned + unpinned, key=_minor)
    return labels


def _rank(level: str) -> int:
    """Kubernetes takes an unknown one for the strictest."""
    return LEVELS.index(level if level in LEVELS else LEVELS[-1])


def _minor(version: str) -> float:
    return int(found[1]) if (found := re.fullmatch(r"v1\.([0-9]+)", version)) else math.inf


def _labels_of(metadata: Json) -> dict[str, str]:
    return {key: value for key, value in metadata.get("labels", {}).items() if key.startswith(PREFIX)}


def _record_of(metadata: Json) -> dict[str, tuple[str, str | None]]:
    with contextlib.suppress(ValueError, TypeError, AttributeError):
        written = orjson.loads(metadata.get("annotations", {}).get(RECORD_ANNOTATION, "{}"))
        return {key: (ours, theirs) for key, (ours, theirs) in written.items()}
    return {}
