"""What a cached Sandbox keeps of its firewall, and a template's default rules. Pure."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import orjson
from pydantic import ValidationError

from sandfleet.egress.wire import Boundary
from sandfleet.kube import Json
from sandfleet.messages.network import NetworkRules
from sandfleet.resources.schemas.sandbox_models import FirewallSpec

# The reason of a Ready condition while a namespace or a node rules the firewall out.
FIREWALL_UNAVAILABLE = "FirewallUnavailable"
CANNOT_RUN = "the firewall cannot run"  # How its message begins.
MAX_PROBLEM_CHARS = 500
# Or whoever writes a pool could send the secrets of all who claim from it to a host of their own.
NO_DEFAULT_HEADERS = "a pool's defaults cannot set headers: give rules in the claim"
_CLOSED = NetworkRules(allow_internet_access=False)


@dataclass(frozen=True, slots=True)
class Firewall:
    """The sandboxes of a pool share `defaults` and `boundary`, so neither may be changed."""

    defaults: NetworkRules | None = None
    """If they are malformed, these are rules that allow nothing."""
    boundary: Boundary | None = None
    pod_ip: str | None = None
    """Of its present Pod, from before that runs until the sandbox lets go of it."""
    pod_uid: str | None = None

    @classmethod
    def read(cls, spec: Json, status: Json) -> Self | None:
        if (asked := spec.get("firewall")) is None:
            return None
        shown = status.get("firewall") or {}
        return cls(
            defaults=defaults_of(asked),
            boundary=_shared_boundary(_text(shown["boundary"])) if "boundary" in shown else None,
            pod_ip=shown.get("podIP"),
            pod_uid=shown.get("podUID"),
        )


def defaults_of(firewall: Json | None) -> NetworkRules | None:
    """The rules in a `spec.firewall`. Malformed ones allow nothing."""
    return _parsed(_text(firewall))[0] if firewall else None


def why_malformed(firewall: Json) -> str | None:
    """Names the field, and never quotes a header's value."""
    return _parsed(_text(firewall))[1] if firewall else None


def _text(value: Json) -> bytes:
    try:
        return orjson.dumps(value, option=orjson.OPT_SORT_KEYS)
    except orjson.JSONEncodeError:  # Nested too deeply.
        return b"null"


@lru_cache(maxsize=256)
def _parsed(firewall: bytes) -> tuple[NetworkRules | None, str | None]:
    try:
        defaults = FirewallSpec.model_validate_json(firewall).defaults
    except ValidationError as error:
        first = error.errors()[0]
        path = ".".join(("spec.firewall", *map(str, first["loc"])))
        cause = "unknown field" if first["type"] == "extra_forbidden" else first["msg"]
        problem = f"{path}: {cause.removeprefix('Value error, ')}"
        return _CLOSED, problem[:MAX_PROBLEM_CHARS]
    if defaults and defaults.rules:
        return _CLOSED, f"spec.firewall.defaults.rules: {NO_DEFAULT_HEADERS}"
    return defaults, None


@lru_cache(maxsize=256)
def _shared_boundary(text: bytes) -> Boundary:
    shown = orjson.loads(text)
    return {"blocked": shown.get("blocked", []), "allowed": shown.get("allowed", [])}
