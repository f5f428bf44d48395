"""The tests that are made on a parsed object, so that they mean the same on both databases."""

import re
from typing import Any

from sandfleet.inventory.query import FieldTest, LabelTest, Operator, Path
from sandfleet.inventory.rows import dump
from sandfleet.kube import Json

INTEGER = re.compile(r"-?[0-9]{1,19}")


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
