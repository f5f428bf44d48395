"""What the nodes make of an image's name, since they pull nothing."""

import hashlib
import re

from sandfleet.kube import Json

UNPULLABLE_SUFFIX = ".invalid"
PULL_FAILURE = 'failed to pull image "{}": the local stack has no registry under .invalid'
_PULL_FAILURE_PATTERN = re.compile("(.*)".join(map(re.escape, PULL_FAILURE.split("{}"))))


def can_pull(image: str) -> bool:
    registry, slash, _ = image.partition("/")
    return not (slash and registry.partition(":")[0].lower().endswith(UNPULLABLE_SUFFIX))


def image_id(image: str) -> str:
    """Without a digest, each name stands for content of its own."""
    tagged, _, digest = image.partition("@")
    name = re.sub(r":[^:/]*$", "", tagged)  # A colon before a slash belongs to the registry's port.
    return f"{name}@{digest or 'sha256:' + hashlib.sha256(image.encode()).hexdigest()}"


def pull_failure(image: str) -> Json:
    """The state of a container whose image cannot be pulled."""
    return {"waiting": {"reason": "ErrImagePull", "message": PULL_FAILURE.format(image)}}


def image_not_pulled(state: Json) -> str | None:
    """The image of a `pull_failure`. None for any other state, also a pull failure that someone else set."""
    match = _PULL_FAILURE_PATTERN.fullmatch(state.get("waiting", {}).get("message", ""))
    return match[1] if match else None
