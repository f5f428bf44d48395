"""How an object becomes a row. Whatever an object holds, both databases accept the row."""

import hashlib
import json
import re
import zlib
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

import orjson

from sandfleet.inventory.model import CLUSTER_ANNOTATION, ResourceType
from sandfleet.kube import Json, Resource

MAX_KEY_BYTES = 512
MAX_INTEGER = (1 << 63) - 1
SHORTENED = "\x01"
"""In a key, this stands between the start of a text that cannot be indexed and its hash."""

_UNFIT = re.compile("[\x00\x01\ud800-\udfff]")
_PLAIN_LABEL = re.compile(r"[\w./-]{0,317}", re.ASCII)


def resource_key(resource: Resource) -> str:
    return f"{resource.group}/{resource.version}/{resource.plural}"


def key_text(text: str) -> str:
    """PostgreSQL stores no NUL and indexes at most 2,700 bytes."""
    if not _UNFIT.search(text) and len(text.encode()) <= MAX_KEY_BYTES:
        return text
    start = _UNFIT.split(text, maxsplit=1)[0].encode()[:MAX_KEY_BYTES].decode(errors="ignore")
    return (
        start + SHORTENED + hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).hexdigest()
    )


def storable(text: str, limit: int) -> str:
    return _UNFIT.sub("?", text[:limit])


def dump(value: Any) -> bytes:
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:  # Half a surrogate pair, an integer past 64 bits, or deep nesting.
        return json.dumps(value, separators=(",", ":")).encode()


def load(body: str | bytes) -> Any:
    try:
        return orjson.loads(body)
    except orjson.JSONDecodeError:
        return json.loads(body)


def key_of(obj: Json) -> tuple[str, str]:
    metadata = _mapping(obj, "metadata")
    return _text(metadata.get("namespace")), _text(metadata.get("name"))


def row_for(cluster: str, resource: str, type_: ResourceType, obj: Json) -> Json:
    """Every column but the id. This adds the cluster's annotation to `obj`."""
    obj.setdefault("apiVersion", type_.resource.api_version)
    obj.setdefault("kind", type_.kind)
    metadata = _mapping(obj, "metadata")
    _mapping(metadata, "annotations")[CLUSTER_ANNOTATION] = cluster
    body = dump(obj)
    return {
        "resource": resource,
        "cluster": cluster,
        "namespace": key_text(_text(metadata.get("namespace"))),
        "name": key_text(_text(metadata.get("name"))),
        "uid": key_text(_text(metadata.get("uid"))),
        "owner_uid": controller_of(metadata.get("ownerReferences")),
        "created_at": created_at(metadata),
        "resource_version": _number(_text(metadata.get("resourceVersion"))),
        "digest": int.from_bytes(hashlib.sha256(body).digest()[:8], signed=True),
        "size": len(body),
        "labels": _labels_text(metadata.get("labels")),
        "body": body.decode(),
    }


def label_pattern(key: str, value: str | None = None) -> str:
    """What the `labels` column holds if the object has this label, or this key with any value."""
    return f",{key}=" if value is None else f",{key}={value},"


def label_key_hash(cluster: str, resource: str, key: str) -> int:
    return label_hash(f"{cluster} {resource} {key}")


def label_hash(text: str) -> int:
    return zlib.crc32(text.encode()) >> 1


@lru_cache(maxsize=4096)
def _label_entry(cluster: str, resource: str, pair: str) -> tuple[int, int]:
    key, _, value = pair.partition("=")
    return label_key_hash(cluster, resource, key), label_hash(value)


def label_entries(cluster: str, resource: str, labels_text: str) -> set[tuple[int, int]]:
    """The index's key and value hashes for a `labels` column."""
    return {_label_entry(cluster, resource, pair) for pair in labels_text.split(",") if pair}


def _labels_text(labels: object) -> str:
    """No selector can name a key or value that is not plain, so only that key's presence is kept."""
    if not isinstance(labels, dict):
        return ","
    is_plain = _PLAIN_LABEL.fullmatch
    pairs = [
        f"{key}={value if isinstance(value, str) and is_plain(value) else '?'},"
        for key, value in labels.items()
        if isinstance(key, str) and is_plain(key)
    ]
    return "," + "".join(pairs)


def controller_of(references: object) -> str | None:
    for reference in references if isinstance(references, list) else ():
        if isinstance(reference, dict) and reference.get("controller") is True:
            return key_text(_text(reference.get("uid"))) or None
    return None


def created_at(metadata: Json) -> int:
    return _seconds(_text(metadata.get("creationTimestamp"))[:40])


@lru_cache(maxsize=256)
def _seconds(timestamp: str) -> int:
    try:
        moment = datetime.fromisoformat(timestamp)
        return max(int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()), 0)
    except (ValueError, OverflowError):
        return 0


def _number(version: str) -> int:
    if not (version.isascii() and version.isdecimal()):
        return 0
    return min(int(version.lstrip("0")[:20] or 0), MAX_INTEGER)


def _text(value: object) -> str:
    return value if isinstance(value, str) else ""


def _mapping(parent: Json, name: str) -> Json:
    if not isinstance(child := parent.get(name), dict):
        child = parent[name] = {}
    return child
