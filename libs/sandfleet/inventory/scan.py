"""One query on one connection: picks the index, and reads the matches in order."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from sandfleet.inventory.backend import Backend
from sandfleet.inventory.conditions import Conditions, Filter
from sandfleet.inventory.query import Cursor, Operator, Page, Position, Query, SortKey
from sandfleet.inventory.rows import dump, label_hash, label_key_hash, resource_key
from sandfleet.inventory.selects import (
    AGE_COLUMNS,
    KEY_COLUMNS,
    NAME_COLUMNS,
    Result,
    Shape,
    select_labelled,
    select_objects,
)

BATCH_ROWS = 1000
FEW, MANY = 300, 5000
"""Where an index proposes more than many objects, reading in order is quicker than sorting them all."""
MAX_LABEL_LOOKUPS = 20_000

_NATURAL_ORDER = (SortKey("cluster"), SortKey("resource"), SortKey("namespace"), SortKey("name"))
_ID, _BODY = len(Position._fields), len(Position._fields) + 1
_NAME = Position._fields.index("name")


class Scan:
    def __init__(self, backend: Backend, connection: sa.Connection, query: Query, seconds: float) -> None:
        self._backend = backend
        self._connection = connection
        self._deadline = time.monotonic() + seconds
        self._filter = Filter(query)
        self._sources = sorted({(cluster, resource_key(resource)) for cluster, resource in query.sources})
        self._order = _total_order(query.order)
        self._everywhere = self._within_sources()
        self._proposed: int | None = None
        self._indexed = self._choose_index(query)

    def page(self, start: Cursor, limit: int, max_bytes: int, *, count: bool) -> Page:
        bodies, rest = self._collect(start, limit, max_bytes)
        if not count:
            return Page(bodies, rest)
        return Page(bodies, rest, self._count(rest) if rest else 0)

    def _collect(self, start: Cursor, limit: int, max_bytes: int) -> tuple[list[str], Cursor | None]:
        after: Sequence[Any] | None = start.after
        skip = start.skip
        if skip and self._filter.is_all_sql:
            found = self._run("position", self._everywhere, start.after, count=1, offset=skip - 1)
            if not found:
                return [], None
            after, skip = found[0], 0
        bodies: list[str] = []
        is_all_sql = self._filter.is_all_sql
        # One more than is wanted shows whether this page is the last.
        for row in self._rows(_position(after), min(limit + 1, BATCH_ROWS) if is_all_sql else BATCH_ROWS):
            body = row[_BODY] or self._large_body(row[_ID])
            if body and (is_all_sql or self._filter.passes(row[_NAME], body)):
                max_bytes -= 0 if skip else _size(body)
                if skip:
                    skip -= 1
                elif len(bodies) == limit or (max_bytes < 0 and bodies):
                    return bodies, Cursor(_position(after))
                else:
                    bodies.append(body)
            after = row
            if time.monotonic() > self._deadline:
                return bodies, Cursor(_position(after), skip)
        return bodies, None

    def _count(self, rest: Cursor) -> int | None:
        count = 0
        if self._filter.is_all_sql:
            count = self._run("count", self._everywhere, rest.after)[0][0]
        else:
            for row in self._rows(rest.after, BATCH_ROWS):
                if time.monotonic() > self._deadline:
                    return None
                body = row[_BODY] or self._large_body(row[_ID])
                count += bool(body and self._filter.passes(row[_NAME], body))
        return max(count - rest.skip, 0)

    def _rows(self, after: Position | None, batch: int) -> Iterator[Sequence[Any]]:
        """What SQL lets through. In the natural order each source is one range of the main index."""
        if (
            self._proposed is not None
            and self._proposed <= batch
            and not after
            and self._order == _NATURAL_ORDER
        ):
            # The commonest query. Python sorts without copying the objects, as a database would.
            shape = Shape("rows", self._indexed, tuple(self._everywhere.all), None, (), resumes=False)
            parameters = self._everywhere.parameters | {"count": batch}
            rows = self._connection.execute(select_objects(self._backend, shape), parameters).all()
            yield from sorted(map(tuple, rows))
            return
        if self._indexed != KEY_COLUMNS or self._order != _NATURAL_ORDER:
            yield from self._batches(self._everywhere, after, batch)
            return
        for source in self._sources:
            if not after or source >= after[:2]:
                cluster, resource = source
                within = self._filter.conditions.copy().one_of("cluster", [cluster])
                resumed = after if after and source == after[:2] else None
                yield from self._batches(within.one_of("resource", [resource]), resumed, batch)

    def _batches(self, conditions: Conditions, after: Position | None, batch: int) -> Iterator[Sequence[Any]]:
        sorts_many = self._order != _NATURAL_ORDER if self._proposed is None else self._proposed > batch
        while True:
            rows = self._run("few_rows_of_many" if sorts_many else "rows", conditions, after, count=batch)
            yield from rows
            if len(rows) < batch:
                return
            after = _position(rows[-1])

    def _large_body(self, row_id: int) -> str | None:
        """None if it has changed since, so that it no longer matches."""
        conditions = self._filter.conditions.copy().add("equals", "id", row_id)
        shape = Shape("body", ("id",), tuple(conditions.all), self._filter.owner, (), resumes=False)
        body: str | None = self._connection.scalar(
            select_objects(self._backend, shape), conditions.parameters
        )
        return body

    def _run(
        self, result: Result, conditions: Conditions, after: Position | None, **parameters: Any
    ) -> Sequence[Sequence[Any]]:
        if after:
            parameters |= {f"after_{column}": value for column, value in after._asdict().items()}
        # A column with one value orders nothing, and would keep the others from bounding an index scan.
        fixed = {
            c.column
            for c in conditions.all
            if c.test == "equals"
            and not c.negated
            and (not after or getattr(after, c.column, None) == conditions.parameters[c.parameters[0]])
        }
        order = tuple(key for key in self._order if key.column not in fixed)
        shape = Shape(result, self._indexed, tuple(conditions.all), self._filter.owner, order, bool(after))
        statement = select_objects(self._backend, shape)
        return self._connection.execute(statement, conditions.parameters | parameters).all()

    def _within_sources(self) -> Conditions:
        clusters = {cluster for cluster, _ in self._sources}
        resources = {resource for _, resource in self._sources}
        conditions = self._filter.conditions.copy().one_of("resource", resources).one_of("cluster", clusters)
        if len(self._sources) < len(clusters) * len(resources):
            conditions.one_of("source", [" ".join(source) for source in self._sources])
        return conditions

    def _choose_index(self, query: Query) -> tuple[str, ...]:
        conditions = self._filter.conditions
        if conditions.pins("uid"):
            return ("uid",)
        if conditions.pins("name"):
            return KEY_COLUMNS if conditions.pins("namespace") else NAME_COLUMNS
        if query.owner:
            return ("owner_uid",)
        for most in (FEW, MANY) if len(query.labels) > 1 else (MANY,):
            for count, ids in self._proposals(query, most + 1):
                if count <= most:
                    self._everywhere.add("among", "id", ids or "[]")
                    self._proposed = count
                    return ("id",)
        if self._order[0].column == "created_at" and not conditions.pins("namespace"):
            return AGE_COLUMNS
        return KEY_COLUMNS

    def _proposals(self, query: Query, count: int) -> Iterator[Sequence[Any]]:
        """For each indexed test: how many objects may pass it, up to `count`, and their ids as JSON."""
        for key, operator, values in query.labels:
            values = values if operator is Operator.IN else ()
            is_required = operator not in (Operator.NOT_IN, Operator.ABSENT)
            if is_required and len(self._sources) * max(len(values), 1) <= MAX_LABEL_LOOKUPS:
                parameters = {
                    "keys": dump([label_key_hash(*source, key) for source in self._sources]).decode(),
                    "values": dump([label_hash(value) for value in values]).decode(),
                    "count": count,
                }
                statement = select_labelled(self._backend, by_value=bool(values))
                yield self._connection.execute(statement, parameters).one()
        if query.since is not None or query.before is not None:
            by_age = tuple(c for c in self._everywhere.all if c.column in AGE_COLUMNS)
            statement = select_objects(
                self._backend, Shape("ids", AGE_COLUMNS, by_age, None, (), resumes=False)
            )
            yield self._connection.execute(statement, self._everywhere.parameters | {"count": count}).one()


def _total_order(order: tuple[SortKey, ...]) -> tuple[SortKey, ...]:
    first: dict[str, SortKey] = {}
    for key in (*order, *_NATURAL_ORDER):
        first.setdefault(key.column, key)
    return tuple(first.values())


def _position(row: Sequence[Any] | None) -> Position | None:
    return Position(*row[:_ID]) if row else None


def _size(body: str) -> int:
    return len(body) if body.isascii() else len(body.encode())
