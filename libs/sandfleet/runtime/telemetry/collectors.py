"""The collectors of metrics that belong to one `Runtime`, of which a process may have several."""

from prometheus_client import REGISTRY
from prometheus_client.registry import Collector

_registered: dict[type, Collector] = {}


def register(collector: Collector) -> None:
    """In place of an earlier one of its class."""
    if earlier := _registered.get(type(collector)):
        unregister(earlier)
    _registered[type(collector)] = collector
    REGISTRY.register(collector)


def unregister(collector: Collector) -> None:
    """Unless it has been replaced."""
    if _registered.get(type(collector)) is collector:
        REGISTRY.unregister(_registered.pop(type(collector)))
