"""Which shards have which namespaces. A shard is named by its selector of namespaces."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

from sandfleet.messages.labels import Selector
from sandfleet.resources.fleet.offloading import source_by_name
from sandfleet.resources.sharding.slices import (
    BUCKET_LABEL,
    BUCKETS,
    NAMESPACE_LABEL,
    bucket_of,
    namespace_labels,
)
from sandfleet.runtime.shard_scope import holds

WHOLE = ""
"""The shard of a replica that has every namespace."""

_CUT_SHORT = re.compile(r"-[0-9a-f]{8}\Z")
_UNNAMED = "\0"

_Part = tuple[str, int]
"""A namespace that some selector names, or the unnamed ones of a bucket. No shard can split one."""


@lru_cache(maxsize=1024)
def address_of(shard: str) -> str:
    """A subject's token. So a message reaches only replicas that have exactly these namespaces."""
    return hashlib.sha256(shard.encode()).hexdigest()[:16]


def holder_of(namespace: str, known: Sequence[str]) -> str | None:
    """`known` is in the order of preference."""
    return next((shard for shard in known if holds(shard, namespace)), None)


@lru_cache(maxsize=64)
def cover(known: tuple[str, ...]) -> dict[str, tuple[str, ...]] | None:
    """Shards that have every namespace between them, or None if a namespace has none.

    Each comes with the earlier ones that overlap it, whose namespaces it must leave out of a count.
    """
    missing, chosen = _parts_named_by(known), dict[str, tuple[str, ...]]()
    held = {shard: _parts_held(shard, missing) for shard in known}
    for shard in known:
        if held[shard] & missing:
            chosen[shard] = tuple(earlier for earlier in chosen if held[earlier] & held[shard])
            missing -= held[shard]
    if WHOLE in chosen:
        return {WHOLE: ()}
    return None if missing else chosen


def buckets_of(shard: str) -> set[int]:
    """Those in which it may have a namespace."""
    return {bucket for _, bucket in _parts_held(shard, _parts_named_by([shard]))}


def home_bucket(namespace: str) -> int:
    return bucket_of(source_by_name(namespace))


def may_hold_mirror(shard: str, namespace: str) -> bool:
    """For a member's namespace. Only a generated name that was not cut short tells whose mirror it is."""
    source = source_by_name(namespace)
    return source == namespace or _CUT_SHORT.search(source) is not None or holds(shard, source)


def _parts_named_by(shards: Iterable[str]) -> set[_Part]:
    terms = (term for shard in shards for term in Selector.parse(shard).terms if term.key == NAMESPACE_LABEL)
    named = {(name, bucket_of(name)) for term in terms for name in term.values or ()}
    return named | {(_UNNAMED, bucket) for bucket in range(BUCKETS)}


def _parts_held(shard: str, parts: Iterable[_Part]) -> set[_Part]:
    selector = Selector.parse(shard)
    return {
        (name, bucket)
        for name, bucket in parts
        if selector.matches(namespace_labels(name) | {BUCKET_LABEL: str(bucket)})
    }
