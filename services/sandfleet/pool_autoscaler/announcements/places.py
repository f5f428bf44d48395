"""Reads what each cluster can do for a pool from the pool's copies and the members' health."""

from collections.abc import Callable
from dataclasses import dataclass

from sandfleet.kube import HUB
from sandfleet.pool_autoscaler.announcements.shares import Place
from sandfleet.pool_autoscaler.sizes import SizedPool, rank
from sandfleet.resources import conditions
from sandfleet.resources.sandboxes.last_good import ROLLOUT_STUCK
from sandfleet.resources.sandboxes.pool import Pool
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.clusters.connections import Clusters
from sandfleet.runtime.clusters.members import MemberClusters

# The reasons of a pool's Ready condition with which it still grows.
_GROWING = (None, "Full", "Filling", ROLLOUT_STUCK)
MAX_PROBLEM_CHARS = 300


@dataclass(eq=False)
class Places:
    pools: Cache[SizedPool]
    connections: Clusters
    members: MemberClusters
    can_write: Callable[[str], bool]

    def __post_init__(self) -> None:
        self._by_home = self.pools.index(lambda pool: pool.home)

    def of(self, pool: Pool) -> list[Place]:
        """In the order in which claims prefer them."""
        copies = {copy.key.cluster: copy for copy in self._by_home[pool.key]}
        places = [self._place(pool, copy) for copy in copies.values()]
        # After a restart, nothing may be known yet of a member that has a share.
        for cluster in (pool.floors.keep.keys() if pool.floors else set()) - copies.keys():
            if (member := self.members.get(cluster)) and member.takes_pools and not self.can_write(cluster):
                places.append(Place(cluster, unreachable=self._unreachable(cluster)))
        return sorted(places, key=lambda place: rank(self.members, place.cluster))

    def has_members(self) -> bool:
        return any(member.takes_pools for member in self.members.all())

    def _place(self, pool: Pool, copy: Pool) -> Place:
        available, stuck = copy.status.get("availableReplicas", 0), copy.status.get("stuckReplicas", 0)
        starting = max(copy.status.get("replicas", 0) - available - stuck, 0)
        avoided, blocked = (
            why and why[:MAX_PROBLEM_CHARS] for why in (self._avoided(copy), _blocked(pool, copy))
        )
        unreachable = self._unreachable(copy.key.cluster)
        return Place(
            copy.key.cluster, copy.replicas, available, starting, stuck, avoided, blocked, unreachable
        )

    def _unreachable(self, cluster: str) -> str | None:
        if self.can_write(cluster):
            return None
        why = self.connections.why_unreachable(cluster) or "what is known of it is stale"
        return f"Unreachable: {why}"[:MAX_PROBLEM_CHARS]

    def _avoided(self, copy: Pool) -> str | None:
        cluster = copy.key.cluster
        if copy.withdrawn or copy.deleting:
            return "Withdrawn: the pool is leaving the cluster"
        if cluster == HUB:
            return None
        member = self.members.get(cluster)
        if not member or not member.takes_pools:
            return "Draining: the cluster hosts no new sandboxes"
        return "Cordoned: the cluster takes no new claims" if member.is_cordoned else None


def _blocked(pool: Pool, copy: Pool) -> str | None:
    cluster, ready = copy.key.cluster, conditions.find(copy.status, "Ready")
    is_to_grow = pool.floors is not None and cluster in pool.floors.fill
    if ready.get("message") and (
        copy.status.get("stuckReplicas") or (is_to_grow and ready.get("reason") not in _GROWING)
    ):
        return f"{ready['reason']}: {ready['message']}"
    if is_to_grow and not (copy.floors and cluster in copy.floors.fill):
        return "NotReflected: the reflector does not update the pool there"
    return None
