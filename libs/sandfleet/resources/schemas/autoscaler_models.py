"""The fields of PoolAutoscaler, which are OpenKruise's but for the demand policy."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field, WithJsonSchema

from sandfleet.messages.base import Model
from sandfleet.resources.schemas.sandbox_models import Condition

MAX_CRON_POLICIES = 20
MAX_REPLICAS = 2**31 - 1

_CountOrPercent = Annotated[
    Annotated[int, Field(ge=0)] | Annotated[str, Field(pattern=r"^(100|[0-9]{1,2})%$")],
    WithJsonSchema({"x-kubernetes-int-or-string": True, "maxLength": 16}),
]


class ScaleTargetRef(Model):
    kind: Literal["SandboxSet"]
    """The kind that is scaled."""
    name: str = Field(min_length=1, max_length=253)
    """The name of a SandboxSet in the same namespace."""
    api_version: str | None = Field(default=None, max_length=253)
    """The API version of that kind."""


class CronPolicy(Model):
    name: str = Field(min_length=1, max_length=253)
    """A name that no other policy in the list has."""
    schedule: str = Field(max_length=256)
    """Five cron fields: minute, hour, day of the month, month and day of the week."""
    time_zone: str | None = Field(default=None, max_length=64)
    """An IANA name, such as Europe/Berlin. By default the service's `--time-zone`."""
    target_replicas: int = Field(ge=0, le=MAX_REPLICAS)
    """The size that each firing sets. Beside a demand policy, it is a floor until the next firing."""


class ScaleUpRules(Model):
    stabilization_window_seconds: int = Field(default=60, ge=60, le=3600)
    """How long a step up waits after any step."""


class ScaleDownRules(Model):
    stabilization_window_seconds: int = Field(default=300, ge=60, le=3600)
    """How long a step down waits after the last step down."""


class CapacityPolicy(Model):
    target_available: _CountOrPercent
    """How many sandboxes should be available: a count, or a percentage of the pool's replicas."""
    tolerance: _CountOrPercent = "10%"
    """How far from the target that may be: a count, or a percentage."""
    scale_up: ScaleUpRules | None = None
    """The pace of growth."""
    scale_down: ScaleDownRules | None = None
    """The pace of shrinking."""


class DemandPolicy(Model):
    target_warm_percent: float = Field(default=95, ge=50, le=99.9)
    """The share of claims that should find a warm sandbox."""
    scale_to_zero_after_seconds: int = Field(default=300, ge=1, le=7 * 86400)
    """For this long after a claim, at least one sandbox stays warm. Then `minReplicas` do."""


class PoolAutoscalerSpec(Model):
    scale_target_ref: ScaleTargetRef
    """The pool to scale."""
    max_replicas: int = Field(ge=1, le=MAX_REPLICAS)
    """The largest size."""
    min_replicas: int = Field(default=0, ge=0, le=MAX_REPLICAS)
    """The smallest size."""
    suspend: bool = False
    """While true, the pool's size is left alone, even outside the bounds."""
    cron_policies: list[CronPolicy] | None = Field(default=None, max_length=MAX_CRON_POLICIES)
    """Sizes to set at certain times."""
    capacity_policy: CapacityPolicy | None = None
    """Keeps a number of sandboxes available. Not together with `demandPolicy`."""
    demand_policy: DemandPolicy | None = None
    """Sizes the pool from its claims, and from the time that its sandboxes take to get ready."""


class CurrentCapacity(Model):
    available: int | None = None
    """How many warm sandboxes are ready to be claimed."""


class AppliedCronPolicy(Model):
    name: str
    """The policy's name."""
    last_schedule_time: datetime | None = None
    """Its latest firing that has been dealt with."""


class PoolAutoscalerStatus(Model):
    observed_generation: int | None = None
    """The `metadata.generation` that this status describes."""
    last_scale_time: datetime | None = None
    """When the autoscaler last changed the pool's size."""
    current_replicas: int | None = None
    """How many warm sandboxes are starting or available."""
    desired_replicas: int | None = None
    """The size that was last decided."""
    suspended: bool | None = None
    """Whether scaling is suspended."""
    current_capacity: CurrentCapacity | None = None
    """The pool's stock."""
    ready_seconds: float | None = None
    """How long the pool's sandboxes take to get ready, as the demand policy has measured it."""
    applied_cron_policies: list[AppliedCronPolicy] | None = None
    """The cron policies that have fired."""
    conditions: list[Condition] | None = None
    """The latest observations of its state."""
