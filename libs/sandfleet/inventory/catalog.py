"""The stored form of the catalog."""

import dataclasses
from functools import lru_cache

from sqlalchemy import Connection, select

from sandfleet.inventory.model import Catalog, ClusterRecord, ResourceType, Source
from sandfleet.inventory.rows import dump, load
from sandfleet.inventory.schema import clusters, sources
from sandfleet.kube import Resource

_CATALOG = (
    select(clusters, sources.c.type, sources.c.complete, sources.c.problem.label("source_problem"))
    .outerjoin(sources, sources.c.cluster == clusters.c.name)
    .order_by(clusters.c.name, sources.c.resource)
)


def read_catalog(connection: Connection) -> Catalog:
    catalog = Catalog({}, [])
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
