"""Runs blocking database work on threads, with a deadline, and replaces connections that have gone bad."""

import asyncio
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from sqlalchemy import Connection, make_url
from sqlalchemy.exc import DBAPIError, SQLAlchemyError

from sandfleet.inventory.backend import Backend
from sandfleet.inventory.catalog import has_newest_schema
from sandfleet.inventory.model import InventoryError, Superseded
from sandfleet.inventory.sqlite import Sqlite

CALL_SECONDS = 30
MIGRATION_SECONDS = 600
CLOSE_SECONDS = 5
READERS = 8
URL_FORMS = "sqlite:///<path> or postgresql://<user>:<password>@<host>/<database>"

T = TypeVar("T")
Work = Callable[[Connection], T]


def backend_for(url: str, *, read_only: bool) -> Backend:
    try:
        parsed = make_url(url)
        if parsed.drivername == "sqlite":
            path = url.removeprefix("sqlite:///")
            if path in (url, "", ":memory:") or "\0" in path:
                raise InventoryError("a SQLite URL must name a file: sqlite:///<path>")
            return Sqlite(Path(path).absolute(), read_only=read_only)
        if parsed.drivername in ("postgresql", "postgres"):
            if "@" in f"{parsed.host}{parsed.database}":
                raise InventoryError("write an @ in the database's password as %40")
            from sandfleet.inventory.postgres import Postgres

            return Postgres(parsed, read_only=read_only)
    except ImportError:
        raise InventoryError("PostgreSQL needs its driver: pip install 'sandfleet[postgres]'") from None
    except (SQLAlchemyError, ValueError):
        pass  # Its text may quote the password.
    raise InventoryError(f"the database URL must be {URL_FORMS}")


@dataclass
class _Link:
    connection: Connection
    driver: Any
    identity: Hashable

    def close(self) -> None:
        with suppress(Exception):
            self.connection.invalidate()  # Unlike close(), this sends nothing that could wait for an answer.
            self.connection.close()


@dataclass
class _Call:
    """Lets a caller that gives up stop its own work, and no later work on the same connection."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    link: _Link | None = None
    abandoned: bool = False

    def use(self, link: _Link | None) -> None:
        with self.lock:
            self.link = link
            if self.abandoned:
                raise InventoryError("the caller gave up")

    def abandon(self, backend: Backend) -> None:
        with self.lock, suppress(Exception):
            self.abandoned = True
            if self.link:
                backend.abort(self.link.driver)


class Database:
    """Work that finds its connection dead is run once more on a new one, so it must be safe to repeat."""

    def __init__(self, url: str, *, read_only: bool, readers: int = READERS) -> None:
        self.backend = backend_for(url, read_only=read_only)
        self._threads = ThreadPoolExecutor(readers if read_only else self.backend.writers, "inventory")
        self._idle: list[_Link] = []
        self._closed = False

    async def close(self) -> None:
        if not self._closed:
            self._closed = True
            closing = asyncio.wrap_future(self._threads.submit(self._drop_idle))
            self._threads.shutdown(wait=False)
            await asyncio.wait([closing], timeout=CLOSE_SECONDS)

    async def read(self, work: Work[T]) -> T:
        return await self._call(work, self.backend.begin_reading)

    async def read_snapshot(self, work: Work[T]) -> T:
        return await self._call(work, self.backend.begin_snapshot)

    async def write(self, work: Work[T]) -> T:
        """In one transaction."""
        return await self._call(work, self.backend.begin)

    async def migrate(self) -> None:
        def work(connection: Connection) -> None:
            self.backend.prepare_migration(connection)
            if not has_newest_schema(connection):
                from sandfleet.inventory.upgrade import upgrade  # Alembic takes 7 MB, and is seldom needed.

                upgrade(connection)

        def run(call: _Call) -> None:
            with self.backend.creating():
                self._run(call, work, self.backend.begin)

        await self._on_thread(run, MIGRATION_SECONDS)

    async def _call(self, work: Work[T], begin: str | None) -> T:
        return await self._on_thread(lambda call: self._run(call, work, begin), CALL_SECONDS)

    async def _on_thread(self, run: Callable[[_Call], T], seconds: float) -> T:
        if self._closed:
            raise InventoryError("the inventory is closed")
        call = _Call()
        try:
            async with asyncio.timeout(seconds):
                return await asyncio.get_running_loop().run_in_executor(self._threads, run, call)
        except asyncio.CancelledError:
            call.abandon(self.backend)
            raise
        except TimeoutError:
            call.abandon(self.backend)
            problem = f"the database did not answer in {seconds} s"
        except InventoryError:
            raise
        except DBAPIError as error:
            problem = self.backend.explain(error.orig or error)
        except Exception as error:
            is_plain = isinstance(error, OSError) or type(error).__module__.startswith(("sqlite3", "psycopg"))
            problem = (
                self.backend.explain(error) if is_plain else f"the inventory met a {type(error).__name__}"
            )
        # Raised out here, so that it does not carry the original, which quotes the statement's values.
        raise InventoryError(problem)

    def _run(self, call: _Call, work: Work[T], begin: str | None) -> T:
        if link := self._take_idle():
            try:
                return self._run_on(link, call, work, begin)
            except DBAPIError as error:
                if not error.connection_invalidated or call.abandoned:
                    raise
                self._drop_idle()
        connection = self.backend.connect()
        link = _Link(connection, connection.connection.driver_connection, self.backend.identity())
        return self._run_on(link, call, work, begin)

    def _run_on(self, link: _Link, call: _Call, work: Work[T], begin: str | None) -> T:
        try:
            try:
                call.use(link)
                if begin := self.backend.opening(link.connection, begin):
                    link.connection.exec_driver_sql(begin)
                result = work(link.connection)
                if begin:
                    call.use(link)  # An abort misses work that is between statements, or waiting to begin.
                    link.driver.execute("COMMIT")
                    if link.identity != self.backend.identity():
                        raise Superseded("the database was deleted during a transaction")
            finally:
                call.use(None)
        except BaseException:
            link.close()
            raise
        self._idle.append(link)
        if self._closed:
            self._drop_idle()
        return result

    def _take_idle(self) -> _Link | None:
        try:
            link = self._idle.pop()
        except IndexError:
            return None
        if link.identity == self.backend.identity():
            return link
        link.close()
        self._drop_idle()
        return None

    def _drop_idle(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()
