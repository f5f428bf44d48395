"""The fields of ShardingConfig, which are controller-mesh's."""

from typing import Annotated, Literal

from pydantic import Field

from sandfleet.messages.base import Model
from sandfleet.resources.schemas.sandbox_models import Condition, Embedded, IntOrPercent

_Text = Annotated[str, Field(max_length=317)]


class LabelRequirement(Model):
    key: _Text
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    values: list[_Text] | None = Field(default=None, max_length=1000)


class LabelSelector(Model):
    match_labels: dict[str, _Text] | None = None
    match_expressions: list[LabelRequirement] | None = Field(default=None, max_length=32)


class RelatedResources(Model):
    api_groups: list[_Text] | None = Field(default=None, max_length=100)
    """Empty text is the core group, and * every group."""
    resources: list[_Text] | None = Field(default=None, max_length=100)
    """Plurals, or *."""


class ObjectLimit(Model):
    relate_resources: list[RelatedResources] | None = Field(default=None, max_length=32)
    """With none, every resource."""
    selector: LabelSelector | None = None


class Controller(Model):
    leader_election_name: _Text
    """The operator's lock. Each shard gets its own, and configs that share one must not overlap."""


class Auto(Model):
    sharding_size: int
    """From 1 to 32."""
    every_shard_replicas: int


class Canary(Model):
    replicas: int | None = None
    in_namespaces: list[_Text] | None = Field(default=None, max_length=1000)
    in_shard_hash: list[IntOrPercent] | None = Field(default=None, max_length=32)
    """Buckets, from 0 to 31. With both lists, it takes the listed namespaces that are in those buckets."""


class Root(Model):
    prefix: _Text | None = None
    """Of the children's names. By default this config's name."""
    target_stateful_set: _Text | None = None
    """Whose pods are dealt out. Our own services need none."""
    disable: bool | None = None
    auto: Auto | None = None
    canary: Canary | None = None
    resource_selector: list[ObjectLimit] | None = Field(default=None, max_length=32)
    """What is split. By default every resource."""


class ShardingConfigSpec(Model):
    selector: LabelSelector | None = None
    """The operator's pods. Our own services need none."""
    controller: Controller | None = None
    webhook: Embedded | None = None
    """Accepted, but not acted on."""
    limits: list[ObjectLimit] | None = Field(default=None, max_length=32)
    root: Root | None = None
    """Makes this a config that only generates others."""


class MemberStatus(Model):
    name: str
    shard: str | None = None
    role: str | None = None
    """Leader or Follower."""
    state: str
    """Current, Spare, Waiting, Loading, Narrowed, Outdated, Silent or Terminating."""
    expected_hash: str | None = None
    current_hash: str | None = None


class RootStatus(Model):
    child_sharding_configs: list[str] | None = None


class ShardingConfigStatus(Model):
    observed_generation: int | None = None
    hash: str | None = None
    """What its members should enforce."""
    root: RootStatus | None = None
    members: list[MemberStatus] | None = None
    blockers: list[str] | None = None
    """What a rollout waits for."""
    conditions: list[Condition] | None = None
