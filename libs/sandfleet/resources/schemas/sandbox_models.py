"""The fields of our kinds, from which their CRDs are generated."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import Field, WithJsonSchema

from sandfleet.messages.base import Model
from sandfleet.messages.requests import MAX_LIFETIME_SECONDS, MAX_WAIT_SECONDS
from sandfleet.messages.subjects import IDENTIFIER_PATTERN

MAX_CLAIM_REPLICAS = 10_000
AGENT_RUNTIME = "agent-runtime"
NAMESPACE_PATTERN = r"^[a-z0-9*-]{1,63}$"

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


class AgentSpec(Model):
    container: str | None = Field(default=None, max_length=63)
    """The one that runs the agent. By default the first."""
    disk_only_pause: bool | None = None
    """Lets the E2B API pause a sandbox, although that keeps only its volumes."""


class RuntimeRef(Model):
    name: str | None = None


class PauseStrategy(Model):
    type: str | None = None
    """Stop. Any other is refused."""


class SandboxTemplateSpec(Model):
    template: Embedded | None = None
    """A PodTemplateSpec."""
    volume_claim_templates: list[Embedded] | None = None
    """Each gives a sandbox a PersistentVolumeClaim, and its Pod a volume of the template's name."""
    agent: AgentSpec | None = None
    """Says that the template runs Sandfleet's agent, which each claim then initialises."""
    persistent_contents: list[str] | None = None
    """Refused: a pause keeps only volumes."""
    runtimes: list[RuntimeRef] | None = Field(default=None, max_length=16)
    """The name agent-runtime injects the agent into an image that lacks it. Any other is refused."""
    pause_strategy: PauseStrategy | None = None


class TemplatedSpec(SandboxTemplateSpec):
    template_ref: TemplateRef | None = None
    """A SandboxTemplate in the same namespace, in place of `template`."""


class SandboxSpec(TemplatedSpec):
    shutdown_time: datetime | None = None
    """The Sandbox is deleted at this time."""
    paused: bool | None = None
    """While true, it has no Pod and keeps its volumes."""
    pause_time: datetime | None = None
    """At this time `paused` is set, and this field cleared."""
    upgrade_policy: Embedded | None = None
    """Refused."""
    lifecycle: Embedded | None = None
    """Refused."""


class PodInfo(Model):
    pod_ip: str | None = Field(default=None, alias="podIP")
    pod_uid: str | None = Field(default=None, alias="podUID")
    node_name: str | None = None
    images: list[str] | None = None
    """What the Pod's containers have been told to run. Ready speaks of these."""


class SandboxStatus(Model):
    phase: str = "Pending"
    """Pending, Running, Paused, Resuming, Succeeded or Failed. The last two are final."""
    message: str | None = None
    conditions: list[Condition] | None = None
    node_name: str | None = None
    sandbox_ip: str | None = None
    pod_info: PodInfo | None = None


class Budget(Model):
    max_unavailable: IntOrPercent | None = None
    """A count above 0, or a percentage of `replicas`, rounded up."""


class ClaimDefaults(Model):
    lifetime_seconds: float | None = Field(default=None, ge=1, le=MAX_LIFETIME_SECONDS)
    pause_on_expiry: bool | None = None
    accept_data_loss: bool | None = None
    create_on_no_stock: bool | None = None
    speculate: bool | None = None
    wait: bool | None = None
    wait_ready_timeout_seconds: float | None = Field(default=None, ge=1, le=MAX_WAIT_SECONDS)
    reserve_failed_sandbox: bool | None = None


class SandboxSetSpec(TemplatedSpec):
    replicas: int = Field(ge=0, le=2**31 - 1, json_schema_extra={"format": "int32"})
    """How many unclaimed sandboxes to keep."""
    scale_strategy: Budget | None = None
    """How many members may be starting at once. No limit by default."""
    update_strategy: Budget | None = None
    """How far a template change may take the stock below `replicas`. 20% by default."""
    allowed_images: list[Annotated[str, Field(max_length=512)]] | None = Field(default=None, max_length=256)
    """Images that a claim may ask for besides the template's. * stands for any text without a /."""
    allowed_volumes: list[Annotated[str, Field(max_length=253)]] | None = Field(default=None, max_length=256)
    """PersistentVolumes that a claim may have the agent mount. * stands for any text."""
    claim_defaults: ClaimDefaults | None = None
    """For the options that a claim leaves out."""


class SandboxSetStatus(Model):
    observed_generation: int | None = None
    replicas: int | None = None
    """Members that are starting or available."""
    available_replicas: int | None = None
    updated_replicas: int | None = None
    updated_available_replicas: int | None = None
    update_revision: str | None = None
    current_revision: str | None = None
    """The last good revision. Refills come from it while `updateRevision` is on trial or stuck."""
    current_template: str | None = None
    """That revision's template, as JSON."""
    selector: str | None = None
    conditions: list[Condition] | None = None


class InplaceUpdate(Model):
    image: str | None = None
    """For the first container. The pool must allow it."""
    timeout: str | None = None
    """The older name of `waitReadyTimeout`."""
    resources: Embedded | None = None
    """Refused."""


class SandboxClaimSpec(Model):
    template_name: str = Field(max_length=253)
    """The name of a SandboxSet in the same namespace."""
    replicas: int = Field(default=1, ge=1, le=MAX_CLAIM_REPLICAS)
    claim_timeout: str = "1m"
    """How long to try. What has been claimed by then is kept."""
    ttl_after_completed: str = "60m"
    """When this object, but none of its sandboxes, is deleted. A negative duration keeps it."""
    shutdown_time: datetime | None = None
    """When the sandboxes go. By default after the pool's default lifetime, else at the owner's limit."""
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None
    inplace_update: InplaceUpdate | None = None
    create_on_no_stock: bool | None = None
    """By default the pool's default, else true."""
    reserve_failed_sandbox: bool | None = None
    wait_ready_timeout: str | None = None
    env_vars: dict[str, str] | None = None
    """For every command that a sandbox's agent runs."""
    skip_init_runtime: bool | None = None
    """Leave the agent uninitialised, so that it never runs a command."""
    runtimes: list[RuntimeRef] | None = Field(default=None, max_length=16)
    """The name agent-runtime asks for a pool that runs the agent. Any other is refused."""
    dynamic_volumes_mount: list[Embedded] | None = None
    """Each has a pvName, a mountPath and perhaps readOnly."""


class SandboxClaimStatus(Model):
    observed_generation: int | None = None
    phase: str | None = None
    """Claiming, then Completed."""
    message: str | None = None
    owner: str | None = None
    """Who holds the sandboxes."""
    claimed_replicas: int | None = None
    claim_start_time: datetime | None = None
    completion_time: datetime | None = None
    conditions: list[Condition] | None = None


class SandboxOwnerSpec(Model):
    """A field that is left out follows the claimer's default policy."""

    owner: str | None = Field(default=None, pattern=IDENTIFIER_PATTERN)
    """By default the object's name. For an owner with capitals or _, which a name cannot have."""
    namespaces: list[Annotated[str, Field(pattern=NAMESPACE_PATTERN)]] | None = Field(
        default=None, max_length=256
    )
    """Whose pools it may claim from. * stands for any text."""
    max_sandboxes: int | None = Field(default=None, ge=0, le=2**31 - 1)
    """How many it may hold at once, paused ones included."""
    fallback_max_sandboxes: int | None = Field(default=None, ge=0, le=2**31 - 1)
    """The same, for when neither maxSandboxes nor the default policy sets a limit."""
    revoked: bool | None = None
    """It may not claim, and nobody can reach its sandboxes, which stay."""
    revocations: dict[str, Annotated[str, Field(pattern=r"^[0-9a-f]{1,32}$")]] | None = None
    """By namespace, or * for all. A new value, in hex, gives the sandboxes that it holds there new tokens."""
    max_lifetime_seconds: int | None = Field(default=None, ge=1, le=MAX_LIFETIME_SECONDS)
    """How long after its claim a sandbox is deleted at the latest, however it is extended or paused."""
