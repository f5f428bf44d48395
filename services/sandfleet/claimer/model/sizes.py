"""How large a sandbox is, by its template, which is schemaless and so may hold anything."""

from contextlib import suppress

from sandfleet.kube import Json
from sandfleet.messages.replies import Size
from sandfleet.resources.quantities import thousandths
from sandfleet.resources.sandboxes.templates import agent_container

MAX_BYTES = 2**62


def size_of(spec: Json) -> Size:
    container = agent_container(spec.get("template"), spec.get("agent") or {}) or {}
    volumes = (volume.get("spec") for volume in spec.get("volumeClaimTemplates", ()))
    return Size(
        cpus=_thousandths_of(container, "cpu") / 1000,
        memory_bytes=min(_thousandths_of(container, "memory") // 1000, MAX_BYTES),
        disk_bytes=min(sum(_thousandths_of(volume, "storage") for volume in volumes) // 1000, MAX_BYTES),
    )


def _thousandths_of(holder: object, resource: str) -> int:
    for bound in ("limits", "requests"):
        value = holder
        for field in ("resources", bound, resource):
            value = value.get(field) if isinstance(value, dict) else None
        with suppress(ValueError):
            return max(thousandths(str(value)), 0)
    return 0
