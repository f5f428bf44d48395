"""Whether two shards can see the same object. Pure."""

from collections.abc import Iterable, Iterator
from functools import lru_cache

from sandfleet.messages.labels import Term
from sandfleet.messages.shards import Limit, ShardSpec
from sandfleet.resources.sharding import slices
from sandfleet.resources.sharding.slices import ANY, BUCKET_LABEL, BUCKETS, NAMESPACE_LABEL, Slice

# Stands for every name that no selector mentions.
_OTHER = "\0"


def overlap(first: ShardSpec, second: ShardSpec) -> str | None:
    """An example of what both own. A resource that neither limits is shared on purpose."""
    return _overlap(first.encode(), second.encode())


@lru_cache(maxsize=4096)
def _overlap(*encoded: bytes) -> str | None:
    limits = [limit for each in encoded for limit in ShardSpec.model_validate_json(each).limits]
    if not limits:
        return "everything"
    for group, plural in _resources_in(limits):
        is_limited = any(slices.applies(limit, group, plural) for limit in limits)
        if is_limited and (where := example_in(slices.slice_for(limits, group, plural))):
            return where if plural == _OTHER else f"{plural} in {where}"
    return None


def example_in(part: Slice) -> str | None:
    """None if no object can be in it."""
    terms = part.of_objects.terms
    if not all(_can_hold(key, [term for term in terms if term.key == key]) for key in {t.key for t in terms}):
        return None
    for term in part.of_namespaces.terms:
        if term.key == NAMESPACE_LABEL and term.values is not None and not term.negated:
            return next((f"namespace {name}" for name in sorted(term.values) if part.holds(name)), None)
    for bucket in range(BUCKETS):
        if part.of_namespaces.matches(slices.namespace_labels(_OTHER) | {BUCKET_LABEL: str(bucket)}):
            return f"bucket {bucket}"
    return None


def _can_hold(key: str, terms: list[Term]) -> bool:
    values = {_OTHER, *(value for term in terms for value in term.values or ())}
    candidates: list[dict[str, str]] = [{}, *({key: value} for value in values)]
    return any(all(term.matches(labels) for term in terms) for labels in candidates)


def _resources_in(limits: Iterable[Limit]) -> Iterator[tuple[str, str]]:
    related = [each for limit in limits for each in limit.resources]
    for group in sorted({_OTHER, *(group for each in related for group in each.api_groups)} - {ANY}):
        for plural in sorted({_OTHER, *(plural for each in related for plural in each.resources)} - {ANY}):
            yield group, plural
