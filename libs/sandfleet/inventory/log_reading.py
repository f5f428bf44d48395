"""Reads the change log."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import sqlalchemy as sa

from sandfleet.inventory.backend import Backend
from sandfleet.inventory.model import Change, Changes, LogHead, VersionGone
from sandfleet.inventory.rows import dump
from sandfleet.inventory.schema import log, log_head, objects

MAX_ENTRIES = 300
MAX_CHANGES = 500

_HEAD = sa.select(log_head.c.version, log_head.c.newest_source).where(log_head.c.id == sa.literal_column("1"))
_ENTRIES = (
    sa.select(*log.c["version", "objects", "resource", "object_id", "is_deletion", "size"])
    .where(log.c.version >= sa.bindparam("after"))
    .order_by(log.c.version)
    .limit(sa.bindparam("count", type_=sa.Integer))
)


def read_head(connection: sa.Connection) -> LogHead | None:
    row = connection.execute(_HEAD).one_or_none()
    return LogHead(*row) if row else None


def read_changes(
    backend: Backend, connection: sa.Connection, resource: str, after: int, until: int | None, max_bytes: int
) -> Changes:
    """The caller holds a snapshot."""
    entries = connection.execute(_ENTRIES, {"after": after, "count": MAX_ENTRIES}).all()
    if not entries or after <= entries[0].version - entries[0].objects:
        raise VersionGone
    wanted, version, is_all = _choose(entries, resource, after, until, max_bytes)
    changes = []
    if wanted:
        rows = connection.execute(_select_bodies(backend), {"rows": dump(wanted).decode()})
        changes = sorted(Change(*row) for row in rows)
    if any(not (change.new or each["is_deletion"]) for change, each in zip(changes, wanted, strict=True)):
        raise VersionGone  # Its row was removed behind the log's back.
    has_new_source = any(not entry.resource and entry.version > after for entry in entries)
    return Changes(changes, version, is_all and len(entries) < MAX_ENTRIES, has_new_source)


def _choose(
    entries: Sequence[Sequence[Any]], resource: str, after: int, until: int | None, max_bytes: int
) -> tuple[list[dict[str, int]], int, bool]:
    """The changes that fit, the version that they lead to, and whether that used up the entries."""
    wanted: list[dict[str, int]] = []
    for last, count, its_resource, last_id, is_deletion, size in entries:
        versions = range(max(last - count, after) + 1, last + 1)
        for version in versions if its_resource == resource else versions[-1:]:
            is_full = wanted and (size > max_bytes or len(wanted) == MAX_CHANGES)
            if after == until or (is_full and its_resource == resource):
                return wanted, after, False
            if its_resource == resource:
                max_bytes -= size
                wanted.append(
                    {"version": version, "id": last_id - last + version, "is_deletion": is_deletion}
                )
            after = version
    return wanted, after, True


@lru_cache(maxsize=8)
def _select_bodies(backend: Backend) -> sa.Executable:
    numbers = (sa.Column(name, sa.BigInteger) for name in ("version", "id"))
    wanted = backend.records("rows", [*numbers, log.c.is_deletion])
    old = sa.select(log.c.old_body).where(log.c.version == wanted.c.version)
    # Put this way, only the index of objects can serve it, with or without statistics.
    is_later = sa.tuple_(log.c.object_id, log.c.version) > sa.tuple_(wanted.c.id, wanted.c.version)
    replaced = (
        sa.select(log.c.old_body)
        .where(is_later, log.c.object_id <= wanted.c.id, log.c.old_body.is_not(None))
        .order_by(log.c.object_id, log.c.version)
        .limit(sa.literal_column("1"))
    )
    current = sa.select(objects.c.body).where(objects.c.id == wanted.c.id)
    new = sa.func.coalesce(*(each.correlate(wanted).scalar_subquery() for each in (replaced, current)))
    return sa.select(
        wanted.c.version,
        old.correlate(wanted).scalar_subquery(),
        sa.case((sa.not_(wanted.c.is_deletion), new)),
    )
