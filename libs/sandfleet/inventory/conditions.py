"""Splits a query into conditions for SQL and checks for Python.

A condition holds only the names of parameters, so that what a caller wrote never becomes SQL, and so that
queries of one shape share a statement.
"""

import re
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, Self

from sandfleet.inventory.matching import comparison_passes, field_passes
from sandfleet.inventory.query import NAME, NAMESPACE, UID, FieldTest, LabelTest, Operator, Owner, Query
from sandfleet.inventory.rows import SHORTENED, dump, key_of, key_text, label_pattern, load, resource_key
from sandfleet.kube import Json

Test = Literal["equals", "among", "contains", "at_least", "below", "owned", "granted"]

MAX_NAME_PARTS_IN_SQL = 4

_SETS = (Operator.IN, Operator.NOT_IN)
_KEY_COLUMNS = {NAME: "name", NAMESPACE: "namespace", UID: "uid"}
# Text that every JSON writer spells the same way, which a fraction or an exponent is not.
_VERBATIM = re.compile(r"(?!-?[0-9]+(\.[0-9]+|(\.[0-9]+)?e-?[0-9]+)\Z)[\w.:/-]+", re.ASCII)


class Condition(NamedTuple):
    """One test in a WHERE clause, with the names of its parameters."""

    test: Test
    column: str
    parameters: tuple[str, ...]
    """`contains` passes on any of several."""
    negated: bool = False


class OwnerShape(NamedTuple):
    by_name: tuple[Condition, ...]
    between: tuple[Condition, ...]
    seniority: int


class Conditions:
    def __init__(self, prefix: str = "p") -> None:
        self.all: list[Condition] = []
        self.parameters: Json = {}
        self._prefix = prefix

    def copy(self) -> Self:
        other = type(self)(self._prefix)
        other.all, other.parameters = self.all.copy(), self.parameters.copy()
        return other

    def add(self, test: Test, column: str, *values: Any, negated: bool = False) -> Self:
        names = tuple(f"{self._prefix}{len(self.parameters) + i}" for i in range(len(values)))
        self.parameters.update(zip(names, values, strict=True))
        self.all.append(Condition(test, column, names, negated))
        return self

    def one_of(self, column: str, values: Collection[str], *, negated: bool = False) -> Self:
        if len(values) == 1:
            return self.add("equals", column, *values, negated=negated)
        return self.add("among", column, dump(list(values)).decode(), negated=negated)

    def pins(self, column: str) -> bool:
        """Whether the column is held to a few values."""
        return any(c.column == column and c.test in ("equals", "among") and not c.negated for c in self.all)


class Filter:
    """Everything in a query but its sources and order."""

    def __init__(self, query: Query) -> None:
        self.conditions = Conditions()
        self.owner: OwnerShape | None = None
        self._query = query
        self._checks: list[Callable[[Json], bool]] = []
        if query.granted:
            self._add_grant()
        for label in query.labels:
            self._add_label(label)
        for field in query.fields:
            self._add_field(field)
        for part in query.name_parts[:MAX_NAME_PARTS_IN_SQL]:
            if key_text(part) == part:
                self.conditions.add("contains", "name", part, SHORTENED)
        if query.since is not None:
            self.conditions.add("at_least", "created_at", query.since)
        if query.before is not None:
            self.conditions.add("below", "created_at", query.before)
        if query.owner:
            self._add_owner(query.owner)
        self.is_all_sql = not (self._checks or query.name_parts or query.excluded_name_parts)

    def passes(self, name: str, body: str) -> bool:
        """The rest of the query, for a row that SQL has let through."""
        if self._checks or SHORTENED in name:
            obj = load(body)
            _, name = key_of(obj)
            if not all(check(obj) for check in self._checks):
                return False
        has_all = all(part in name for part in self._query.name_parts)
        return has_all and not any(part in name for part in self._query.excluded_name_parts)

    def _add_grant(self) -> None:
        granted = self._query.granted
        whole = {cluster for cluster, _ in self._query.sources} - granted.keys()
        if not whole:  # An index can serve this one.
            self.conditions.one_of("namespace", frozenset().union(*granted.values()))
        if whole or len(set(granted.values())) > 1:
            places = [f"{cluster} {namespace}" for cluster in granted for namespace in granted[cluster]]
            self.conditions.add("granted", "place", dump(places).decode(), dump(list(whole)).decode())

    def _add_label(self, test: LabelTest) -> None:
        values: Sequence[str | None] = test.values if test.operator in _SETS else [None]
        patterns = [label_pattern(test.key, value) for value in values]
        negated = test.operator in (Operator.NOT_IN, Operator.ABSENT)
        self.conditions.add("contains", "labels", *patterns, negated=negated)
        if test.operator in (Operator.GREATER, Operator.LESS):
            self._checks.append(partial(comparison_passes, test))

    def _add_field(self, test: FieldTest) -> None:
        if test.path in _KEY_COLUMNS and test.operator in _SETS:
            keys = {key_text(value) for value in test.values}
            self.conditions.one_of(_KEY_COLUMNS[test.path], keys, negated=test.operator is Operator.NOT_IN)
            return
        self._checks.append(partial(field_passes, test))
        if test.operator is Operator.IN and all(map(_VERBATIM.fullmatch, test.values)):
            # Most rows then never leave the database.
            self.conditions.add("contains", "body", *test.values)

    def _add_owner(self, owner: Owner) -> None:
        named, between = Conditions("owner"), Conditions("between")
        if (granted := self._query.granted.get(owner.cluster)) is not None:
            between.one_of("namespace", granted)
        if not owner.uid:
            named.one_of("resource", [resource_key(resource) for resource in owner.resources])
            named.one_of("cluster", [owner.cluster]).one_of("name", [key_text(owner.name)])
            if granted is not None:
                named.one_of("namespace", granted)
            for test in self._query.fields:
                if test.path == NAMESPACE and test.operator is Operator.IN:
                    # An owner is in its dependant's namespace, or in none.
                    named.one_of("namespace", {"", *map(key_text, test.values)})
        self.conditions.parameters |= named.parameters | between.parameters
        self.conditions.add("owned", "owner_uid", key_text(owner.uid), owner.cluster)
        self.owner = OwnerShape(tuple(named.all), tuple(between.all), owner.seniority)
