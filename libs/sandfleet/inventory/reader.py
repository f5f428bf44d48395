"""The inventory as search sees it. It never writes, and every failure is an `InventoryError`."""

from dataclasses import replace
from functools import partial

from sqlalchemy import Connection

from sandfleet.inventory.catalog import read_catalog
from sandfleet.inventory.database import Database
from sandfleet.inventory.log_reading import read_changes, read_head
from sandfleet.inventory.model import Catalog, Changes, LogHead
from sandfleet.inventory.query import Cursor, Page, Query
from sandfleet.inventory.rows import resource_key
from sandfleet.inventory.scan import Scan
from sandfleet.kube import Resource

SCAN_SECONDS = 10
LOG_READERS = 2


class InventoryReader:
    def __init__(self, url: str) -> None:
        """Connects at the first call."""
        self._database = Database(url, read_only=True)
        # Apart, so that slow queries hold up no watch.
        self._log = Database(url, read_only=True, readers=LOG_READERS)

    async def close(self) -> None:
        await self._database.close()
        await self._log.close()

    async def catalog(self) -> Catalog:
        return await self._database.read(read_catalog)

    async def page(
        self,
        query: Query,
        start: Cursor,
        *,
        limit: int,
        max_bytes: int,
        count: bool = False,
        seconds: float = SCAN_SECONDS,
        catalog_head: LogHead | None = None,
    ) -> Page:
        """Ends after `limit` objects, `max_bytes` (but one object at least) or `seconds`, with a cursor.

        With the head of the catalog from which the query's sources were taken, the page has a version.
        """

        def read(connection: Connection) -> Page:
            scan = Scan(self._database.backend, connection, query, seconds)
            return scan.page(start, limit, max_bytes, count=count)

        def read_with_version(known: LogHead, connection: Connection) -> Page:
            head = read_head(connection)
            # The objects of a source that the query does not know of must come as changes.
            if not head or head.newest_source != known.newest_source or head.version < known.version:
                head = known
            return replace(read(connection), version=head.version)

        if catalog_head:
            return await self._database.read_snapshot(partial(read_with_version, catalog_head))
        return await self._database.read(read)

    async def changes(
        self, resource: Resource, after: int, *, max_bytes: int, until: int | None = None
    ) -> Changes:
        """Up to `max_bytes` (but one change at least), or to the version `until`. Raises `VersionGone`."""
        backend, key = self._log.backend, resource_key(resource)
        return await self._log.read_snapshot(lambda c: read_changes(backend, c, key, after, until, max_bytes))
