"""The fields of our kinds, from which their CRDs are generated."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import Field, WithJsonSchema

from sandfleet.messages.base import Model

# Schemaless, so that the API server prunes nothing from an embedded Kubernetes object.
Embedded = Annotated[
    dict[str, Any], WithJsonSchema({"type": "object", "x-kubernetes-preserve-unknown-fields": True})
]
IntOrPercent = Annotated[int | str, WithJsonSchema({"x-kubernetes-int-or-string": True})]


class Condition(Model):
    type: str
    status: Literal["True", "False", "Unknown"]
    reason: str
    message: str = ""
    last_transition_time: datetime
    observed_generation: int | None = None


class TemplateRef(Model):
    name: str
    kind: str | None = None
    api_version: str | None = None


class SandboxTemplateSpec(Model):
    template: Embedded | None = None
    """A PodTemplateSpec."""
    volume_claim_templates: list[Embedded] | None = None
    """Accepted, but not acted on."""
    persistent_contents: list[str] | None = None
    """Accepted, but not acted on."""
    runtimes: list[Embedded] | None = None
    """Accepted, but not acted on."""
    pause_strategy: Embedded | None = None
    """Accepted, but not acted on."""


class TemplatedSpec(SandboxTemplateSpec):
    template_ref: TemplateRef | None = None
    """A SandboxTemplate in the same namespace, in place of `template`."""


class SandboxSpec(TemplatedSpec):
    shutdown_time: datetime | None = None
    """The Sandbox is deleted at this time."""
    paused: bool | None = None
    """Accepted, but not acted on."""
    pause_time: datetime | None = None
    """Accepted, but not acted on."""
    upgrade_policy: Embedded | None = None
    """Accepted, but not acted on."""
    lifecycle: Embedded | None = None
    """Accepted, but not acted on."""


class PodInfo(Model):
    pod_ip: str | None = Field(default=None, alias="podIP")
    pod_uid: str | None = Field(default=None, alias="podUID")
    node_name: str | None = None


class SandboxStatus(Model):
    phase: str = "Pending"
    """Pending, Running, Succeeded or Failed. The last two are final."""
    message: str | None = None
    conditions: list[Condition] | None = None
    node_name: str | None = None
    sandbox_ip: str | None = None
    pod_info: PodInfo | None = None


class Budget(Model):
    max_unavailable: IntOrPercent | None = None
    """A count above 0, or a percentage of `replicas`, rounded up."""


class SandboxSetSpec(TemplatedSpec):
    replicas: int = Field(ge=0, le=2**31 - 1, json_schema_extra={"format": "int32"})
    """How many unclaimed sandboxes to keep."""
    scale_strategy: Budget | None = None
    """How many members may be starting at once. No limit by default."""
    update_strategy: Budget | None = None
    """How far a template change may take the stock below `replicas`. 20% by default."""


class SandboxSetStatus(Model):
    observed_generation: int | None = None
    replicas: int | None = None
    """Members that are starting or available."""
    available_replicas: int | None = None
    updated_replicas: int | None = None
    updated_available_replicas: int | None = None
    update_revision: str | None = None
    selector: str | None = None
    conditions: list[Condition] | None = None


_NOT_ACTED_ON = (
    "volumeClaimTemplates",
    "persistentContents",
    "runtimes",
    "pauseStrategy",
    "paused",
    "pauseTime",
    "upgradePolicy",
    "lifecycle",
)


def ignored_fields(spec: dict[str, Any]) -> tuple[str, ...]:
    """The fields of OpenKruise Agents that this spec sets and Sandfleet does not act on."""
    return tuple(f"spec.{name}" for name in _NOT_ACTED_ON if spec.get(name))
