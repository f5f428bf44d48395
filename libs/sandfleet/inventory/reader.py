"""The inventory as search sees it. It never writes, and every failure is an `InventoryError`."""

from sqlalchemy import Connection

from sandfleet.inventory.catalog import read_catalog
from sandfleet.inventory.database import Database
from sandfleet.inventory.model import Catalog
from sandfleet.inventory.query import Cursor, Page, Query
from sandfleet.inventory.scan import Scan

SCAN_SECONDS = 10


class InventoryReader:
    def __init__(self, url: str) -> None:
        """Connects at the first call."""
        self._database = Database(url, read_only=True)

    async def close(self) -> None:
        await self._database.close()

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
    ) -> Page:
        """Ends after `limit` objects, `max_bytes` (but one object at least) or `seconds`, with a cursor."""

        def read(connection: Connection) -> Page:
            scan = Scan(self._database.backend, connection, query, seconds)
            return scan.page(start, limit, max_bytes, count=count)

        return await self._database.read(read)
