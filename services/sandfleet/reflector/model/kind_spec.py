from collections.abc import Iterable
from typing import Any

from pydantic import Field, create_model

from sandfleet.kube import Json, Key, Resource
from sandfleet.reflector.model.items import Collection
from sandfleet.reflector.model.references import Reference, references_in
from sandfleet.reflector.policy import Policy
from sandfleet.reflector.settings import CommonSettings
from sandfleet.resources.fleet.offloading import NODE_PREFIX

FAILED = "FailedReflection"


class KindSpec:
    """The declaration of a reflected kind, from which its flags, caches and rights follow."""

    name: str
    """As in its flags."""
    resource: Resource
    source_kind: str
    workers = 16
    has_policy = True
    policy: Policy | None = Policy.DENY_LIST
    dropped_labels: tuple[str, ...] = ()
    dropped_annotations: tuple[str, ...] = ()
    flows_back = False
    """Its source is in the member, and its copy in the hub."""
    is_for_one_member = False
    """It goes only where `node_of` says."""
    has_fallback = False
    """Its keys are also reconciled while their namespace is not reflected, with `fall_back`."""
    obeys_network_policies = False
    """Its keys are reconciled again when the hub's NetworkPolicies change."""
    uses_others = False
    """Its spec may name Secrets, ConfigMaps and templates."""
    may_be_replaced = True
    """Whether a copy that cannot be updated is deleted and made again."""
    failure_reason = FAILED

    @property
    def copy_kind(self) -> str:
        return self.source_kind

    @property
    def sources(self) -> Collection:
        return Collection(self.resource, in_hub=not self.flows_back)

    @property
    def copies(self) -> Collection:
        return Collection(self.resource, in_hub=self.flows_back)

    def copy_name(self, key: Key, hub_id: str) -> str:
        return key.name

    def scheduled_node(self, obj: Json) -> str | None:
        """For a kind that the scheduler places: the object's Node, or "" while it has none."""
        return None

    def node_of(self, obj: Json) -> str:
        """The virtual Node that the object is bound to, if any."""
        return node if (node := self.scheduled_node(obj)) and node.startswith(NODE_PREFIX) else ""

    def is_source(self, obj: Json) -> bool:
        """Whether the cache keeps more of the object than its identity."""
        return self.scheduled_node(obj) is None or bool(self.node_of(obj))

    def references_of(self, copy: Json) -> Iterable[Reference]:
        return references_in(copy.get("spec", {}))

    def also_reads(self, settings: CommonSettings, enabled: Iterable["KindSpec"]) -> Iterable[Collection]:
        """What must be cached besides its sources and copies."""
        return ()

    def reads(self, settings: CommonSettings, enabled: Iterable["KindSpec"]) -> list[Collection]:
        return [self.sources, self.copies, *self.also_reads(settings, enabled)]


def settings_for(kinds: Iterable[KindSpec]) -> type[CommonSettings]:
    """The reflector's settings: the common ones, and the flags of each kind."""
    fields: dict[str, Any] = {}
    for kind in kinds:
        about = "How many objects of this kind are handled at once, in each member. 0 switches the kind off."
        workers = Field(kind.workers, ge=0, le=512, description=about)
        fields[f"{kind.name}_reflection_workers"] = (int, workers)
        if kind.has_policy:
            about = "DenyList copies objects unless they opt out. AllowList copies those that opt in."
            about += "" if kind.policy else " By default that of Services."
            fields[f"{kind.name}_reflection_type"] = (Policy | None, Field(kind.policy, description=about))
    return create_model("ReflectorSettings", __base__=CommonSettings, **fields)
