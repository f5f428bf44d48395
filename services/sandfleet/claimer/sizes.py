"""How large a sandbox is, by its template, which is schemaless and so may hold anything. Pure."""

import re

from sandfleet.kube import Json
from sandfleet.messages.replies import Size
from sandfleet.resources.templates import agent_container

_QUANTITY = re.compile(r"([0-9]{1,19}(?:\.[0-9]{0,9})?(?:[eE][0-9]{1,2})?)(m|[kMGTP]|[KMGTP]i|)")
_UNITS = (
    {"m": 0.001, "": 1}
    | {unit: 1000**power for power, unit in enumerate("kMGTP", 1)}
    | {f"{unit}i": 1024**power for power, unit in enumerate("KMGTP", 1)}
)


def size_of(spec: Json) -> Size:
    container = agent_container(spec.get("template"), spec.get("agent") or {}) or {}
    volumes = (volume.get("spec") for volume in spec.get("volumeClaimTemplates", ()))
    return Size(
        cpus=_amount(container, "cpu"),
        memory_bytes=int(_amount(container, "memory")),
        disk_bytes=int(sum(_amount(volume, "storage") for volume in volumes)),
    )


def _amount(holder: object, resource: str) -> float:
    for bound in ("limits", "requests"):
        value = holder
        for field in ("resources", bound, resource):
            value = value.get(field) if isinstance(value, dict) else None
        if found := _QUANTITY.fullmatch(str(value)):
            return min(float(float(found[1]) * _UNITS[found[2]]), 2**62)
    return 0
