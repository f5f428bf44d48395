"""The statements that read objects, built once for each shape of query."""

from collections.abc import Collection
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa

from sandfleet.inventory.backend import Backend
from sandfleet.inventory.conditions import Condition, OwnerShape
from sandfleet.inventory.query import Position, SortKey
from sandfleet.inventory.schema import BY_AGE, BY_NAME, labels, objects

INLINE_BYTES = 16 << 10
"""A larger object is fetched by itself, which bounds the size of a batch of rows."""
KEY_COLUMNS = ("resource", "cluster", "namespace", "name")
AGE_COLUMNS = ("resource", "created_at")
NAME_COLUMNS = ("name",)
# Names for the cluster and another column, with a space between them.
_AFTER_CLUSTER = {"source": "resource", "place": "namespace"}

Clause = sa.ColumnElement[bool]
Result = Literal["rows", "few_rows_of_many", "position", "ids", "count", "body"]


class Shape(NamedTuple):
    """All that decides a statement's text, and so the key under which it is cached."""

    result: Result
    indexed: tuple[str, ...]
    """The only columns that the planner may find an index for. It need not know the table to choose well."""
    conditions: tuple[Condition, ...]
    owner: OwnerShape | None
    order: tuple[SortKey, ...]
    resumes: bool


class _Columns:
    def __init__(self, table: sa.FromClause, indexed: Collection[str]) -> None:
        self._table = table
        self._indexed = indexed

    def __getitem__(self, name: str) -> sa.ColumnElement[Any]:
        if second := _AFTER_CLUSTER.get(name):
            return self._table.c.cluster + sa.literal_column("' '") + self._table.c[second]
        column = self._table.c[name]
        if name in self._indexed or name in ("labels", "body", "resource_version"):
            return column
        hidden: sa.ColumnElement[Any] = column + sa.literal_column("''" if _is_text(column) else "0")
        return hidden


@lru_cache(maxsize=256)
def select_objects(backend: Backend, shape: Shape) -> sa.Executable:
    """Its parameters are those of the conditions, `after_<column>`, `count` and `offset`."""
    columns = _Columns(objects, shape.indexed)
    where = [_clause(backend, columns, condition, shape.owner) for condition in shape.conditions]
    if shape.resumes:
        where.append(_after(columns, shape.order))
    selected: sa.Select[Any] = sa.select().select_from(objects).where(*where)
    if permit := {AGE_COLUMNS: [BY_AGE], NAME_COLUMNS: [BY_NAME]}.get(shape.indexed):
        selected = selected.where(*permit)
    if shape.result == "count":
        return selected.add_columns(sa.func.count())
    if shape.result == "body":
        return selected.add_columns(objects.c.body)
    selected = selected.limit(sa.bindparam("count", type_=sa.Integer))
    if shape.result == "ids":
        return _counted_list(backend, selected.add_columns(objects.c.id))
    selected = _ordered(selected, columns, shape.order)
    if shape.result == "position":
        offset = sa.bindparam("offset", type_=sa.Integer)
        return selected.add_columns(*objects.c[Position._fields]).offset(offset)
    if shape.result == "rows":
        return _with_rows(selected, objects)
    # Sorting ids alone spares reading and copying the objects that miss the page.
    chosen = objects.alias()
    by_id = sa.select().where(backend.among(chosen.c.id, selected.add_columns(objects.c.id)))
    return _with_rows(_ordered(by_id, _Columns(chosen, ()), shape.order), chosen)


@lru_cache(maxsize=8)
def select_labelled(backend: Backend, *, by_value: bool) -> sa.Executable:
    """How many entries of the label index have these `keys` and `values`, up to `count`, and their ids."""
    where = [backend.among(labels.c.key_hash, backend.values("keys", sa.Integer()))]
    if by_value:
        where.append(backend.among(labels.c.value_hash, backend.values("values", sa.Integer())))
    found = sa.select(labels.c.object_id).where(*where).limit(sa.bindparam("count", type_=sa.Integer))
    return _counted_list(backend, found)


def _counted_list(backend: Backend, ids: sa.Select[Any]) -> sa.Executable:
    return sa.select(sa.func.count(), backend.json_list(ids.subquery().c[0]))


def _ordered(selected: sa.Select[Any], columns: _Columns, order: tuple[SortKey, ...]) -> sa.Select[Any]:
    return selected.order_by(
        *(columns[name].desc() if descending else columns[name] for name, descending in order)
    )


def _with_rows(selected: sa.Select[Any], table: sa.FromClause) -> sa.Select[Any]:
    is_small = table.c.size <= sa.literal_column(str(INLINE_BYTES))
    return selected.add_columns(*table.c[Position._fields], table.c.id, sa.case((is_small, table.c.body)))


def _clause(backend: Backend, columns: _Columns, condition: Condition, owner: OwnerShape | None) -> Clause:
    column = columns[condition.column]
    values = [sa.bindparam(name, type_=_parameter_type(column)) for name in condition.parameters]
    clause: Clause
    match condition.test:
        case "equals":
            clause = column == values[0]
        case "among":
            clause = backend.among(column, backend.values(condition.parameters[0], _parameter_type(column)))
        case "contains":
            clause = sa.or_(sa.false(), *(backend.contains(column, value) for value in values))
        case "at_least":
            clause = column >= values[0]
        case "below":
            clause = column < values[0]
        case "granted":
            places, clusters = (backend.values(name, sa.Text()) for name in condition.parameters)
            clause = sa.or_(backend.among(column, places), backend.among(columns["cluster"], clusters))
        case "owned":
            assert owner
            clause = _owned(backend, column, owner, uid=values[0], cluster=values[1])
    return sa.not_(sa.Grouping(clause)) if condition.negated else clause


def _owned(
    backend: Backend,
    owner_uid: sa.ColumnElement[Any],
    owner: OwnerShape,
    *,
    uid: sa.BindParameter[Any],
    cluster: sa.BindParameter[Any],
) -> Clause:
    uids: sa.Select[Any] = sa.select(uid.label("uid"))
    if owner.by_name:
        named = objects.alias()
        columns = _Columns(named, NAME_COLUMNS)
        uids = sa.select(named.c.uid).where(
            BY_NAME, *(_clause(backend, columns, c, None) for c in owner.by_name)
        )
    for _ in range(owner.seniority):
        between = objects.alias()
        uids = sa.select(between.c.uid).where(
            between.c.owner_uid.is_not(None),
            # Named, because SQLite's parser takes only a few levels of nesting.
            backend.among(between.c.owner_uid, sa.select(uids.cte())),
            _Columns(between, ())["cluster"] == cluster,
            *(_clause(backend, _Columns(between, ()), c, None) for c in owner.between),
        )
    return sa.and_(owner_uid.is_not(None), backend.among(owner_uid, uids))


def _after(columns: _Columns, order: tuple[SortKey, ...]) -> Clause:
    keys = [columns[name] for name, _ in order]
    values = [sa.bindparam(f"after_{name}", type_=_parameter_type(columns[name])) for name, _ in order]
    if order and order[0].column != "created_at" and not any(descending for _, descending in order):
        return sa.tuple_(*keys) > sa.tuple_(*values)
    later: Clause = sa.false()
    for key, value, (_, descending) in reversed(list(zip(keys, values, order, strict=True))):
        # Put this way, the first key bounds an index scan.
        reached, passed = (key <= value, key < value) if descending else (key >= value, key > value)
        later = sa.and_(reached, sa.or_(passed, later))
    return later


def _is_text(column: sa.ColumnElement[Any]) -> bool:
    return isinstance(column.type, sa.String)


def _parameter_type(column: sa.ColumnElement[Any]) -> sa.types.TypeEngine[Any]:
    return sa.Text() if _is_text(column) else sa.BigInteger()
