"""The fields of an object that we keep, by paths such as `spec/ports`. None means absent. Pure."""

from typing import Any

from sandfleet.kube import Json, Resource


def value_at(obj: Json, path: str) -> Any:
    value: Any = obj
    for step in path.split("/"):
        value = value[int(step)] if isinstance(value, list) else (value or {}).get(step)
    return value


def annotations_of(obj: Json) -> dict[str, str]:
    annotations: dict[str, str] = obj["metadata"].get("annotations", {})
    return annotations


def copied(source: Json, *paths: str) -> Json:
    return {path: value_at(source, path) for path in paths}


def differing(present: Json, fields: Json) -> Json:
    return {path: value for path, value in fields.items() if _plain(value_at(present, path)) != _plain(value)}


def new_object(resource: Resource, kind: str, namespace: str, name: str, fields: Json) -> Json:
    obj: Json = {"apiVersion": resource.api_version, "kind": kind}
    for path, value in (fields | {"metadata/name": name, "metadata/namespace": namespace}).items():
        *parents, last = path.split("/")
        parent = obj
        for step in parents:
            parent = parent.setdefault(step, {})
        if value is not None:
            parent[last] = value
    return obj


def _plain(value: Any) -> Any:
    """The API server stores an empty value as an absent one."""
    return None if value in ({}, [], "") else value
