"""The fields of ShardingConfig, which are controller-mesh's."""

from typing import Annotated, Literal

from pydantic import Field

from sandfleet.messages.base import Model
from sandfleet.resources.schemas.sandbox_models import Condition, Embedded, IntOrPercent

_Text = Annotated[str, Field(max_length=317)]


class LabelRequirement(Model):
    key: _Text
    """The label to test."""
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    """How to compare it with `values`."""
    values: list[_Text] | None = Field(default=None, max_length=1000)
    """The values. Exists and DoesNotExist take none."""


class LabelSelector(Model):
    match_labels: dict[str, _Text] | None = None
    """Labels that must have these values."""
    match_expressions: list[LabelRequirement] | None = Field(default=None, max_length=32)
    """Tests of labels, all of which must pass."""


class RelatedResources(Model):
    api_groups: list[_Text] | None = Field(default=None, max_length=100)
    """The API groups. Empty text is the core group, and * is every group."""
    resources: list[_Text] | None = Field(default=None, max_length=100)
    """The resources' plural names, or * for all."""


class ObjectLimit(Model):
    relate_resources: list[RelatedResources] | None = Field(default=None, max_length=32)
    """The resources that this entry covers. By default all."""
    selector: LabelSelector | None = None
    """The labels that their objects must have."""


class Controller(Model):
    leader_election_name: _Text
    """The name of the operator's leader lock, of which each shard gets a copy."""


class Auto(Model):
    sharding_size: int
    """How many shards to make, from 1 to 32."""
    every_shard_replicas: int
    """How many replicas each shard has."""


class Canary(Model):
    replicas: int | None = None
    """How many replicas the canary shard has, from ordinal 0."""
    in_namespaces: list[_Text] | None = Field(default=None, max_length=1000)
    """The namespaces that the canary shard takes."""
    in_shard_hash: list[IntOrPercent] | None = Field(default=None, max_length=32)
    """The hash buckets that the canary shard takes, from 0 to 31."""


class Root(Model):
    """The settings of a config that generates one config for each shard."""

    prefix: _Text | None = None
    """The prefix of the generated configs' names. By default this config's name."""
    target_stateful_set: _Text | None = None
    """The StatefulSet whose pods are assigned to the shards. Sandfleet's services need none."""
    disable: bool | None = None
    """Remove the generated configs."""
    auto: Auto | None = None
    """Splits the namespaces into shards by their hash."""
    canary: Canary | None = None
    """An extra shard for chosen namespaces. With both lists, a namespace must match both."""
    resource_selector: list[ObjectLimit] | None = Field(default=None, max_length=32)
    """The resources that are split among the shards. By default every resource."""


class ShardingConfigSpec(Model):
    selector: LabelSelector | None = None
    """Selects the operator's pods. Sandfleet's services need no selector."""
    controller: Controller | None = None
    """The operator's leader election. Configs that name the same lock must not overlap."""
    webhook: Embedded | None = None
    """A field of controller-mesh that Sandfleet accepts and ignores."""
    limits: list[ObjectLimit] | None = Field(default=None, max_length=32)
    """The objects that this shard sees."""
    root: Root | None = None
    """Makes this a config that only generates others."""


class ReplicaStatus(Model):
    name: str
    """The replica's name."""
    shard: str | None = None
    """The shard that the replica belongs to."""
    role: str | None = None
    """Leader or Follower, or Active in a service that has no leader."""
    state: str
    """Current, Spare, Waiting, Loading, Narrowed, Outdated, Silent or Terminating."""
    expected_hash: str | None = None
    """The hash of the spec that the replica should enforce."""
    current_hash: str | None = None
    """The hash of the spec that the replica enforces."""


class RootStatus(Model):
    child_sharding_configs: list[str] | None = None
    """The names of the generated configs."""


class ShardingConfigStatus(Model):
    observed_generation: int | None = None
    """The `metadata.generation` that this status describes."""
    hash: str | None = None
    """The hash of the spec that its replicas should enforce."""
    root: RootStatus | None = None
    """The state of a config that generates others."""
    members: list[ReplicaStatus] | None = None
    """The state of each replica."""
    blockers: list[str] | None = None
    """What a rollout waits for."""
    conditions: list[Condition] | None = None
    """The latest observations of its state."""
