"""What can be asked of the inventory, and what it answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Literal, NamedTuple

from sandfleet.kube import Resource

SortColumn = Literal["cluster", "resource", "namespace", "name", "created_at", "resource_version"]
Path = tuple[str | int | None, ...]
"""Keys of objects and positions in lists. None is any position."""


class Operator(Enum):
    IN = "in"
    NOT_IN = "notin"
    EXISTS = "exists"
    ABSENT = "!"
    GREATER = ">"
    LESS = "<"


class LabelTest(NamedTuple):
    key: str
    operator: Operator
    values: tuple[str, ...] = ()


class FieldTest(NamedTuple):
    """Values compare as text, and a missing field as the empty text."""

    path: Path
    operator: Operator
    values: tuple[str, ...] = ()


class SortKey(NamedTuple):
    column: SortColumn
    descending: bool = False


@dataclass(frozen=True, kw_only=True)
class Owner:
    """A controller, by its uid or else by its name among `resources`."""

    cluster: str
    uid: str = ""
    name: str = ""
    resources: tuple[Resource, ...] = ()
    seniority: int = 0
    """How many controllers stand between it and the objects."""


@dataclass(frozen=True, kw_only=True)
class Query:
    """Objects of these sources that pass every test."""

    sources: Sequence[tuple[str, Resource]]
    """Cluster and resource."""
    granted: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """For each cluster of which only some namespaces may be read, those namespaces."""
    labels: tuple[LabelTest, ...] = ()
    fields: tuple[FieldTest, ...] = ()
    name_parts: tuple[str, ...] = ()
    excluded_name_parts: tuple[str, ...] = ()
    since: int | None = None
    before: int | None = None
    owner: Owner | None = None
    order: tuple[SortKey, ...] = ()
    """Ties go by cluster, resource, namespace and name."""


class Position(NamedTuple):
    """An object's place in every order."""

    cluster: str
    resource: str
    namespace: str
    name: str
    created_at: int
    resource_version: int


class Cursor(NamedTuple):
    """Where a page starts."""

    after: Position | None = None
    skip: int = 0
    """Matches to pass over from there."""


@dataclass(frozen=True)
class Page:
    objects: list[str]
    """As JSON."""
    next: Cursor | None
    """None if nothing more matches."""
    remaining: int | None = None
    """Matches after this page, if asked for and counted in time."""
    version: int | None = None
    """If asked for: the changes after this version bring the page up to date."""


NAME: Path = ("metadata", "name")
NAMESPACE: Path = ("metadata", "namespace")
UID: Path = ("metadata", "uid")
