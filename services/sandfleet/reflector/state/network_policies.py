"""The hub's NetworkPolicies, and which of them a pod would escape by running in a member.

They are not copied. Their peers are pods and namespaces of the hub, which a member's plugin cannot see.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from sandfleet.kube import HUB, Json, Kube
from sandfleet.kube.resource import NETWORK_POLICIES
from sandfleet.messages.labels import Selector
from sandfleet.reflector.model.items import Identity, identity
from sandfleet.reflector.state.links import Links
from sandfleet.resources import names
from sandfleet.resources.fleet.offloading import IGNORE_POLICIES_ANNOTATION, Offloading
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.signals import Signal

MAX_NAMED = 10
_SET_LATER = (f"{names.GROUP}/", "sandfleet.io/")


@dataclass(slots=True)
class NetworkPolicy(Identity):
    selector: Selector
    is_ours: bool
    """The pod keeper's, which gives a member's sandboxes one too."""

    @classmethod
    def read(cls, cluster: str, obj: Json) -> Self:
        return cls(
            *identity(cluster, obj),
            selector=Selector.of(obj.get("spec", {}).get("podSelector", {})),
            is_ours=obj["metadata"].get("labels", {}).get(names.MANAGED_BY_LABEL) == names.MANAGER,
        )

    def may_select_sandboxes(self, pool: str, template_labels: Mapping[str, str]) -> bool:
        """Sandfleet's other labels differ from one sandbox to the next, so any value is possible."""
        labels = {**template_labels, names.POOL_LABEL: pool}
        return all(
            term.matches(labels) or (term.key != names.POOL_LABEL and term.key.startswith(_SET_LATER))
            for term in self.selector.terms
        )


class NetworkPolicies:
    def __init__(self, hub: Kube, cache: Cache[NetworkPolicy], links: Links) -> None:
        self._hub = hub
        self._links = links
        self.changed: Signal[[str]] = Signal()
        """With a namespace whose policies, or the list of those to ignore, have changed."""
        self._by_namespace = cache.index(lambda policy: policy.key.namespace)

    def on_policy_change(self, old: NetworkPolicy | None, new: NetworkPolicy | None) -> None:
        if (changed := new or old) and not (old and new and old.version == new.version):
            self.changed.emit(changed.key.namespace)

    def on_offloading_change(self, old: Offloading | None, new: Offloading | None) -> None:
        if old and new and old.ignored_policies != new.ignored_policies:
            self.changed.emit(new.key.namespace)

    async def in_force(self, namespace: str, *, confirm: bool) -> list[NetworkPolicy]:
        """The policies that the offloading does not ignore. `confirm` also finds those not yet cached."""
        found = self._links.offloading_of(namespace)
        ignored = found.ignored_policies if found else frozenset()
        if "*" in ignored:
            return []
        policies = list(self._by_namespace[namespace])
        if confirm:
            listed = self._hub.items(NETWORK_POLICIES, namespace)
            policies = [NetworkPolicy.read(HUB, each) async for each in listed]
        return [policy for policy in policies if policy.key.name not in ignored]


def describe_escape(policies: list[NetworkPolicy]) -> str:
    listed = sorted(policy.key.name for policy in policies)[:MAX_NAMED]
    return (
        f"the hub's NetworkPolicy {', '.join(listed)} selects it, and does not apply in the member; "
        f"to run it there anyway, add that to the offloading's annotation {IGNORE_POLICIES_ANNOTATION}"
    )
