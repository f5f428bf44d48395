"""What of an object may go onto NATS, and how it is made to fit."""

import orjson

from sandfleet.kube import Json, Resource
from sandfleet.resources.names import REPEATING_ANNOTATIONS, SANDBOX_CLAIMS

IDENTITY = ("name", "namespace", "uid", "resourceVersion", "creationTimestamp")
_CLUSTER_CREDENTIALS = ("kubeconfig", "tokenData", "caData", "certData", "keyData")


def redact(resource: Resource, obj: Json) -> bool:
    """Strip `obj` in place. True if it now lacks part of its content."""
    meta = obj["metadata"]
    meta.pop("managedFields", None)
    if annotations := meta.get("annotations"):
        for copy in REPEATING_ANNOTATIONS:
            annotations.pop(copy, None)
    if (resource.group, resource.plural) == ("", "secrets"):
        obj.pop("data", None)
        obj.pop("stringData", None)
        return True
    if (resource.group, resource.plural) == ("cluster.clusterpedia.io", "pediaclusters"):
        for field in _CLUSTER_CREDENTIALS:
            obj.get("spec", {}).pop(field, None)
        # Invalid, but it may hold a password or a token.
        if set("@?#") & set(str(obj.get("spec", {}).get("apiserver"))):
            del obj["spec"]["apiserver"]
        return True
    if resource == SANDBOX_CLAIMS and (variables := obj.get("spec", {}).get("envVars")):
        obj["spec"]["envVars"] = dict.fromkeys(variables, "")
        return True
    return False


def encode(type_: str, cluster: str, resource: Resource, obj: Json, max_bytes: int) -> bytes:
    """An object message of at most `max_bytes`. Takes `obj` apart to get there."""
    message = {"type": type_, "cluster": cluster, "partial": redact(resource, obj), "object": obj}
    try:
        body = orjson.dumps(message)
    except orjson.JSONEncodeError:  # Nested more deeply than the encoder goes.
        return orjson.dumps(message | {"partial": True, "object": _bare(obj) | {"metadata": obj["metadata"]}})
    if len(body) <= max_bytes:
        return body
    _shed(obj, len(body) - max_bytes)
    body = orjson.dumps(message | {"partial": True})
    return body if len(body) <= max_bytes else orjson.dumps(message | {"partial": True, "object": _bare(obj)})


def _bare(obj: Json) -> Json:
    meta = {field: obj["metadata"][field] for field in IDENTITY if field in obj["metadata"]}
    return {"apiVersion": obj.get("apiVersion"), "kind": obj.get("kind"), "metadata": meta}


def _shed(obj: Json, excess: int) -> None:
    """Drop the largest fields first, so that the small ones that controllers read survive."""
    parents = [value for field, value in obj.items() if isinstance(value, dict) and field != "metadata"]
    parents.append(obj["metadata"].get("annotations") or {})
    fields = [(parent, field) for parent in parents for field in parent]
    fields += [(obj, field) for field, value in obj.items() if not isinstance(value, dict)]
    sized = [(len(orjson.dumps(parent[field])) + len(field), parent, field) for parent, field in fields]
    for size, parent, field in sorted(sized, key=lambda entry: -entry[0]):
        if excess <= 0:
            return
        del parent[field]
        excess -= size
