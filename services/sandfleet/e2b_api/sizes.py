"""The sizes that a create or a connect may name. Pure."""

from sandfleet.e2b_api.bodies import Sized
from sandfleet.e2b_api.errors import ApiError, unsupported
from sandfleet.messages.replies import Size
from sandfleet.messages.templates import BuildInfo


def of_build(build: BuildInfo) -> Size:
    return Size(cpus=build.cpu_count, memory_bytes=build.memory_mb << 20)


def refusal(asked: Sized, size: Size | None) -> ApiError | None:
    """None if each size that is named is the one that the sandbox has."""
    size = size or Size()
    for name, wanted, actual in (
        ("cpuCount", asked.cpu_count, size.cpus),
        ("memoryMB", asked.memory_mb, size.memory_bytes >> 20),
    ):
        if wanted not in (None, actual):
            has = f"{name}={actual:.10g}" if actual else f"no {name}"
            why = f"a sandbox has its template's size, and this one has {has}. Build a template of that size"
            return unsupported(f"{name}={wanted} here", why)
    return None
