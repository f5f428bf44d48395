"""Keeps the pools of templates under their owners' policy, and removes those that nothing refers to."""

from dataclasses import dataclass, field

from sandfleet.kube import Json, Key, clock
from sandfleet.runtime.telemetry.event_stream import Events
from sandfleet.template_builder.catalog.usage import Usage
from sandfleet.template_builder.pool_spec import under_policy
from sandfleet.template_builder.pools import Pools
from sandfleet.template_builder.state import HubPool, State

RECHECK_SECONDS = 30
RETRY_SECONDS = 0.25


@dataclass(frozen=True)
class PoolKeeper:
    state: State
    pools: Pools
    usage: Usage
    events: Events
    _unused_since: dict[Key, float] = field(default_factory=dict)

    def keys(self) -> list[Key]:
        return [pool.key for pool in self.state.pools.values() if pool.is_built]

    async def reconcile(self, key: Key) -> float | None:
        unused_since, wanted_at = self._unused_since, self.pools.wanted_at
        async with self.pools.locks[key]:
            pool = self.state.pools.get(key)
            if pool is None or pool.deleting or not pool.is_built:
                unused_since.pop(key, None)
                wanted_at.pop(key, None)
                return None
            if (pod := self._pod_under_policy(pool)) is not None:
                await self.state.pools.write(pool, {"spec": {"template": {"spec": pod}}})
                # Also after a conflict, since a change of the pool's size or status queues nothing.
                return clock.now() + RETRY_SECONDS
            if self.usage.is_needed(key):
                unused_since.pop(key, None)
                return await self._follow_admission(pool)
            since = max(unused_since.setdefault(key, clock.now()), wanted_at.get(key, 0))
            if (at := since + self.state.settings.unused_pool_seconds) > clock.now():
                return at
            if not self.usage.knows_every_member():
                return clock.now() + RECHECK_SECONDS
            if not await self.state.pools.remove(pool):
                return clock.now() + RETRY_SECONDS
        about = {"namespace": key.namespace, "pool": key.name, "owner": pool.spec["owner"]}
        self.events.emit("template_pool_removed", "no build, sandbox or snapshot needs it", **about)
        return None

    async def _follow_admission(self, pool: HubPool) -> float | None:
        """Gives it the firewall or takes that away. No cache shows when its namespace changes its mind."""
        namespace, pod = pool.key.namespace, self.state.pod_of(pool)
        if not pod.get("containers") or "templateRef" in pool.spec or pool.spec.get("firewall"):
            return None
        policy = self.state.policy(pool.spec["owner"], namespace)
        is_admitted = await self.pools.firewall.admits(namespace, pod, policy)
        if is_admitted == ("firewall" in pool.spec):
            return clock.now() + RECHECK_SECONDS
        await self.state.pools.write(pool, {"spec": {"firewall": {} if is_admitted else None}})
        return clock.now() + RETRY_SECONDS

    def _pod_under_policy(self, pool: HubPool) -> Json | None:
        """Returns a merge patch for its Pod, or None if that follows the policy."""
        pod = self.state.pod_of(pool)
        if not pod.get("containers") or "templateRef" in pool.spec:
            return None
        wanted = under_policy(pod, self.state.policy(pool.spec["owner"], pool.key.namespace))
        return None if wanted == pod else dict.fromkeys(pod) | wanted
