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
    """What the condition is about, such as Ready."""
    status: Literal["True", "False", "Unknown"]
    """Whether the condition holds."""
    reason: str
    """The cause, as one word for programs."""
    message: str = ""
    """The details, for people."""
    last_transition_time: datetime
    """When `status` last changed."""
    observed_generation: int | None = None
    """The `metadata.generation` that the condition describes."""


class TemplateRef(Model):
    name: str
    """The SandboxTemplate's name."""
    kind: str | None = None
    """The kind that is referred to: SandboxTemplate."""
    api_version: str | None = None
    """The API version of that kind."""


class AgentSpec(Model):
    container: str | None = Field(default=None, max_length=63)
    """The container that runs the agent. By default the first."""
    disk_only_pause: bool | None = None
    """Lets the E2B API pause a sandbox, although that keeps only its volumes."""


class RuntimeRef(Model):
    name: str | None = None
    """The runtime's name: agent-runtime."""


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
    """How a sandbox is paused."""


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
    """The Pod's address."""
    pod_uid: str | None = Field(default=None, alias="podUID")
    """The Pod's UID."""
    node_name: str | None = None
    """The Pod's node."""
    images: list[str] | None = None
    """What the Pod's containers have been told to run. Ready speaks of these."""


class SandboxStatus(Model):
    phase: str = "Pending"
    """Pending, Running, Paused, Resuming, Succeeded or Failed. The last two are final."""
    message: str | None = None
    """Why the sandbox is not ready, or has ended."""
    conditions: list[Condition] | None = None
    """The latest observations of its state."""
    node_name: str | None = None
    """The node that runs the sandbox."""
    sandbox_ip: str | None = None
    """The sandbox's address."""
    pod_info: PodInfo | None = None
    """The sandbox's current Pod."""


class Budget(Model):
    max_unavailable: IntOrPercent | None = None
    """A count above 0, or a percentage of `replicas`, rounded up."""


class ClaimDefaults(Model):
    lifetime_seconds: float | None = Field(default=None, ge=1, le=MAX_LIFETIME_SECONDS)
    """How long a claimed sandbox lives."""
    pause_on_expiry: bool | None = None
    """Pause a sandbox when its lifetime ends, instead of deleting it."""
    accept_data_loss: bool | None = None
    """Allow pauseOnExpiry without volumes, which keeps no file."""
    create_on_no_stock: bool | None = None
    """Start a new sandbox if the pool is empty."""
    speculate: bool | None = None
    """Take a sandbox that is still starting if the pool is empty."""
    wait: bool | None = None
    """Wait for a refill if the pool is empty."""
    wait_ready_timeout_seconds: float | None = Field(default=None, ge=1, le=MAX_WAIT_SECONDS)
    """How long each sandbox may take to get ready."""
    reserve_failed_sandbox: bool | None = None
    """Keep a sandbox that does not get ready, and try no other."""


class SandboxSetSpec(TemplatedSpec):
    replicas: int = Field(ge=0, le=2**31 - 1, json_schema_extra={"format": "int32"})
    """How many unclaimed sandboxes to keep."""
    scale_strategy: Budget | None = None
    """How many warm sandboxes may be starting at once. By default any number."""
    update_strategy: Budget | None = None
    """How far a template change may take the stock below `replicas`. By default 20%."""
    allowed_images: list[Annotated[str, Field(max_length=512)]] | None = Field(default=None, max_length=256)
    """Images that a claim may ask for besides the template's. * stands for any text without a /."""
    allowed_volumes: list[Annotated[str, Field(max_length=253)]] | None = Field(default=None, max_length=256)
    """PersistentVolumes that a claim may have the agent mount. * stands for any text."""
    claim_defaults: ClaimDefaults | None = None
    """For the options that a claim leaves out."""


class SandboxSetStatus(Model):
    observed_generation: int | None = None
    """The `metadata.generation` that this status describes."""
    replicas: int | None = None
    """How many warm sandboxes are starting or available."""
    available_replicas: int | None = None
    """How many warm sandboxes are ready to be claimed."""
    updated_replicas: int | None = None
    """How many of `replicas` are of `updateRevision`."""
    updated_available_replicas: int | None = None
    """How many of `availableReplicas` are of `updateRevision`."""
    update_revision: str | None = None
    """The revision of the template in the spec."""
    current_revision: str | None = None
    """The last good revision. Refills come from it while `updateRevision` is on trial or stuck."""
    current_template: str | None = None
    """That revision's template, as JSON."""
    selector: str | None = None
    """The label selector of the pool's unclaimed sandboxes."""
    conditions: list[Condition] | None = None
    """The latest observations of its state."""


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
    """How many sandboxes to claim."""
    claim_timeout: str = "1m"
    """How long to try. What has been claimed by then is kept."""
    ttl_after_completed: str = "60m"
    """When this object, but none of its sandboxes, is deleted. A negative duration keeps it."""
    shutdown_time: datetime | None = None
    """When the sandboxes go. By default after the pool's default lifetime, else at the owner's limit."""
    labels: dict[str, str] | None = None
    """Labels to put on each Sandbox."""
    annotations: dict[str, str] | None = None
    """Annotations to put on each Sandbox."""
    inplace_update: InplaceUpdate | None = None
    """A change to make to each sandbox as it is claimed."""
    create_on_no_stock: bool | None = None
    """Start new sandboxes if the pool is empty. By default the pool's default, else true."""
    reserve_failed_sandbox: bool | None = None
    """Keep a sandbox that does not get ready, and try no other."""
    wait_ready_timeout: str | None = None
    """How long each sandbox may take to get ready. By default half the time left, at least 30s."""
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
    """The `metadata.generation` that this status describes."""
    phase: str | None = None
    """Claiming, then Completed."""
    message: str | None = None
    """The progress, or the cause of a failure."""
    owner: str | None = None
    """Who holds the sandboxes."""
    claimed_replicas: int | None = None
    """How many sandboxes have been claimed."""
    claim_start_time: datetime | None = None
    """When claiming began."""
    completion_time: datetime | None = None
    """When claiming ended."""
    conditions: list[Condition] | None = None
    """The latest observations of its state."""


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
