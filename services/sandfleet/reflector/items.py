"""An object in the reflector's caches. Most are of no concern to it, and keep only their identity."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import orjson

from sandfleet.kube import Json, Key, Resource
from sandfleet.kube.resource import SECRETS
from sandfleet.reflector.origin import Origin, origin_of
from sandfleet.reflector.references import Need
from sandfleet.runtime.caching.cache import PARTIAL

# A larger object is read from the API server whenever it is needed.
MAX_BODY_BYTES = 64 << 10
_NONE = frozenset[Need]()


class Collection(NamedTuple):
    """A resource on one side."""

    resource: Resource
    in_hub: bool


@dataclass(slots=True)
class Item:
    key: Key
    uid: str
    version: int
    deleting: bool
    origin: Origin | None
    """Set if we made it."""
    node: str
    """The virtual Node that it is bound to."""
    body: bytes | None
    needs: frozenset[Need] = _NONE
    """What it uses, if it is our copy."""

    def whole(self) -> Json | None:
        return None if self.body is None else dict(orjson.loads(self.body))


@dataclass(frozen=True)
class Reader:
    hub_id: str
    resource: Resource
    is_source: Callable[[Json], bool] = lambda _: False
    node_of: Callable[[Json], str] = lambda _: ""
    needs_of: Callable[[Json], Iterable[Need]] = lambda _: ()

    def __call__(self, cluster: str, obj: Json) -> Item:
        meta, origin, body = obj["metadata"], origin_of(cluster, obj, self.hub_id), None
        if self.resource != SECRETS and PARTIAL not in obj and (origin or self.is_source(obj)):
            # Copied, because orjson's own result holds on to a far larger buffer.
            body = bytes(memoryview(orjson.dumps(obj | {"metadata": meta | {"managedFields": None}})))
        return Item(
            key=Key.of(cluster, obj),
            uid=meta["uid"],
            version=int(meta["resourceVersion"]),
            deleting="deletionTimestamp" in meta,
            origin=origin,
            node=self.node_of(obj),
            body=body if body and len(body) <= MAX_BODY_BYTES else None,
            needs=frozenset(self.needs_of(obj)) or _NONE if origin else _NONE,
        )
