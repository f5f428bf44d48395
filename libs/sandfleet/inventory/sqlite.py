"""SQLite in WAL mode, shared by the processes of one machine."""

import fcntl
import os
import sqlite3
import time
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.sqlite import insert
from sqlalchemy.types import TypeEngine

from sandfleet.inventory.backend import NO_SCHEMA, Backend
from sandfleet.inventory.model import InventoryError

BUSY_SECONDS = 10
LOCK_POLL_SECONDS = 0.02
PRAGMAS = (
    "synchronous = NORMAL",  # A power cut may lose the last commits, which writers notice.
    "cache_size = -8192",
    "wal_autocheckpoint = 4000",
    f"journal_size_limit = {64 << 20}",
)


class Sqlite(Backend):
    begin = "BEGIN IMMEDIATE"
    begin_snapshot = "BEGIN"
    writers = 1

    def __init__(self, path: Path, *, read_only: bool) -> None:
        self._path = path
        self._log, self._log_index = Path(f"{path}-wal"), Path(f"{path}-shm")
        self._read_only = read_only
        self._engine = sa.create_engine(
            "sqlite://", creator=self._open, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT"
        )

    def _open(self) -> sqlite3.Connection:
        if not self._path.exists() or not self._path.stat().st_size:
            raise InventoryError(f"{NO_SCHEMA} in {self._path}")
        connection = self._open_file()
        try:
            for pragma in (*PRAGMAS, f"query_only = {self._read_only}", "schema_version"):
                connection.execute(f"PRAGMA {pragma}").fetchall()
        except sqlite3.Error:
            connection.close()
            raise
        return connection

    def _open_file(self) -> sqlite3.Connection:
        uri = f"{self._path.as_uri()}?mode=rw"
        return sqlite3.connect(uri, BUSY_SECONDS, uri=True, isolation_level=None, check_same_thread=False)

    def connect(self) -> sa.Connection:
        file, _ = self.identity()
        connection = self._engine.connect()
        if self.identity()[0] != file:
            connection.close()
            raise InventoryError(f"{self._path} was replaced while it was being opened")
        return connection

    def identity(self) -> tuple[Hashable, Hashable]:
        return _inode(self._path), _inode(self._log)

    def abort(self, driver_connection: Any) -> None:
        driver_connection.interrupt()

    def explain(self, error: BaseException) -> str:
        return NO_SCHEMA if "no such table" in str(error) else f"SQLite at {self._path}: {error}"

    @contextmanager
    def creating(self) -> Iterator[None]:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with _locked(Path(f"{self._path}-lock")):
            if not self._path.exists():
                # Readers may still hold the log of a deleted database, which must not serve the new one.
                self._log.unlink(missing_ok=True)
                self._log_index.unlink(missing_ok=True)
                self._path.touch(mode=0o600)
            connection = self._open_file()
            try:
                connection.executescript("PRAGMA page_size = 8192; PRAGMA journal_mode = WAL")
            finally:
                connection.close()
            yield

    def prepare_migration(self, connection: sa.Connection) -> None:
        """The transaction is already the only one that writes."""

    def records(self, parameter: str, columns: Sequence[sa.Column[Any]]) -> sa.FromClause:
        each = sa.func.json_each(sa.bindparam(parameter)).table_valued("value")
        paths = {column.name: sa.literal_column(f"'$.{column.name}'", sa.Text) for column in columns}
        fields = [sa.func.json_extract(each.c.value, path).label(name) for name, path in paths.items()]
        return sa.select(*fields).subquery()

    def values(self, parameter: str, type_: TypeEngine[Any]) -> sa.Select[Any]:
        return sa.select(sa.func.json_each(sa.bindparam(parameter)).table_valued("value").c.value)

    def among(self, column: sa.ColumnElement[Any], choices: sa.Select[Any]) -> sa.ColumnElement[bool]:
        return column.in_(choices)

    def contains(self, text: sa.ColumnElement[Any], part: sa.ColumnElement[Any]) -> sa.ColumnElement[bool]:
        return sa.func.instr(text, part) > sa.literal_column("0")

    def json_list(self, column: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
        return sa.func.json_group_array(column)

    def upsert(self, table: sa.Table, rows: sa.FromClause) -> sa.Insert:
        # Without a WHERE, SQLite reads ON CONFLICT as the start of a join's condition.
        statement = insert(table).from_select(rows.c.keys(), sa.select(rows).where(sa.true()))
        changes = {c.name: statement.excluded[c.name] for c in table.c if not c.primary_key}
        return statement.on_conflict_do_update(index_elements=table.primary_key, set_=changes)

    def delete_by_key(self, table: sa.Table, keys: sa.FromClause) -> sa.Delete:
        return sa.delete(table).where(sa.tuple_(*table.primary_key).in_(sa.select(keys)))


def _inode(path: Path) -> Hashable:
    try:
        return path.stat().st_ino
    except FileNotFoundError:
        return None


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o600)
    try:
        deadline = time.monotonic() + BUSY_SECONDS
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise InventoryError(f"another process keeps {path} locked") from None
                time.sleep(LOCK_POLL_SECONDS)
        yield
    finally:
        os.close(descriptor)
