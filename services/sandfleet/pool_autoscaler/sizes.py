"""A pool's size in each cluster: reading it, and the patch that changes it."""

import contextlib
from dataclasses import dataclass, field
from functools import partial
from typing import Self

from sandfleet.kube import HUB, Json, Key
from sandfleet.resources.fleet.member_sizes import OTHERS, format_sizes, parse_sizes
from sandfleet.resources.names import REPLICAS_ANNOTATION
from sandfleet.resources.sandboxes.pool import Pool
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.clusters.members import MemberClusters

Sizes = dict[str, int]
"""By cluster."""


@dataclass(slots=True)
class SizedPool(Pool):
    member_sizes: Sizes = field(default_factory=dict)

    @classmethod
    def read(cls, cluster: str, obj: Json) -> Self:
        pool = super(SizedPool, cls).read(cluster, obj)
        with contextlib.suppress(ValueError):  # The reflector reports it.
            pool.member_sizes = parse_sizes(
                obj["metadata"].get("annotations", {}).get(REPLICAS_ANNOTATION, "")
            )
        return pool


class PoolSizes:
    def __init__(self, pools: Cache[SizedPool], members: MemberClusters) -> None:
        self.pools = pools
        self._members = members
        self._by_home = pools.index(lambda pool: None if pool.withdrawn else pool.home)

    def copies(self, home: Key) -> dict[str, SizedPool]:
        """The pool and its copies by cluster, in the order in which claims prefer them."""
        found = {copy.key.cluster: copy for copy in self._by_home[home]}
        return {cluster: found[cluster] for cluster in sorted(found, key=partial(rank, self._members))}

    def takes_claims(self, cluster: str) -> bool:
        member = self._members.get(cluster)
        return cluster == HUB or (member is not None and member.takes_pools and not member.is_cordoned)

    def of(self, pool: SizedPool, replicas: int | None = None) -> Sizes:
        """As they are, or as they would be with these `replicas`."""
        own = pool.replicas if replicas is None else replicas
        named = dict(pool.member_sizes)
        others = named.pop(OTHERS, own)
        return dict.fromkeys(self.copies(pool.key), others) | named | {HUB: own}

    def patch(self, pool: SizedPool, sizes: Sizes) -> Json | None:
        """None if the pool has these sizes. It writes the annotation only if `replicas` will not do."""
        patch: Json = {"spec": {"replicas": sizes[HUB]}}
        if _nonzero(self.of(pool)) == _nonzero(sizes):
            return None
        if _nonzero(self.of(pool, sizes[HUB])) != _nonzero(sizes):
            named = {cluster: size for cluster, size in _nonzero(sizes).items() if cluster != HUB}
            patch["metadata"] = {"annotations": {REPLICAS_ANNOTATION: format_sizes(named | {OTHERS: 0})}}
        return patch


def rank(members: MemberClusters, cluster: str) -> tuple[bool, int, str]:
    """Sorts clusters in the order in which claims prefer them."""
    member = members.get(cluster)
    return cluster != HUB, -member.priority if member else 0, cluster


def _nonzero(sizes: Sizes) -> Sizes:
    return {cluster: size for cluster, size in sizes.items() if size}
