"""Finds the installed services and sidecars by their entry points."""

from collections.abc import Callable, Sequence
from importlib.metadata import entry_points

from sandfleet.runtime.service import ENTRY_POINT_GROUP, Service, Sidecar

SIDECAR_GROUP = "sandfleet.sidecars"


def service_names() -> list[str]:
    return sorted(entry_points(group=ENTRY_POINT_GROUP).names)


def load_service(name: str) -> Service:
    service: Service = entry_points(group=ENTRY_POINT_GROUP)[name].load()
    return service


def sidecar_names() -> list[str]:
    return sorted(entry_points(group=SIDECAR_GROUP).names)


def load_sidecar(name: str) -> Sidecar | Callable[[Sequence[str]], object]:
    """A declaration, or for a sidecar that does not use the runtime, a function that takes its arguments."""
    sidecar: Sidecar | Callable[[Sequence[str]], object] = entry_points(group=SIDECAR_GROUP)[name].load()
    return sidecar
