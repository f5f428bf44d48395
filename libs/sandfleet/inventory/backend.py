"""What differs between the two databases."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from sqlalchemy import Column, ColumnElement, Connection, Delete, FromClause, Insert, Select, Table
from sqlalchemy.types import TypeEngine

NO_SCHEMA = "the inventory has no tables yet; cluster-synchro makes them"


class Backend(ABC):
    """Lists reach SQL as one JSON parameter, so a statement's text never depends on their length."""

    begin: str
    """The statement that starts a transaction which will write."""
    begin_reading: str | None = None
    """The same for one that only reads, if reading needs one."""
    begin_snapshot: str
    """The same for one whose statements must all see one moment."""
    writers: int
    """How many transactions can usefully write at once."""

    @abstractmethod
    def connect(self) -> Connection:
        """In autocommit mode."""

    def opening(self, connection: Connection, begin: str | None) -> str | None:
        """What must be sent on this connection for one of the `begin` statements, if anything."""
        return begin

    @abstractmethod
    def identity(self) -> Hashable:
        """Changes when open connections no longer lead to the database."""

    @abstractmethod
    def abort(self, driver_connection: Any) -> None:
        """From another thread, make the statement that is running fail now."""

    @abstractmethod
    def explain(self, error: BaseException) -> str:
        """A driver's error, without a password or stored text."""

    @abstractmethod
    def creating(self) -> AbstractContextManager[None]:
        """Held around a migration, from before it connects."""

    @abstractmethod
    def prepare_migration(self, connection: Connection) -> None:
        """The first step of a migration's transaction."""

    @abstractmethod
    def records(self, parameter: str, columns: Sequence[Column[Any]]) -> FromClause:
        """The rows of a JSON list of objects."""

    @abstractmethod
    def values(self, parameter: str, type_: TypeEngine[Any]) -> Select[Any]:
        """The elements of a JSON list."""

    @abstractmethod
    def among(self, column: ColumnElement[Any], choices: Select[Any]) -> ColumnElement[bool]:
        """IN, with `choices` worked out first, never turned into a join."""

    @abstractmethod
    def contains(self, text: ColumnElement[Any], part: ColumnElement[Any]) -> ColumnElement[bool]: ...

    @abstractmethod
    def json_list(self, column: ColumnElement[Any]) -> ColumnElement[Any]:
        """An aggregate: the values as the text of a JSON list."""

    @abstractmethod
    def upsert(self, table: Table, rows: FromClause) -> Insert:
        """Insert, or replace the row with the same primary key."""

    @abstractmethod
    def delete_by_key(self, table: Table, keys: FromClause) -> Delete:
        """With one look-up in the primary key for each of `keys`."""
