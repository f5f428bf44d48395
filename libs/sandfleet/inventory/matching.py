"""The tests that are made on a parsed object, so that they mean the same on both databases."""

import re
from typing import Any

from sandfleet.inventory.query import FieldTest, LabelTest, Operator, Path, Query
from sandfleet.inventory.rows import controller_of, created_at, dump, key_of, key_text
from sandfleet.kube import Json

INTEGER = re.compile(r"-?[0-9]{1,19}")


def object_passes(query: Query, obj: Json) -> bool:
    """As a scan would decide, but for the query's sources and grant. An owner must be direct, and by uid."""
    metadata = obj["metadata"]
    if query.labels and not all(_label_passes(test, obj) for test in query.labels):
        return False
    if query.fields and not all(field_passes(test, obj) for test in query.fields):
        return False
    if query.name_parts or query.excluded_name_parts:
        has_part = key_of(obj)[1].__contains__
        if not all(map(has_part, query.name_parts)) or any(map(has_part, query.excluded_name_parts)):
            return False
    if query.since is not None and created_at(metadata) < query.since:
        return False
    if query.before is not None and created_at(metadata) >= query.before:
        return False
    return not query.owner or controller_of(metadata.get("ownerReferences")) == key_text(query.owner.uid)


def _label_passes(test: LabelTest, obj: Json) -> bool:
    if test.operator in (Operator.GREATER, Operator.LESS):
        return comparison_passes(test, obj)
    labels = obj["metadata"].get("labels")
    is_found = isinstance(labels, dict) and test.key in labels
    if test.operator in (Operator.IN, Operator.NOT_IN):
        is_found = is_found and labels[test.key] in test.values
    return is_found == (test.operator in (Operator.IN, Operator.EXISTS))


def field_passes(test: FieldTest, obj: Json) -> bool:
    found = _values_at(test.path, obj)
    if test.operator in (Operator.EXISTS, Operator.ABSENT):
        return bool(found) == (test.operator is Operator.EXISTS)
    texts = [value if isinstance(value, str) else dump(value).decode() for value in found] or [""]
    return any(text in test.values for text in texts) == (test.operator is Operator.IN)


def comparison_passes(test: LabelTest, obj: Json) -> bool:
    """For > and <, which only a label that is an integer can pass."""
    for value in _values_at(("metadata", "labels", test.key), obj):
        if isinstance(value, str) and INTEGER.fullmatch(value):
            difference = int(value) - int(test.values[0])
            return difference > 0 if test.operator is Operator.GREATER else difference < 0
    return False


def _values_at(path: Path, obj: Json) -> list[Any]:
    found: list[Any] = [obj]
    for step in path:
        if isinstance(step, str):
            found = [value.get(step) for value in found if isinstance(value, dict)]
        else:
            part = slice(None) if step is None else slice(step, step + 1)
            found = [item for value in found if isinstance(value, list) for item in value[part]]
    return [value for value in found if value is not None]
