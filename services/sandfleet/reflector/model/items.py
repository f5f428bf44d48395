from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import orjson

from sandfleet.kube import Json, Key, Resource
from sandfleet.kube.resource import SECRETS
from sandfleet.reflector.model.references import Reference
from sandfleet.resources.fleet.origin import Origin, origin_of
from sandfleet.runtime.caching.cache import PARTIAL

# A larger object is read from the API server whenever it is needed.
MAX_BODY_BYTES = 64 << 10
_NONE = frozenset[Reference]()


class Collection(NamedTuple):
    """The objects of one resource, either in the hub or in the members."""

    resource: Resource
    in_hub: bool


@dataclass(slots=True)
class Identity:
    """What a cache needs of each object."""

    key: Key
    uid: str
    version: int


def identity(cluster: str, obj: Json) -> tuple[Key, str, int]:
    return Key.of(cluster, obj), obj["metadata"]["uid"], int(obj["metadata"]["resourceVersion"])


@dataclass(slots=True)
class Item(Identity):
    """A cached source or copy. An object that is neither has no body."""

    deleting: bool
    origin: Origin | None
    """Set if it is one of our copies."""
    node: str
    """The virtual Node that it is bound to."""
    body: bytes | None
    references: frozenset[Reference] = _NONE
    """What it uses, if it is our copy."""

    def parsed(self) -> Json | None:
        return None if self.body is None else dict(orjson.loads(self.body))


@dataclass(frozen=True)
class Reader:
    """Makes each object of one resource into an `Item`."""

    hub_id: str
    resource: Resource
    is_source: Callable[[Json], bool] = lambda _: False
    node_of: Callable[[Json], str] = lambda _: ""
    references_of: Callable[[Json], Iterable[Reference]] = lambda _: ()

    def __call__(self, cluster: str, obj: Json) -> Item:
        meta, origin, body = obj["metadata"], origin_of(cluster, obj, self.hub_id), None
        if self.resource != SECRETS and PARTIAL not in obj and (origin or self.is_source(obj)):
            # Copied, because orjson's own result holds on to a far larger buffer.
            body = bytes(memoryview(orjson.dumps(obj | {"metadata": meta | {"managedFields": None}})))
        return Item(
            *identity(cluster, obj),
            deleting="deletionTimestamp" in meta,
            origin=origin,
            node=self.node_of(obj),
            body=body if body and len(body) <= MAX_BODY_BYTES else None,
            references=frozenset(self.references_of(obj)) or _NONE if origin else _NONE,
        )
