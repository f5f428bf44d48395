"""What the inventory knows besides objects."""

from dataclasses import dataclass
from typing import NamedTuple

from sandfleet.kube import Json, Resource

CLUSTER_ANNOTATION = "shadow.clusterpedia.io/cluster-name"


class InventoryError(Exception):
    """The database did not do what was asked. The message never holds its password or an object."""


class Superseded(InventoryError):
    """The source is not as this writer left it: another has opened it, or the database has lost writes."""


class VersionGone(InventoryError):
    """The change log does not have this version: it is too old, or the database was wiped or restored."""


@dataclass(frozen=True, kw_only=True)
class ResourceType:
    resource: Resource
    kind: str
    singular: str
    namespaced: bool
    short_names: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()
    custom: bool = False
    """Defined by a CRD or served by an aggregated API, and not part of Kubernetes."""
    columns: tuple[Json, ...] = ()
    """The additionalPrinterColumns of its CRD."""


@dataclass(frozen=True, kw_only=True)
class ClusterRecord:
    name: str
    uid: str
    """Of its PediaCluster; empty for the hub."""
    problem: str | None
    """Why its objects may be out of date."""
    checked_at: float
    """When cluster-synchro last vouched for that."""


@dataclass(frozen=True, kw_only=True)
class Source:
    """One version of one resource in one cluster."""

    cluster: str
    type: ResourceType
    complete: bool
    """All of its objects have been stored once."""
    problem: str | None


class LogHead(NamedTuple):
    """The end of the change log."""

    version: int
    newest_source: int
    """The version at which a source was last created."""


class Change(NamedTuple):
    """An object before and after, as JSON. An addition lacks the one and a deletion the other."""

    version: int
    old: str | None
    new: str | None


class Changes(NamedTuple):
    """What has happened to the objects of one resource, in order, up to `version`."""

    changes: list[Change]
    version: int
    is_latest: bool
    has_new_source: bool
    """One may have been created meanwhile."""


@dataclass(frozen=True)
class Catalog:
    """The clusters in the inventory, and the resources that each one syncs."""

    clusters: dict[str, ClusterRecord]
    sources: list[Source]
    head: LogHead | None = None
    """From just before it was read. None until the schema has a change log."""
