"""What the pod keeper derives from a Sandbox's spec, once for all the sandboxes of a pool. Pure."""

import sys
from functools import lru_cache
from typing import NamedTuple

import orjson

from sandfleet.kube import Json
from sandfleet.pod_keeper.images import digest_without_images
from sandfleet.resources.sandboxes.templates import containers_of
from sandfleet.resources.sandboxes.unhonoured import ignored_fields

MAX_SHARED_BYTES = 32 << 10
_LIFETIME = ("shutdownTime", "pauseTime", "paused")


class SpecSummary(NamedTuple):
    ignored: tuple[str, ...]
    container_names: tuple[str, ...]
    template_digest: str | None
    text: bytes | None
    """The spec as JSON, without its lifetime. None if that is too large to keep."""


def summary_of(spec: Json) -> SpecSummary:
    try:
        text = orjson.dumps({field: value for field, value in spec.items() if field not in _LIFETIME})
    except orjson.JSONEncodeError:  # Nested too deeply.
        return _summary(spec, None)
    return _shared(text) if len(text) <= MAX_SHARED_BYTES else _summary(spec, None)


@lru_cache(maxsize=256)
def _shared(text: bytes) -> SpecSummary:
    return _summary(orjson.loads(text), text)


def _summary(spec: Json, text: bytes | None) -> SpecSummary:
    template = spec.get("template")
    names = tuple(sys.intern(str(container.get("name"))) for container in containers_of(template))
    return SpecSummary(ignored_fields(spec), names, digest_without_images(template), text)
