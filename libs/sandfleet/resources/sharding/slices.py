"""Which namespaces belong to a shard. Pure."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

from sandfleet.messages.labels import Selector, Term
from sandfleet.messages.shards import Limit, ShardSpec

BUCKETS = 32
PREFIX = "ctrlmesh.kusionstack.io"
CONTROL_LABEL = f"{PREFIX}/control"
NAMESPACE_LABEL = f"{PREFIX}/namespace"
BUCKET_LABEL = f"{PREFIX}/shard-hash"
NAMESPACE_KEYS = (CONTROL_LABEL, NAMESPACE_LABEL, BUCKET_LABEL)
ANY = "*"
HASH_CHARS = 12
PROXY_LABEL = f"{PREFIX}/enable-proxy"
_EVERYTHING = Selector(())


def bucket_of(namespace: str) -> int:
    """Stored in labels and compared across releases, so it can never change."""
    return hashlib.sha256(namespace.encode(errors="surrogatepass")).digest()[0] % BUCKETS


def namespace_labels(namespace: str) -> dict[str, str]:
    return {CONTROL_LABEL: "true", NAMESPACE_LABEL: namespace, BUCKET_LABEL: str(bucket_of(namespace))}


@dataclass(frozen=True)
class Slice:
    """The objects of one resource that a shard sees."""

    of_namespaces: Selector = _EVERYTHING
    """Terms that follow from the name of an object's namespace."""
    of_objects: Selector = _EVERYTHING
    """Terms on its own labels."""

    @classmethod
    def of(cls, terms: Iterable[Term]) -> "Slice":
        terms = tuple(terms)
        return cls(
            Selector(tuple(term for term in terms if term.key in NAMESPACE_KEYS)),
            Selector(tuple(term for term in terms if term.key not in NAMESPACE_KEYS)),
        )

    def holds(self, namespace: str) -> bool:
        """What has no namespace counts under the empty name, so that it too has one owner."""
        return not self.of_namespaces.terms or self.of_namespaces.matches(namespace_labels(namespace))


def applies(limit: Limit, group: str, plural: str) -> bool:
    return not limit.resources or any(
        {ANY, group} & set(related.api_groups) and {ANY, plural} & set(related.resources)
        for related in limit.resources
    )


def slice_for(limits: Iterable[Limit], group: str, plural: str) -> Slice:
    """Every limit on the resource holds at once. With none, the slice is the whole."""
    selectors = (Selector.parse(limit.selector) for limit in limits if applies(limit, group, plural))
    return Slice.of(term for selector in selectors for term in selector.terms)


def sealed(shard: str, limits: list[Limit], lock: str | None = None) -> ShardSpec:
    spec = ShardSpec(shard=shard, hash="", limits=limits, lock=lock)
    return spec.model_copy(update={"hash": hashlib.sha256(spec.encode()).hexdigest()[:HASH_CHARS]})


def namespaces_of(spec: ShardSpec) -> Slice:
    """How our own services read a spec: they split everything alike, and by namespace alone."""
    terms = (term for limit in spec.limits for term in Selector.parse(limit.selector).terms)
    return Slice(Slice.of(sorted(set(terms), key=str)).of_namespaces)


# For our own services: while no ShardingConfig applies, and while a replica may own nothing.
WHOLE = sealed("", [])
IDLE = sealed("", [Limit(selector=f"!{CONTROL_LABEL}")])
