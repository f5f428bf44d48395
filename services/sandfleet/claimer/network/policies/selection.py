"""Finds the policies that a sandbox has to obey."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from sandfleet.claimer.model.request import SubmittedClaim
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.network.policies.model import TrafficPolicy, selecting
from sandfleet.egress.caller import FirewallError
from sandfleet.kube import HUB, Key, Kube
from sandfleet.kube.resource import PODS
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.resources import names
from sandfleet.resources.sandboxes.pool import Pool
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.signals import KeyedLocks


@dataclass(eq=False)
class TrafficPolicies:
    """They are the hub's, and a namespace's also hold in its mirrors."""

    of_namespaces: Cache[TrafficPolicy]
    of_fleet: Cache[TrafficPolicy]
    pools: Cache[Pool]
    kube: Callable[[str], Kube]

    def __post_init__(self) -> None:
        self._by_namespace = self.of_namespaces.index(lambda policy: policy.key.namespace)
        self._listing: KeyedLocks[str] = KeyedLocks()
        self._listed_at: dict[str, float] = {}

    def cache_of(self, namespace: str) -> Cache[TrafficPolicy]:
        return self.of_namespaces if namespace else self.of_fleet

    async def of(self, sandbox: CachedSandbox, *, live: bool = False) -> list[TrafficPolicy]:
        if not (self.of_namespaces.loaded(HUB) and self.of_fleet.loaded(HUB)):
            raise FirewallError("the TrafficPolicies are not known yet")
        if live:
            await self._list("")
            await self._list(sandbox.home_namespace)
        if not (candidates := self.around(sandbox)):
            return []
        needs_pool = sandbox.pool and not sandbox.locked and any(each.selects_by_owner for each in candidates)
        if needs_pool and not (self.pools.get(key := _pool_of(sandbox)) or await self.pools.get_live(key)):
            # Or an owner could free its template's warm sandboxes, by deleting the template.
            raise FirewallError("its pool is gone, so it keeps the rules that it has")
        return selecting(candidates, await self.pod_labels(sandbox))

    async def check(self, claim: SubmittedClaim, sandbox: CachedSandbox) -> None:
        """Raises `SandfleetError` if the claim would get a sandbox that cannot obey its policies."""
        if sandbox.firewall or not (candidates := self.around(sandbox)):
            return
        labels = await self.pod_labels(sandbox) | _claimed(claim.owner, claim.key.id, claim.request.batch)
        if policy := next((each for each in selecting(candidates, labels) if each.rejects), None):
            raise SandfleetError(
                Code.FORBIDDEN,
                f"{policy.title} limits the network of pool {sandbox.pool}, whose sandboxes have no "
                "firewall to enforce that; give the pool spec.firewall, or narrow the policy's selector",
            )

    async def pod_labels(self, sandbox: CachedSandbox) -> dict[str, str]:
        """As they are or are about to be. An owner's labels are on the Sandbox alone, and so never count.

        The warm sandboxes of an owner's pool count as that owner's, since they run its code.
        """
        labels = sandbox.template_labels
        if labels is None:
            pod = await self.kube(sandbox.key.cluster).get(PODS, *sandbox.pod_key[1:])
            labels = (pod or {}).get("metadata", {}).get("labels", {})
        ours = {names.SANDBOX_ID_LABEL: sandbox.id, names.CLAIMED_LABEL: "false"}
        if sandbox.pool:
            ours[names.POOL_LABEL] = sandbox.pool
        if sandbox.locked:
            ours |= _claimed(sandbox.owner, sandbox.claim, sandbox.batch)
        elif (pool := self.pools.get(_pool_of(sandbox))) and pool.owner:
            ours[names.OWNER_LABEL] = pool.owner
        return {**labels, **ours}

    def around(self, sandbox: CachedSandbox) -> list[TrafficPolicy]:
        return [*self.of_fleet.values(), *self._by_namespace[sandbox.home_namespace]]

    async def _list(self, namespace: str) -> None:
        """A deleted policy has every sandbox ask, so those that wait share the next list."""
        asked_at = time.monotonic()
        async with self._listing[namespace]:
            if self._listed_at.get(namespace, 0) <= asked_at:
                began = time.monotonic()
                cached = self._by_namespace[namespace] if namespace else self.of_fleet.values()
                await self.cache_of(namespace).relist(HUB, namespace, "", cached)
                self._listed_at[namespace] = began


def _pool_of(sandbox: CachedSandbox) -> Key:
    return Key(HUB, sandbox.home_namespace, sandbox.pool)


def _claimed(owner: str | None, claim: str | None, batch: str | None) -> dict[str, str]:
    values = {names.OWNER_LABEL: owner, names.CLAIM_LABEL: claim, names.BATCH_LABEL: batch}
    return {names.CLAIMED_LABEL: "true"} | {key: value for key, value in values.items() if value}
