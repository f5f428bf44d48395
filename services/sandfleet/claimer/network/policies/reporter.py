"""The reconciler that says in a policy's status whether its sandboxes obey it."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.network.policies.model import TrafficPolicy
from sandfleet.claimer.network.policies.selection import TrafficPolicies
from sandfleet.claimer.network.pusher import Pusher
from sandfleet.kube import Json, Key
from sandfleet.kube.resource import FINAL_PHASES
from sandfleet.resources import conditions
from sandfleet.runtime.signals import Signal

PROGRAMMED, PENDING, NO_FIREWALL, MALFORMED = "Programmed", "Pending", "NoFirewall", "Malformed"
# Each look goes through every sandbox, so changes are gathered.
AFTER_PUSH_SECONDS, AFTER_CHANGE_SECONDS, RECHECK_SECONDS = 0.2, 2, 5
MAX_NAMED = 5


class Finding(NamedTuple):
    reason: str
    message: str


def worst(findings: Iterable[Finding]) -> Finding:
    """The same in any order, so that shards agree on a status."""
    return min(
        findings, key=lambda each: ((MALFORMED, NO_FIREWALL, PENDING, PROGRAMMED).index(each.reason), each)
    )


@dataclass(eq=False)
class PolicyReporter:
    """Every replica reports. A Pod starts closed, so a policy that was in force everywhere stays so."""

    policies: TrafficPolicies
    pusher: Pusher
    now: Callable[[], float]

    def __post_init__(self) -> None:
        self.due_within: Signal[[Key, float]] = Signal()
        self._pending: set[Key] = set()
        self.find: Callable[[TrafficPolicy], Awaitable[Finding]] = self.look
        """A shard replaces this, to ask the other shards too."""

    def keys(self) -> list[Key]:
        return [*self.policies.of_fleet.keys(), *self.policies.of_namespaces.keys()]

    def on_push(self, _: CachedSandbox) -> None:
        for key in self._pending:
            self.due_within.emit(key, AFTER_PUSH_SECONDS)

    def on_sandbox_change(self, old: CachedSandbox | None, new: CachedSandbox | None) -> None:
        if new and not new.firewall and not (old and old.locked == new.locked):
            for policy in self.policies.around(new):
                self.due_within.emit(policy.key, AFTER_CHANGE_SECONDS)

    async def reconcile(self, key: Key) -> float | None:
        self._pending.discard(key)
        cache = self.policies.cache_of(key.namespace)
        if not (policy := cache.get(key)):
            return None
        finding, shown = await self.find(policy), conditions.find(policy.status, PROGRAMMED)
        shown_reason = shown.get("reason") if shown.get("observedGeneration") == policy.generation else None
        if finding.reason == PENDING:
            if shown_reason == PROGRAMMED:  # By a replica that is ahead of this one.
                return None
            self._pending.add(key)
        if (status := self._status(policy, finding)) != policy.status:
            # Replicas wait for different sandboxes, and would overwrite each other for ever.
            is_news = (finding.reason, shown_reason) != (PENDING, PENDING)
            if is_news and not await cache.write_status(policy, status):
                return self.now()
        return self.now() + RECHECK_SECONDS if finding.reason in (PENDING, NO_FIREWALL) else None

    async def look(self, policy: TrafficPolicy) -> Finding:
        if policy.problem:
            return Finding(MALFORMED, f"it closes the sandboxes that it selects: {policy.problem}")
        unconfined, behind = set(), set()
        for sandbox in self.pusher.index.cache.values():
            is_over = sandbox.deleting or sandbox.phase in FINAL_PHASES
            if is_over or policy.key.namespace not in ("", sandbox.home_namespace):
                continue
            if not policy.selector.matches(await self.policies.pod_labels(sandbox)):
                continue
            if not sandbox.firewall and policy.rejects:
                unconfined.add(f"{sandbox.home_namespace}/{sandbox.pool or sandbox.key.name}")
            elif sandbox.firewall_pod and sandbox.phase != "Pending" and not self._obeys(sandbox, policy):
                behind.add(str(sandbox.key))
        if unconfined:
            what = "are not handed out, and those that already run do not obey it"
            return Finding(NO_FIREWALL, f"without spec.firewall, sandboxes of {_some(unconfined)} {what}")
        if behind:
            return Finding(PENDING, f"it has yet to reach the firewall of {_some(behind)}")
        return Finding(PROGRAMMED, "every running sandbox that it selects obeys it")

    def _obeys(self, sandbox: CachedSandbox, policy: TrafficPolicy) -> bool:
        known = self.pusher.in_force(sandbox)
        return known is not None and known.status["stamp"].get(policy.stamp_key, 0) >= policy.generation

    def _status(self, policy: TrafficPolicy, finding: Finding) -> Json:
        accepted = finding if policy.problem else Finding("Accepted", "")
        rows = ("Accepted", not policy.problem, accepted), (PROGRAMMED, finding.reason == PROGRAMMED, finding)
        return {
            "conditions": [
                conditions.condition(policy.status, type_, holds, found.reason, found.message, self.now())
                | {"observedGeneration": policy.generation}
                for type_, holds, found in rows
            ]
        }


def _some(names: set[str]) -> str:
    listed = ", ".join(sorted(names)[:MAX_NAMED])
    return listed if len(names) <= MAX_NAMED else f"{listed} and others"
