"""The statements that a source's writer runs, built once. Each handles a whole batch."""

from typing import Any

import sqlalchemy as sa

from sandfleet.inventory.backend import Backend
from sandfleet.inventory.log_writing import LogWriter
from sandfleet.inventory.rows import SHORTENED
from sandfleet.inventory.schema import labels, objects, sources


class WriterStatements:
    def __init__(self, backend: Backend) -> None:
        self.log = LogWriter(backend)
        unchanged = (
            sources.c.id == sa.bindparam("source"),
            sources.c.writer == sa.bindparam("token"),
            sources.c.position == sa.bindparam("last_position"),
            sources.c.writes == sa.bindparam("last_writes"),
        )
        self.verify = sa.select(sources.c.id).where(*unchanged)
        self.fences = sa.select(*sources.c["id", "writer", "position", "writes"])
        self.advance = (
            sa.update(sources)
            .where(*unchanged)
            .values(
                position=sa.bindparam("new_position"),
                writes=sa.bindparam("new_writes"),
                next_object_id=sa.bindparam("new_object_id"),
            )
        )

        keys = backend.records("keys", [objects.c.namespace, objects.c.name])
        named = objects.alias()
        id_of_key = sa.select(named.c.id).where(
            named.c.resource == sa.bindparam("resource"),
            named.c.cluster == sa.bindparam("cluster"),
            named.c.namespace == keys.c.namespace,
            named.c.name == keys.c.name,
        )
        ids = sa.select(id_of_key.correlate(keys).scalar_subquery()).select_from(keys)
        stored = (objects.c.id, objects.c.namespace, objects.c.name, objects.c.labels, objects.c.size)
        self.find = sa.select(*stored, objects.c.digest, objects.c.uid).where(
            backend.among(objects.c.id, ids)
        )

        is_shortened = backend.contains(objects.c.namespace + objects.c.name, sa.literal(SHORTENED))
        self.walk = (
            sa.select(*stored, is_shortened.label("is_shortened"))
            .where(objects.c.id >= sa.bindparam("start"), objects.c.id < sa.bindparam("end"))
            .order_by(objects.c.id)
            .limit(sa.bindparam("count", type_=sa.Integer))
        )
        self.body = sa.select(objects.c.body).where(objects.c.id == sa.bindparam("id"))

        rows = backend.records("rows", list(objects.c))
        self.insert = _insert(objects, rows)
        self.replace = backend.upsert(objects, rows)
        self.delete = sa.delete(objects).where(
            backend.among(objects.c.id, backend.values("rows", sa.BigInteger()))
        )
        entries = backend.records("rows", list(labels.c))
        self.insert_labels = _insert(labels, entries)
        self.delete_labels = backend.delete_by_key(labels, entries)


def _insert(table: sa.Table, rows: sa.FromClause) -> sa.Insert:
    selected: sa.Select[Any] = sa.select(rows)
    return sa.insert(table).from_select(rows.c.keys(), selected)
