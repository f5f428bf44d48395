"""The stored form of the catalog."""

import dataclasses
from functools import lru_cache

from sqlalchemy import Connection, column, inspect, select, table

from sandfleet.inventory.log_reading import read_head
from sandfleet.inventory.model import Catalog, ClusterRecord, ResourceType, Source
from sandfleet.inventory.rows import dump, load
from sandfleet.inventory.schema import VERSION_TABLE, clusters, metadata, sources
from sandfleet.kube import Resource

# Alembic would make a new Table for each reading, and each would stay in the cache of compiled statements.
SCHEMA_REVISION = select(table(VERSION_TABLE, column("version_num")))
REVISION_WITHOUT_LOG = "1"
NEWEST_REVISION = "2"
_CATALOG = (
    select(clusters, sources.c.type, sources.c.complete, sources.c.problem.label("source_problem"))
    .outerjoin(sources, sources.c.cluster == clusters.c.name)
    .order_by(clusters.c.name, sources.c.resource)
)


def has_newest_schema(connection: Connection) -> bool:
    has_tables = {VERSION_TABLE, *metadata.tables}.issubset(inspect(connection).get_table_names())
    return has_tables and connection.scalar(SCHEMA_REVISION) == NEWEST_REVISION


def read_catalog(connection: Connection) -> Catalog:
    has_log = connection.scalar(SCHEMA_REVISION) != REVISION_WITHOUT_LOG
    catalog = Catalog({}, [], read_head(connection) if has_log else None)
    for name, uid, problem, checked_at, type_, complete, source_problem in connection.execute(_CATALOG).all():
        if name not in catalog.clusters:
            catalog.clusters[name] = ClusterRecord(name=name, uid=uid, problem=problem, checked_at=checked_at)
        if type_:
            source = Source(cluster=name, type=decode_type(type_), complete=complete, problem=source_problem)
            catalog.sources.append(source)
    return catalog


def encode_type(type_: ResourceType) -> str:
    return dump(dataclasses.asdict(type_)).decode()


@lru_cache(maxsize=4096)
def decode_type(text: str) -> ResourceType:
    stored = load(text)
    return ResourceType(
        resource=Resource(*(stored["resource"][part] for part in ("group", "version", "plural"))),
        kind=stored["kind"],
        singular=stored["singular"],
        namespaced=stored["namespaced"],
        short_names=tuple(stored["short_names"]),
        categories=tuple(stored["categories"]),
        custom=stored["custom"],
        columns=tuple(stored["columns"]),
    )
