"""A SandboxSet or a SandboxTemplate as the services see it. They are few, so the spec is kept whole."""

from dataclasses import dataclass
from typing import Self

from sandfleet.kube import HUB, Json, Key
from sandfleet.resources.declared import Declared
from sandfleet.resources.names import SOURCE_ANNOTATION, WITHDRAWN_ANNOTATION


def pool_id(place: Key, uid: str) -> str:
    """With the namespace, because an owner reference can be made to carry any UID."""
    return f"{place.cluster}/{place.namespace}/{uid}"


@dataclass(slots=True)
class Pool(Declared):
    """A SandboxSet or a SandboxTemplate, in the hub or as a copy in a member."""

    home: Key | None = None
    """The pool that claims name: itself in the hub, and its source if it is a copy in a member."""
    withdrawn: bool = False

    @classmethod
    def read(cls, cluster: str, obj: Json) -> Self:
        pool, annotations = super(Pool, cls).read(cluster, obj), obj["metadata"].get("annotations", {})
        source = annotations.get(SOURCE_ANNOTATION, "").split("/")
        if cluster == HUB:
            pool.home = pool.key
        elif len(source) == 4 and (source[0], source[2]) == ("sandboxset", pool.key.name):
            pool.home, pool.withdrawn = Key(HUB, source[1], source[2]), WITHDRAWN_ANNOTATION in annotations
        return pool

    @property
    def home_namespace(self) -> str:
        return (self.home or self.key).namespace

    @property
    def id(self) -> str:
        return pool_id(self.key, self.uid)

    @property
    def replicas(self) -> int:
        return int(self.spec.get("replicas", 0))
