"""What a cache keeps of an object that has a spec and a status."""

from dataclasses import dataclass
from typing import Self

from sandfleet.kube import Json, Key


@dataclass(slots=True)
class Declared:
    """A cached object with its whole spec and status."""

    key: Key
    uid: str
    version: int
    generation: int
    deleting: bool
    finalizers: list[str]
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
            finalizers=meta.get("finalizers", []),
            spec=obj.get("spec", {}),
            status=obj.get("status", {}),
        )
