"""Filling an inventory as cluster-synchro would, and emptying it as an accident would."""

import contextlib
import sqlite3
import time
from pathlib import Path

import psycopg

from sandfleet.inventory import schema
from sandfleet.inventory.model import ClusterRecord, ResourceType
from sandfleet.kube import Resource


def resource_type(group, version, kind, *, namespaced=True, **more):
    resource = Resource(group, version, f"{kind.lower()}s")
    return ResourceType(resource=resource, kind=kind, singular=kind.lower(), namespaced=namespaced, **more)


CONFIG_MAP = resource_type("", "v1", "ConfigMap", short_names=("cm",))
POD = resource_type("", "v1", "Pod", short_names=("po",), categories=("all",))
NODE = resource_type("", "v1", "Node", namespaced=False)
REPLICA_SET = resource_type("apps", "v1", "ReplicaSet")
DEPLOYMENT = resource_type("apps", "v1", "Deployment", short_names=("deploy",), categories=("all",))


def thing(name, namespace="default", *, owner=None, metadata=None, labels=None, **fields):
    """Its uid is `uid-<name>`, and `owner` is its controller's name."""
    own = {
        "name": name,
        "namespace": namespace,
        "uid": f"uid-{name}",
        "resourceVersion": "1",
        "creationTimestamp": "2025-01-01T00:00:00Z",
        "labels": labels,
        "ownerReferences": owner and [{"uid": f"uid-{owner}", "controller": True}],
    }
    return {"metadata": {key: value for key, value in own.items() if value} | (metadata or {}), **fields}


async def register(inventory, name, problem=None, age=-3600):
    """By default it stays fresh for as long as any test runs."""
    record = ClusterRecord(name=name, uid=f"uid-{name}", problem=problem, checked_at=time.time() - age)
    await inventory.put_cluster(record)


async def fill(inventory, cluster, type_, objects):
    await register(inventory, cluster)
    writer = await inventory.open_source(cluster, type_)
    for start in range(0, len(objects), 1000):
        await writer.write(objects[start : start + 1000], [], start + 1)
    await writer.sweep(lambda namespace, name: True)
    return writer


def sql(url, statement):
    """The rows, if the statement has any."""
    if url.startswith("sqlite"):
        connection = sqlite3.connect(url.removeprefix("sqlite:///"), isolation_level=None)
    else:
        connection = psycopg.connect(url, autocommit=True)
    with contextlib.closing(connection):
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def wipe(url):
    if url.startswith("sqlite"):
        path = Path(url.removeprefix("sqlite:///"))
        for file in path.parent.glob(f"{path.name}*"):
            file.unlink()
    else:
        sql(url, "DROP SCHEMA public CASCADE")


def back_up(url):
    for table in schema.metadata.tables:
        sql(url, f"CREATE TABLE saved_{table} AS SELECT * FROM {table}")


def restore(url):
    """The log goes first, so that no reader meets its newer entries without their rows."""
    for table in sorted(schema.metadata.tables, key=lambda table: "log" not in table):
        sql(url, f"DELETE FROM {table}")
        sql(url, f"INSERT INTO {table} SELECT * FROM saved_{table}")


@contextlib.asynccontextmanager
async def closing(inventory):
    try:
        yield inventory
    finally:
        await inventory.close()
