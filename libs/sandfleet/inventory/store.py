"""The inventory as its one writing service sees it. Every failure is an `InventoryError`."""

import secrets
from functools import partial

import sqlalchemy as sa

from sandfleet.inventory.catalog import decode_type, encode_type, read_catalog
from sandfleet.inventory.database import Database
from sandfleet.inventory.log_writing import LogWriter
from sandfleet.inventory.model import Catalog, ClusterRecord, InventoryError, ResourceType
from sandfleet.inventory.rows import dump, resource_key, storable
from sandfleet.inventory.schema import IDS_PER_SOURCE, clusters, sources
from sandfleet.inventory.statements import WriterStatements
from sandfleet.inventory.writer import Fence, OnChange, SourceWriter
from sandfleet.kube import Resource

__all__ = ["Inventory", "SourceWriter"]

MAX_PROBLEM_CHARS = 2000
LOGGING_WRITER = "logs-"
"""Starts a writer's token. Release 0.1.0, which may write during an upgrade, adds nothing to the log."""


async def _tell_nobody(_: Resource) -> None:
    pass


class Inventory:
    def __init__(self, url: str, on_change: OnChange = _tell_nobody) -> None:
        """Connects at the first call."""
        self._database = Database(url, read_only=False)
        backend = self._database.backend
        self._statements = WriterStatements(backend)
        self._new_writer = partial(SourceWriter, self._database, self._statements, on_change)
        self._put_cluster = backend.upsert(clusters, backend.records("rows", list(clusters.c)))

    async def close(self) -> None:
        await self._database.close()

    async def migrate(self) -> None:
        """Make or upgrade the schema. One that is newer than this release is left alone."""
        await self._database.migrate()

    async def catalog(self) -> Catalog:
        return await self._database.read(read_catalog)

    async def fences(self) -> set[tuple[object, ...]]:
        """Where the writer of each source stands, for `SourceWriter.is_among`."""
        return await self._database.read(lambda c: set(map(tuple, c.execute(self._statements.fences))))

    async def expire_changes(self) -> None:
        await self._database.write(self._statements.log.expire)

    async def put_cluster(self, record: ClusterRecord) -> None:
        rows = dump([vars(record) | {"problem": _problem(record.problem)}]).decode()
        await self._database.write(lambda connection: connection.execute(self._put_cluster, {"rows": rows}))

    async def remove_cluster(self, name: str) -> None:
        """Its record goes last, so that a removal that is cut short still shows in the catalog."""

        def remove_if_empty(connection: sa.Connection) -> list[ResourceType]:
            _lock_cluster(connection, name)
            types = connection.scalars(sa.select(sources.c.type).where(sources.c.cluster == name)).all()
            if not types:
                connection.execute(sa.delete(clusters).where(clusters.c.name == name))
            return [decode_type(text) for text in types]

        if types := await self._database.write(remove_if_empty):
            for type_ in types:
                await self.remove_source(name, type_.resource)
            if await self._database.write(remove_if_empty):
                raise InventoryError(f"a source of {name} was opened while the cluster was being removed")

    async def open_source(self, cluster: str, type: ResourceType) -> SourceWriter:
        """Create the source or take it over with its rows. Every earlier writer of it is superseded."""
        fence = await self._database.write(partial(_open, self._statements.log, cluster, type))
        return self._new_writer(cluster, type, fence)

    async def remove_source(self, cluster: str, resource: Resource) -> None:
        def take_over(connection: sa.Connection) -> SourceWriter | None:
            stored = connection.scalar(sa.select(sources.c.type).where(_is_source(cluster, resource)))
            fence = _take_over(self._statements.log, connection, cluster, resource, complete=False)
            if not (stored and fence):
                return None
            return self._new_writer(cluster, decode_type(stored), fence)

        if writer := await self._database.write(take_over):
            await writer.remove()

    async def set_problem(self, cluster: str, resource: Resource, problem: str | None) -> None:
        """Does nothing if there is no such source."""
        change = sa.update(sources).where(_is_source(cluster, resource)).values(problem=_problem(problem))
        await self._database.write(lambda connection: connection.execute(change))


def _open(log: LogWriter, cluster: str, type_: ResourceType, connection: sa.Connection) -> Fence:
    if not _lock_cluster(connection, cluster):
        raise InventoryError(f"the inventory has no record of the cluster {cluster}")
    if fence := _take_over(log, connection, cluster, type_.resource, type=encode_type(type_)):
        return fence
    new = sa.insert(sources).values(
        cluster=cluster,
        resource=resource_key(type_.resource),
        type=encode_type(type_),
        complete=False,
        writer="",
        position=0,
        writes=0,
        next_object_id=0,
    )
    source = connection.execute(new.returning(sources.c.id)).scalar_one()
    fence = _take_over(log, connection, cluster, type_.resource, next_object_id=source * IDS_PER_SOURCE)
    assert fence
    log.note_new_source(connection)
    return fence


def _take_over(
    log: LogWriter, connection: sa.Connection, cluster: str, resource: Resource, **changes: object
) -> Fence | None:
    last = connection.scalar(
        sa.select(sources.c.writer).where(_is_source(cluster, resource)).with_for_update()
    )
    if last and not last.startswith(LOGGING_WRITER):
        log.restart(connection)
    row = connection.execute(
        sa.update(sources)
        .where(_is_source(cluster, resource))
        .values(writer=LOGGING_WRITER + secrets.token_hex(12), **changes)
        .returning(*sources.c["id", "writer", "position", "writes", "next_object_id"])
    ).one_or_none()
    return Fence(*row) if row else None


def _lock_cluster(connection: sa.Connection, name: str) -> bool:
    """Whether it has a record. Its sources are created one at a time, and not while the record goes."""
    return bool(connection.execute(sa.select(clusters.c.name).filter_by(name=name).with_for_update()).all())


def _is_source(cluster: str, resource: Resource) -> sa.ColumnElement[bool]:
    return sa.and_(sources.c.cluster == cluster, sources.c.resource == resource_key(resource))


def _problem(text: str | None) -> str | None:
    return None if text is None else storable(text, MAX_PROBLEM_CHARS)
