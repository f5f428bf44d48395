"""A column, and the pieces from which most are made."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from sandfleet.kube import Json
from sandfleet.search.tables.ages import age

NONE, UNKNOWN, UNSET = "<none>", "<unknown>", "<unset>"
WIDE = 1
"""The priority of a column that only `-o wide` shows."""

Cell = str | int | float | bool | None
Reader = Callable[[Json, float], object]
"""From an object and the present time. It may take the object to be well formed."""

ODD_OBJECT = (LookupError, TypeError, AttributeError, ValueError, OverflowError)
_CELL_TYPES = {
    "string": (str,),
    "date": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
}


@dataclass(frozen=True)
class Column:
    name: str
    read: Reader
    priority: int = 0
    type: str = "string"
    format: str = ""
    description: str = ""

    def definition(self) -> Json:
        return {
            "name": self.name,
            "type": self.type,
            "format": self.format,
            "description": self.description,
            "priority": self.priority,
        }

    def cell(self, obj: Json, now: float) -> Cell:
        """Blank for an odd object, which must not cost the others their table."""
        try:
            value: Any = self.read(obj, now)
        except ODD_OBJECT:
            return None
        return value if type(value) in _CELL_TYPES.get(self.type, ()) else None


def at(obj: Json, path: str, default: Any = None) -> Any:
    """The value at a dotted path. Kubernetes leaves empty values out, so empty and absent are alike."""
    value: Any = obj
    for field in path.split("."):
        if (value := value.get(field)) is None:
            return default
    return default if value in ("", [], {}) else value


def text(name: str, path: str, default: str = "", priority: int = 0) -> Column:
    return Column(name, lambda obj, _: at(obj, path, default), priority)


def count(name: str, path: str) -> Column:
    return Column(name, lambda obj, _: at(obj, path, 0), type="integer")


def size(name: str, *paths: str) -> Column:
    """How many entries these lists or maps hold together."""

    def read(obj: Json, _: float) -> int | None:
        found = [at(obj, path, []) for path in paths]
        return sum(map(len, found)) if all(isinstance(each, list | dict) for each in found) else None

    return Column(name, read, type="integer")


def since(name: str, path: str, default: str | None = None) -> Column:
    return Column(name, lambda obj, now: age(stamp, now) if (stamp := at(obj, path)) else default)


def labels(name: str, path: str, priority: int = 0) -> Column:
    def read(obj: Json, _: float) -> str:
        return listed(f"{key}={value}" for key, value in sorted(at(obj, path, {}).items()))

    return Column(name, read, priority)


def listed(words: Iterable[str], default: str = NONE) -> str:
    return ",".join(words) or default


def ratio(part: object, whole: object) -> str | None:
    return f"{part}/{whole}" if type(part) is type(whole) is int else None


def true_conditions(obj: Json) -> set[str]:
    return {entry["type"] for entry in at(obj, "status.conditions", []) if entry.get("status") == "True"}


def is_terminating(obj: Json) -> bool:
    return at(obj, "metadata.deletionTimestamp") is not None


# kubectl finds the name by its format, to put the kind before it.
NAME = Column("Name", lambda obj, _: obj["metadata"]["name"], format="name")
AGE = since("Age", "metadata.creationTimestamp")
