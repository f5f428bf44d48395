"""Which namespaces a shard has, given the selector by which its replicas name it."""

from functools import lru_cache

from sandfleet.messages.labels import Selector
from sandfleet.resources.fleet.offloading import source_by_name
from sandfleet.resources.sharding.slices import Slice


@lru_cache(maxsize=65_536)
def holds(selector: str, namespace: str) -> bool:
    """A mirror counts as its source. The empty selector holds every namespace."""
    return Slice(Selector.parse(selector)).holds(source_by_name(namespace))
