"""A SandboxSet or a SandboxTemplate as the services see it. They are few, so the spec is kept whole."""

from dataclasses import dataclass
from typing import Self

from sandfleet.egress.pod import NO_FIREWALL_ANNOTATION
from sandfleet.kube import HUB, Json, Key, clock
from sandfleet.resources.declared import Declared
from sandfleet.resources.names import BUILT_LABEL, SOURCE_ANNOTATION, WITHDRAWN_ANNOTATION
from sandfleet.resources.sandboxes.floors import Floors


def pool_id(place: Key, uid: str) -> str:
    """With the namespace, because an owner reference can be made to carry any UID."""
    return f"{place.cluster}/{place.namespace}/{uid}"


@dataclass(slots=True)
class Pool(Declared):
    """A SandboxSet or a SandboxTemplate, in the hub or as a copy in a member."""

    home: Key | None = None
    """The pool that claims name: itself in the hub, and its source if it is a copy in a member."""
    withdrawn: bool = False
    is_built: bool = False
    """The template builder made it. There may be thousands of those."""
    floors: Floors | None = None
    no_firewall_cause: str = ""
    """Why the local stack could not give it a firewall."""

    @classmethod
    def read(cls, cluster: str, obj: Json) -> Self:
        pool, annotations = super(Pool, cls).read(cluster, obj), obj["metadata"].get("annotations", {})
        source = annotations.get(SOURCE_ANNOTATION, "").split("/")
        pool.floors = Floors.of(annotations)
        pool.no_firewall_cause = annotations.get(NO_FIREWALL_ANNOTATION, "")
        pool.is_built = BUILT_LABEL in obj["metadata"].get("labels", {})
        if cluster == HUB:
            pool.home = pool.key
        elif len(source) == 4 and (source[0], source[2]) == ("sandboxset", pool.key.name):
            pool.home, pool.withdrawn = Key(HUB, source[1], source[2]), WITHDRAWN_ANNOTATION in annotations
        return pool

    @property
    def home_namespace(self) -> str:
        return (self.home or self.key).namespace

    @property
    def why_no_firewall(self) -> str:
        """For the end of a refusal."""
        is_known = self.no_firewall_cause and self.spec.get("firewall") is None
        return f". The pool has no firewall here: {self.no_firewall_cause}" if is_known else ""

    @property
    def owner(self) -> str | None:
        return self.spec.get("owner")

    def is_open_to(self, owner: str) -> bool:
        return self.owner in (None, owner)

    @property
    def id(self) -> str:
        return pool_id(self.key, self.uid)

    @property
    def replicas(self) -> int:
        return int(self.spec.get("replicas", 0))

    @property
    def announced(self) -> int:
        """How many it now keeps warm in its cluster for announced demand, if `replicas` is less."""
        if not self.floors or self.withdrawn or self.floors.until.timestamp() <= clock.now():
            return 0
        return self.floors.keep.get(self.key.cluster, 0)
