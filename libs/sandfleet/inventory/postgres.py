"""PostgreSQL through psycopg."""

import os
import socket
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import psycopg
import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSON, insert
from sqlalchemy.types import TypeEngine

from sandfleet.inventory.backend import NO_SCHEMA, Backend
from sandfleet.inventory.model import InventoryError

MIGRATION_LOCK = int.from_bytes(b"sandflt")
CONNECTION_DEFAULTS = {"connect_timeout": "5", "application_name": "sandfleet", "keepalives_idle": "30"}
SETTINGS = {
    "statement_timeout": "30s",
    # A frozen writer must not keep its successor from the source's row.
    "idle_in_transaction_session_timeout": "20s",
    "synchronous_commit": "off",  # A crash may lose the last commits, which writers notice.
    # Each statement is written for one index. These hold the planner to it, with or without statistics.
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "plan_cache_mode": "force_generic_plan",
    "jit": "off",
    "max_parallel_workers_per_gather": "0",
}
# In each transaction, since a pooler may give the connection to somebody else after it.
_SET = "; ".join(f"SET LOCAL {name} = '{value}'" for name, value in SETTINGS.items())
_SET_FOR_SESSION = _SET.replace("SET LOCAL", "SET") + "; SET default_transaction_isolation = 'read committed'"
_HAS_OWN_SESSION = "has_own_session"


class Postgres(Backend):
    begin = f"BEGIN ISOLATION LEVEL READ COMMITTED; {_SET}"
    begin_reading = f"BEGIN ISOLATION LEVEL READ COMMITTED READ ONLY; {_SET}"
    begin_snapshot = f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {_SET}"
    writers = 4

    def __init__(self, url: sa.URL, *, read_only: bool) -> None:
        self._passwords = [url.password, *url.normalized_query.get("password", ())]
        self._read_only = read_only
        if read_only:
            self.begin = Postgres.begin_reading
        query = {**CONNECTION_DEFAULTS, **url.query, "client_encoding": "utf8"}
        self._engine = sa.create_engine(
            url.set(drivername="postgresql+psycopg", query=query),
            poolclass=sa.NullPool,
            isolation_level="AUTOCOMMIT",
            use_native_hstore=False,
            connect_args={"prepare_threshold": None},  # Prepared statements would outlast one too.
        )

    def connect(self) -> sa.Connection:
        """One that leads straight to the server keeps its settings and its plans between transactions."""
        connection = self._engine.connect()
        try:
            driver: Any = connection.connection.driver_connection
            # A pooler makes up the process id that it gives a client, since it must route cancel requests.
            if connection.scalar(sa.select(sa.func.pg_backend_pid())) == driver.info.backend_pid:
                connection.exec_driver_sql(
                    f"{_SET_FOR_SESSION}; SET default_transaction_read_only = {self._read_only}"
                )
                connection.info[_HAS_OWN_SESSION], driver.prepare_threshold = True, 1
        except BaseException:
            connection.invalidate()
            connection.close()
            raise
        return connection

    def opening(self, connection: sa.Connection, begin: str | None) -> str | None:
        if not (begin and connection.info.get(_HAS_OWN_SESSION)):
            return begin
        # At this level of isolation, each statement reads by itself anyway.
        return None if begin == self.begin_reading else begin.partition(";")[0]

    def identity(self) -> None:
        """A connection that has lost its database fails by itself."""

    def abort(self, driver_connection: Any) -> None:
        # A cancel request would need an answer from the server, which may be what is missing.
        with socket.socket(fileno=os.dup(driver_connection.fileno())) as duplicate:
            duplicate.shutdown(socket.SHUT_RDWR)

    def explain(self, error: BaseException) -> str:
        if isinstance(error, psycopg.errors.UndefinedTable):
            return NO_SCHEMA
        if isinstance(error, psycopg.DataError):  # These quote the value.
            return f"PostgreSQL: {type(error).__name__}"
        text = str(error).partition("\n")[0]  # Later lines quote rows.
        for password in filter(None, self._passwords):
            text = text.replace(password, "***")
        return f"PostgreSQL: {text}"

    def creating(self) -> AbstractContextManager[None]:
        return nullcontext()

    def prepare_migration(self, connection: sa.Connection) -> None:
        connection.execute(sa.text("SET LOCAL statement_timeout = 0"))  # The caller has a deadline.
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(MIGRATION_LOCK)))
        encoding = connection.scalar(sa.text("SHOW server_encoding"))
        if encoding not in ("UTF8", "SQL_ASCII"):
            raise InventoryError(f"the database's encoding is {encoding}, and objects need UTF8")
        if not connection.scalar(sa.select(sa.func.current_schema())):
            connection.execute(sa.text("CREATE SCHEMA IF NOT EXISTS public"))

    def records(self, parameter: str, columns: Sequence[sa.Column[Any]]) -> sa.FromClause:
        fields = [sa.column(column.name, _plain(column.type)) for column in columns]
        return (
            sa.func.json_to_recordset(_json(parameter)).table_valued(*fields).render_derived(with_types=True)
        )

    def values(self, parameter: str, type_: TypeEngine[Any]) -> sa.Select[Any]:
        return sa.select(sa.cast(sa.func.json_array_elements_text(_json(parameter)), _plain(type_)))

    def among(self, column: sa.ColumnElement[Any], choices: sa.Select[Any]) -> sa.ColumnElement[bool]:
        return column == sa.any_(sa.func.array(choices.scalar_subquery()))

    def contains(self, text: sa.ColumnElement[Any], part: sa.ColumnElement[Any]) -> sa.ColumnElement[bool]:
        return sa.func.strpos(text, part) > sa.literal_column("0")

    def json_list(self, column: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
        return sa.cast(sa.func.array_to_json(sa.func.array_agg(column)), sa.Text)

    def upsert(self, table: sa.Table, rows: sa.FromClause) -> sa.Insert:
        statement = insert(table).from_select(rows.c.keys(), sa.select(rows))
        changes = {c.name: statement.excluded[c.name] for c in table.c if not c.primary_key}
        return statement.on_conflict_do_update(index_elements=table.primary_key, set_=changes)

    def delete_by_key(self, table: sa.Table, keys: sa.FromClause) -> sa.Delete:
        place = sa.literal_column("ctid", sa.Text)
        found = table.alias()
        same_key = [found.c[key.name] == key for key in keys.c]
        one = sa.select(place).select_from(found).where(*same_key).correlate(keys).scalar_subquery()
        return sa.delete(table).where(self.among(place, sa.select(one).select_from(keys)))


def _json(parameter: str) -> sa.ColumnElement[Any]:
    return sa.cast(sa.bindparam(parameter, type_=sa.Text), JSON)


def _plain(type_: TypeEngine[Any]) -> TypeEngine[Any]:
    """Without a collation, which a cast cannot name."""
    return sa.Text() if isinstance(type_, sa.Text) else type_
