"""Writes one source's rows, for as long as no other writer has opened it."""

import asyncio
from collections.abc import Awaitable, Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import orjson
import sqlalchemy as sa

from sandfleet.inventory.database import Database, Work
from sandfleet.inventory.log_writing import Entry, additions
from sandfleet.inventory.model import ResourceType, Superseded
from sandfleet.inventory.rows import key_of, key_text, label_entries, load, resource_key, row_for
from sandfleet.inventory.schema import IDS_PER_SOURCE, sources
from sandfleet.inventory.statements import WriterStatements
from sandfleet.kube import Json, Resource

SWEEP_ROWS = 2000
SWEEP_BYTES = 16 << 20

OnChange = Callable[[Resource], Awaitable[None]]
"""Called after each commit that may have changed objects."""


@dataclass(frozen=True)
class Fence:
    """The source's row as this writer last left it."""

    source: int
    token: str
    position: int
    writes: int
    next_object_id: int

    def parameters(self) -> Json:
        return {
            "source": self.source,
            "token": self.token,
            "last_position": self.position,
            "last_writes": self.writes,
        }


@dataclass
class _Changes:
    inserted: list[Json] = field(default_factory=list)
    replaced: list[Json] = field(default_factory=list)
    recreated: list[Json] = field(default_factory=list)
    """In the place of a deleted object with another uid."""
    deleted: list[int] = field(default_factory=list)
    logged: list[Entry] = field(default_factory=list)
    """For each of `replaced` and `deleted`."""
    labelled: list[Json] = field(default_factory=list)
    unlabelled: list[Json] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class _Stored:
    id: int
    key: tuple[str, str]
    labels: str
    size: int


class SourceWriter:
    """Calls take turns. After a failed or cancelled one, the next either works or raises `Superseded`."""

    def __init__(
        self,
        database: Database,
        statements: WriterStatements,
        on_change: OnChange,
        cluster: str,
        type: ResourceType,
        fence: Fence,
    ) -> None:
        self._database = database
        self._sql = statements
        self._on_change = on_change
        self._cluster = cluster
        self._type = type
        self._resource = resource_key(type.resource)
        self._fence = fence
        self._turn = asyncio.Lock()

    async def write(self, puts: Sequence[Json], deletes: Sequence[tuple[str, str]], position: int) -> None:
        """One transaction. `deletes` are (namespace, name), a key occurs once, and `puts` may be changed."""
        async with self._turn:
            self._fence = await self._database.write(
                partial(self._write, self._fence, puts, deletes, position)
            )
        await self._on_change(self._type.resource)

    async def verify(self) -> None:
        """Raise `Superseded` if a write would."""
        async with self._turn:
            parameters = self._fence.parameters()
            if not await self._database.read(lambda c: c.execute(self._sql.verify, parameters).all()):
                raise self._superseded()

    def is_among(self, fences: Container[tuple[object, ...]]) -> bool:
        """Of `Inventory.fences`. If it is not, it has written since, or `verify` will fail."""
        fence = self._fence
        return (fence.source, fence.token, fence.position, fence.writes) in fences

    async def sweep(self, keep: Callable[[str, str], bool]) -> int:
        """Delete the rows whose (namespace, name) is not kept, mark the source complete, and count them."""
        async with self._turn:
            deleted = await self._delete_unless(keep)
            mark = sa.update(sources).where(sources.c.id == self._fence.source).values(complete=True)
            await self._fenced(lambda connection: connection.execute(mark))
            return deleted

    async def remove(self) -> None:
        """The rows go first, so that a removal that is cut short leaves a source to remove again."""
        async with self._turn:
            await self._delete_unless(lambda namespace, name: False)
            removal = sa.delete(sources).where(sources.c.id == self._fence.source)
            await self._fenced(lambda connection: connection.execute(removal))

    async def _delete_unless(self, keep: Callable[[str, str], bool]) -> int:
        deleted, start = 0, self._fence.source * IDS_PER_SOURCE
        while stored := await self._database.read(partial(self._walk, start, self._fence.next_object_id)):
            changes, room = _Changes(), SWEEP_BYTES
            for row in stored:
                start = row.id + 1
                if not keep(*row.key):
                    self._delete(changes, row.id, row.labels, row.size)
                    if (room := room - row.size) <= 0:  # Each is copied to the log.
                        break
            if changes.deleted:
                await self._fenced(partial(self._apply, changes))
                await self._on_change(self._type.resource)
                deleted += len(changes.deleted)
        return deleted

    def _walk(self, start: int, end: int, connection: sa.Connection) -> list[_Stored]:
        def whole_key(row_id: int) -> tuple[str, str]:
            return key_of(load(connection.scalar(self._sql.body, {"id": row_id}) or "{}"))

        rows = connection.execute(self._sql.walk, {"start": start, "end": end, "count": SWEEP_ROWS}).all()
        return [
            _Stored(row_id, whole_key(row_id) if is_shortened else (namespace, name), labels, size)
            for row_id, namespace, name, labels, size, is_shortened in rows
        ]

    async def _fenced(self, work: Work[object]) -> None:
        old, new = self._fence, replace(self._fence, writes=self._fence.writes + 1)

        def run(connection: sa.Connection) -> None:
            self._advance(connection, old, new)
            work(connection)

        await self._database.write(run)
        self._fence = new

    def _write(
        self,
        old: Fence,
        puts: Sequence[Json],
        deletes: Sequence[tuple[str, str]],
        position: int,
        connection: sa.Connection,
    ) -> Fence:
        new = Fence(old.source, old.token, position, old.writes + 1, old.next_object_id + len(puts))
        self._advance(connection, old, new)
        wanted: dict[tuple[str, str], Json | None] = {
            (key_text(ns), key_text(name)): None for ns, name in deletes
        }
        for row_id, obj in enumerate(puts, old.next_object_id):
            made = row_for(self._cluster, self._resource, self._type, obj)
            made["id"] = row_id
            wanted[made["namespace"], made["name"]] = made
        if not wanted:
            return new
        keys = _json([{"namespace": namespace, "name": name} for namespace, name in wanted])
        found = connection.execute(
            self._sql.find, {"resource": self._resource, "cluster": self._cluster, "keys": keys}
        )
        changes = _Changes()
        for row_id, namespace, name, labels, size, digest, uid in found.all():
            row = wanted.pop((namespace, name))
            if row is None:
                self._delete(changes, row_id, labels, size)
            elif row["uid"] != uid:
                self._delete(changes, row_id, labels, size)
                changes.recreated.append(row)
                self._relabel(changes, row["id"], "", row["labels"])
            elif row["digest"] != digest:
                row["id"] = row_id
                changes.replaced.append(row)
                changes.logged.append(Entry(row_id, size, row["size"]))
                self._relabel(changes, row_id, labels, row["labels"])
        for row in filter(None, wanted.values()):
            changes.inserted.append(row)
            self._relabel(changes, row["id"], "", row["labels"])
        self._apply(changes, connection)
        return new

    def _delete(self, changes: _Changes, row_id: int, labels: str, size: int) -> None:
        changes.deleted.append(row_id)
        changes.logged.append(Entry(row_id, size))
        self._relabel(changes, row_id, labels, "")

    def _relabel(self, changes: _Changes, row_id: int, old: str, new: str) -> None:
        if old != new:
            had, has = (label_entries(self._cluster, self._resource, text) for text in (old, new))
            changes.unlabelled += _label_rows(row_id, had - has)
            changes.labelled += _label_rows(row_id, has - had)

    def _apply(self, changes: _Changes, connection: sa.Connection) -> None:
        def run(statement: sa.Executable, rows: Sequence[object]) -> None:
            if rows:
                connection.execute(statement, {"rows": _json(rows)})

        # All that can goes before the log, at which writers take turns.
        run(self._sql.delete_labels, changes.unlabelled)
        run(self._sql.insert, changes.inserted)
        run(self._sql.insert_labels, changes.labelled)
        added = additions((row["id"], row["size"]) for row in (*changes.inserted, *changes.recreated))
        if entries := changes.logged + added:
            self._sql.log.append(connection, self._resource, entries)
        run(self._sql.delete, changes.deleted)
        run(self._sql.insert, changes.recreated)
        run(self._sql.replace, changes.replaced)

    def _advance(self, connection: sa.Connection, old: Fence, new: Fence) -> None:
        """This also locks the source's row until the commit."""
        step = {"new_position": new.position, "new_writes": new.writes, "new_object_id": new.next_object_id}
        if not connection.execute(self._sql.advance, old.parameters() | step).rowcount:
            raise self._superseded()

    def _superseded(self) -> Superseded:
        return Superseded(
            f"{self._type.resource} of {self._cluster} was removed or opened by another writer, "
            "or the database has lost writes"
        )


def _label_rows(row_id: int, entries: Iterable[tuple[int, int]]) -> list[Json]:
    return [{"key_hash": key, "value_hash": value, "object_id": row_id} for key, value in entries]


def _json(value: Any) -> str:
    return orjson.dumps(value).decode()
