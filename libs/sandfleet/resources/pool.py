"""A SandboxSet or a SandboxTemplate as the services see it. They are few, so the spec is kept whole."""

from dataclasses import dataclass
from typing import Self

from sandfleet.kube import Json, Key


def pool_id(place: Key, uid: str) -> str:
    """With the namespace, because an owner reference can be made to carry any UID."""
    return f"{place.cluster}/{place.namespace}/{uid}"


@dataclass(slots=True)
class Declared:
    key: Key
    uid: str
    version: int
    generation: int
    deleting: bool
    spec: Json
    status: Json

    @classmethod
    def read(cls, cluster: str, obj: Json) -> Self:
        meta = obj["metadata"]
        return cls(
            key=Key.of(cluster, obj),
            uid=meta["uid"],
            version=int(meta["resourceVersion"]),
            generation=meta.get("generation", 0),
            deleting="deletionTimestamp" in meta,
            spec=obj.get("spec", {}),
            status=obj.get("status", {}),
        )


class Pool(Declared):
    __slots__ = ()

    @property
    def id(self) -> str:
        return pool_id(self.key, self.uid)

    @property
    def replicas(self) -> int:
        return int(self.spec.get("replicas", 0))
