"""Putting columns and objects together as a meta.k8s.io/v1 Table."""

from collections.abc import Sequence

from sandfleet.inventory.model import CLUSTER_ANNOTATION, ResourceType
from sandfleet.kube import Json
from sandfleet.search.tables import builtin
from sandfleet.search.tables.column import AGE, NAME, Column, text
from sandfleet.search.tables.custom import custom_column

_API_VERSION = "meta.k8s.io/v1"

_CLUSTER = Column("Cluster", lambda obj, _: obj["metadata"]["annotations"][CLUSTER_ANNOTATION])
_COLLECTION = (
    Column("Group", lambda obj, _: obj["apiVersion"].rpartition("/")[0]),
    Column("Version", lambda obj, _: obj["apiVersion"].rpartition("/")[2]),
    text("Kind", "kind"),
    text("Namespace", "metadata.namespace"),
    NAME,
    AGE,
)


def table_for(type: ResourceType, objects: Sequence[Json], *, include: str, now: float) -> Json:
    """`include` is how much of its object a row carries: None, Metadata or Object."""
    if type.columns:
        columns = (NAME, *map(custom_column, type.columns))
    else:
        columns = builtin.COLUMNS.get((type.resource.group, type.resource.plural), (NAME, AGE))
    return _table(columns, objects, include, now)


def collection_table(objects: Sequence[Json], *, include: str, now: float) -> Json:
    """For objects of mixed kinds."""
    return _table(_COLLECTION, objects, include, now)


def _table(columns: Sequence[Column], objects: Sequence[Json], include: str, now: float) -> Json:
    columns = (_CLUSTER, *columns)
    return {
        "apiVersion": _API_VERSION,
        "kind": "Table",
        "metadata": {},
        "columnDefinitions": [column.definition() for column in columns],
        "rows": [
            {"cells": [column.cell(obj, now) for column in columns], "object": _included(obj, include)}
            for obj in objects
        ],
    }


def _included(obj: Json, include: str) -> Json | None:
    if include == "Metadata":
        return {"apiVersion": _API_VERSION, "kind": "PartialObjectMetadata", "metadata": obj.get("metadata")}
    return obj if include == "Object" else None
