"""Adds to the change log, in the transaction that makes the changes, and keeps it within its limits.

Versions are about the time in nanoseconds, with a random gap before each transaction. So a database that
was wiped or restored gives no version out twice, and one that it has lost is found in no entry.
"""

import random
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from sandfleet.inventory.backend import Backend
from sandfleet.inventory.rows import dump
from sandfleet.inventory.schema import log, log_head, objects

MAX_LOG_BYTES = 256 << 20
KEEP_SECONDS = 900
ENTRY_BYTES = 200
"""Besides the old body."""
TRIMS_PER_FILL = 32
MAX_GAP = 100_000

_IS_HEAD = log_head.c.id == sa.literal_column("1")


@dataclass(slots=True)
class Entry:
    """A change of one object, or the addition of several whose ids count up to `object_id`."""

    object_id: int
    old_size: int = 0
    """0 for an addition."""
    new_size: int = 0
    """0 for a deletion, and the largest for several."""
    objects: int = 1


def additions(ids_and_sizes: Iterable[tuple[int, int]]) -> list[Entry]:
    """A batch of a first sync becomes one entry."""
    runs: list[Entry] = []
    for object_id, size in ids_and_sizes:
        if runs and (run := runs[-1]).object_id == object_id - 1:
            run.object_id, run.new_size, run.objects = object_id, max(run.new_size, size), run.objects + 1
        else:
            runs.append(Entry(object_id, new_size=size))
    return runs


class LogWriter:
    def __init__(self, backend: Backend) -> None:
        now, step, size = (sa.bindparam(name, type_=sa.BigInteger) for name in ("now", "step", "size"))
        self._advance = (
            sa.update(log_head)
            .where(_IS_HEAD)
            .values(
                version=sa.case((log_head.c.version > now, log_head.c.version), else_=now) + step,
                logged_bytes=log_head.c.logged_bytes + size,
            )
            .returning(log_head.c.version, log_head.c.logged_bytes)
        )
        given = [column for column in log.c if column is not log.c.old_body]
        rows = backend.records("rows", [*given, sa.Column("old_id", sa.BigInteger)])
        old_body = sa.select(objects.c.body).where(objects.c.id == rows.c.old_id).correlate(rows)
        selected = sa.select(*(rows.c[column.name] for column in given), old_body.scalar_subquery())
        self._insert = sa.insert(log).from_select([*given, log.c.old_body], selected)

    def append(self, connection: sa.Connection, resource: str, entries: Sequence[Entry]) -> int:
        """Call it before the rows are changed. Other writers wait from here to the commit."""
        count = sum(entry.objects for entry in entries)
        size = sum(entry.old_size + ENTRY_BYTES for entry in entries)
        last, total = self._lock_and_advance(connection, count + random.randint(1, MAX_GAP), size)
        version, logged_bytes, rows = last - count, total - size, []
        for entry in entries:
            version += entry.objects
            logged_bytes += entry.old_size + ENTRY_BYTES
            rows.append(
                {
                    "version": version,
                    "resource": resource,
                    "object_id": entry.object_id,
                    "objects": entry.objects,
                    "is_deletion": not entry.new_size,
                    "size": entry.old_size + entry.new_size,
                    "logged_bytes": logged_bytes,
                    "old_id": entry.object_id if entry.old_size else None,
                }
            )
        connection.execute(self._insert, {"rows": dump(rows).decode()})
        share = MAX_LOG_BYTES // TRIMS_PER_FILL
        if total // share != (total - size) // share:
            fitting = sa.select(log.c.version).where(log.c.logged_bytes >= total - MAX_LOG_BYTES + share)
            _start_at(connection, fitting.order_by(log.c.version))
        return last

    def note_new_source(self, connection: sa.Connection) -> None:
        version = self.append(connection, "", [Entry(0)])
        connection.execute(sa.update(log_head).where(_IS_HEAD).values(newest_source=version))

    def restart(self, connection: sa.Connection) -> None:
        """For when the log may lack changes. No watch goes on from an earlier version."""
        self.note_new_source(connection)
        _start_at(connection, sa.select(log_head.c.version).where(_IS_HEAD))

    def expire(self, connection: sa.Connection) -> None:
        """Forgets the changes that are older than `KEEP_SECONDS`."""
        connection.execute(sa.select(log_head.c.id).where(_IS_HEAD).with_for_update())
        old = sa.select(log.c.version).where(log.c.version < time.time_ns() - KEEP_SECONDS * 10**9)
        _start_at(connection, old.order_by(log.c.version.desc()))

    def _lock_and_advance(self, connection: sa.Connection, step: int, size: int) -> Sequence[int]:
        parameters = {"now": time.time_ns(), "step": step, "size": size}
        if not (head := connection.execute(self._advance, parameters).one_or_none()):  # It was emptied.
            connection.execute(sa.delete(log))
            connection.execute(sa.insert(log_head).values(id=1, version=0, logged_bytes=0, newest_source=0))
            head = connection.execute(self._advance, parameters).one()
        return head


def _start_at(connection: sa.Connection, versions: sa.Select[int]) -> None:
    """The first of these stays, without its object, so that a watch can go on from its version."""
    if first := connection.scalar(versions.limit(1)):
        connection.execute(sa.delete(log).where(log.c.version < first))
        is_filled = log.c.old_body.is_not(None)
        connection.execute(sa.update(log).where(log.c.version == first, is_filled).values(old_body=None))
