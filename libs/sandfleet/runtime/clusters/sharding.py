"""Which replicas serve a member cluster, by its PediaCluster's `spec.shardingName`."""

import re

from sandfleet.kube import Key, Kube
from sandfleet.kube.resource import LEASES
from sandfleet.messages.shards import shard_lock
from sandfleet.resources.declared import Declared
from sandfleet.resources.names import SHARDING_NAME_PATTERN
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.settings import ClusterShardSettings

RECHECK_SECONDS = 2


class ClusterShards:
    """The unnamed shard stands in for one that has never run, which is known by its missing Lease."""

    def __init__(
        self, hub: Kube, settings: ClusterShardSettings, lock: str, clusters: Cache[Declared]
    ) -> None:
        self._hub = hub
        self._namespace = settings.system_namespace
        self._lock = lock
        self._clusters = clusters
        self._name = settings.sharding_name
        self._standing_in: set[str] = set()

    async def serves(self, cluster: Declared) -> bool:
        wanted = _sharding_name(cluster)
        if self._name or not wanted:
            self._standing_in.discard(cluster.key.name)
            return wanted == self._name
        if await self._hub.get(LEASES, self._namespace, shard_lock(self._lock, wanted)):
            self._standing_in.discard(cluster.key.name)
            return False
        self._standing_in.add(cluster.key.name)
        return True

    def may_change_hands(self, cluster: Declared) -> bool:
        """Without any change to the PediaCluster, so that it has to be looked at again."""
        return not self._name and bool(_sharding_name(cluster))

    def is_ours(self, key: Key) -> bool:
        """As far as is known without asking. What has no PediaCluster is the unnamed shard's."""
        cluster = self._clusters.get(key)
        return key.name in self._standing_in or (_sharding_name(cluster) if cluster else "") == self._name


def _sharding_name(cluster: Declared) -> str:
    """No replica can have a name that does not fit."""
    name: str = cluster.spec.get("shardingName", "")
    return name if re.fullmatch(SHARDING_NAME_PATTERN, name) else ""
