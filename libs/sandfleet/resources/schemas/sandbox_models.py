"""The fields of our kinds, from which their CRDs are generated."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, WithJsonSchema

from sandfleet.messages.base import Model
from sandfleet.messages.network import NetworkRules
from sandfleet.messages.requests import (
    MAX_LIFETIME_SECONDS,
    MAX_RETENTION_SECONDS,
    MAX_VARIABLES,
    MAX_WAIT_SECONDS,
    PauseModeName,
)
from sandfleet.messages.subjects import IDENTIFIER_PATTERN
from sandfleet.resources.names import NAMESPACE_PATTERN
from sandfleet.resources.schemas.template_models import TemplatePolicy

MAX_CLAIM_REPLICAS = 10_000
AGENT_RUNTIME = "agent-runtime"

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
    criu: bool | None = None
    """A pause that keeps memory saves the processes with CRIU, and frees the Pod."""
    disk_only_pause: bool | None = None
    """Has no effect: every sandbox with the agent can be paused."""


class FirewallSpec(Model):
    model_config = ConfigDict(extra="forbid")

    defaults: NetworkRules | None = None
    """The rules of a warm sandbox, and of one whose claim gives none. They cannot set headers."""


class RuntimeRef(Model):
    name: str | None = None
    """The runtime's name: agent-runtime."""


class PauseStrategy(Model):
    type: str | None = None
    """Only Stop is accepted. `persistentContents` says what a pause keeps."""


class Preparation(Model):
    snapshot: str | None = Field(default=None, pattern=r"^snap-[a-z2-7]{20}$")
    """The id of a snapshot whose files each sandbox gets first. Its owner must be the pool's `owner`."""
    user: str | None = Field(default=None, max_length=256)
    """The default user. By default `user`, which an agent that is root makes if the image lacks it."""
    workdir: str | None = Field(default=None, max_length=4095)
    """The default working folder. By default the user's home."""
    env: dict[str, str] | None = Field(default=None, max_length=MAX_VARIABLES)
    """Variables for every command. A claim's `envVars` add to them."""
    start_command: str | None = None
    """Starts in the background once the files are in place, and again wherever processes were lost."""
    ready_command: str | None = None
    """Is tried until it exits with 0. Only then is the sandbox ready."""
    ready_timeout_seconds: int | None = Field(default=None, ge=1, le=3600)
    """How long `readyCommand` is tried. By default 600."""


class SandboxTemplateSpec(Model):
    template: Embedded | None = None
    """The template of each sandbox's Pod, as a Kubernetes PodTemplateSpec."""
    volume_claim_templates: list[Embedded] | None = None
    """Templates of each sandbox's PersistentVolumeClaims. The Pod gets a volume named after each."""
    agent: AgentSpec | None = None
    """Says that the template runs Sandfleet's agent, which each claim then initialises."""
    firewall: FirewallSpec | None = None
    """Adds the firewall, a sidecar that enforces the rules for what leaves each sandbox."""
    persistent_contents: list[Annotated[str, Field(max_length=63)]] | None = Field(
        default=None, max_length=16
    )
    """What a pause keeps: `filesystem`, or also `memory`. It needs the agent. Not in a SandboxTemplate."""
    runtimes: list[RuntimeRef] | None = Field(default=None, max_length=16)
    """Runtimes to inject. Only agent-runtime is supported, which adds the agent to any image."""
    pause_strategy: PauseStrategy | None = None
    """How a sandbox is paused."""
    preparation: Preparation | None = None
    """What is done in each sandbox before it is ready, and its commands' defaults. It needs the agent."""


class TemplatedSpec(SandboxTemplateSpec):
    """A spec that holds a template, or refers to one."""

    template_ref: TemplateRef | None = None
    """A SandboxTemplate in the same namespace, in place of `template`."""


class SandboxSpec(TemplatedSpec):
    shutdown_time: datetime | None = None
    """The Sandbox is deleted at this time."""
    paused: bool | None = None
    """While true, the sandbox is paused."""
    pause_time: datetime | None = None
    """At this time `paused` is set, and this field cleared."""
    upgrade_policy: Embedded | None = None
    """A field of OpenKruise that Sandfleet refuses."""
    lifecycle: Embedded | None = None
    """A field of OpenKruise that Sandfleet refuses."""


class PodInfo(Model):
    pod_ip: str | None = Field(default=None, alias="podIP")
    """The Pod's address."""
    pod_uid: str | None = Field(default=None, alias="podUID")
    """The Pod's UID."""
    node_name: str | None = None
    """The Pod's node."""
    images: list[str] | None = None
    """The images in the Pod's spec, to which the Ready condition refers."""
    restarts: int | None = None
    """How often the agent's container, or else the first, has restarted in this Pod."""
    restarted_at: datetime | None = None
    """When it last did."""


class Boundary(Model):
    blocked: list[str] | None = None
    """Ranges that are closed, whatever else allows them."""
    allowed: list[str] | None = None
    """Ranges that are open besides the IPv4 internet."""


class FirewallStatus(Model):
    boundary: Boundary | None = None
    """The administrator's ranges, which no rule can widen."""
    pod_ip: str | None = Field(default=None, alias="podIP")
    """The address of the Pod. It is shown before the Pod runs, since the firewall waits for its rules."""
    pod_uid: str | None = Field(default=None, alias="podUID")
    """That Pod's UID."""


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
    pod_name: str | None = None
    """The name of its Pod, if a resume gave it a warm one. Otherwise the Pod has the Sandbox's name."""
    pod_info: PodInfo | None = None
    """The sandbox's current Pod."""
    firewall: FirewallStatus | None = None
    """Where its firewall is, and the ranges that it enforces."""
    pause_mode: str | None = None
    """While it is paused, what that has kept: memory, files or volumes."""
    paused_at: datetime | None = None
    """When the present pause began."""
    saved_at: datetime | None = None
    """When a pause last saved its files."""


class Budget(Model):
    """A limit on how many of a pool's warm sandboxes may be unavailable at once."""

    max_unavailable: IntOrPercent | None = None
    """A count above 0, or a percentage of `replicas`, rounded up."""


class ClaimDefaults(Model):
    lifetime_seconds: float | None = Field(default=None, ge=1, le=MAX_LIFETIME_SECONDS)
    """How long a claimed sandbox lives."""
    pause_on_expiry: bool | None = None
    """Pause a sandbox when its lifetime ends, instead of deleting it."""
    pause_mode: PauseModeName | None = None
    """What a pause keeps, unless it names a mode itself."""
    paused_retention_seconds: float | None = Field(default=None, ge=1, le=MAX_RETENTION_SECONDS)
    """How long a sandbox is kept after each pause."""
    accept_data_loss: bool | None = None
    """Allow pauseOnExpiry where a pause keeps only volumes, and the pool has none."""
    auto_resume: bool | None = None
    """Resume a paused sandbox when a request for it reaches the gateway."""
    pause_when_idle_seconds: float | None = Field(default=None, ge=0, le=MAX_LIFETIME_SECONDS)
    """Pause a sandbox after this long without a request or a running command. It needs the agent."""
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
    owner: str | None = Field(default=None, pattern=IDENTIFIER_PATTERN)
    """Only this owner may claim from the pool, or see it. By default all who may use its namespace."""
    scale_strategy: Budget | None = None
    """How many warm sandboxes may be starting at once. By default any number."""
    update_strategy: Budget | None = None
    """How far a template change may take the stock below `replicas`. By default 20%."""
    allowed_images: list[Annotated[str, Field(max_length=512)]] | None = Field(default=None, max_length=256)
    """Images that a claim may ask for besides the template's. * stands for any text without a /."""
    allowed_volumes: list[Annotated[str, Field(max_length=253)]] | None = Field(default=None, max_length=256)
    """PersistentVolumes that a claim may have the agent mount. * stands for any text."""
    claim_defaults: ClaimDefaults | None = None
    """Defaults for the options that a claim leaves out."""


class SandboxSetStatus(Model):
    observed_generation: int | None = None
    """The `metadata.generation` that this status describes."""
    replicas: int | None = None
    """How many warm sandboxes are starting or available."""
    available_replicas: int | None = None
    """How many warm sandboxes are ready to be claimed."""
    stuck_replicas: int | None = None
    """While demand is announced: how many of `replicas` wait for capacity, or fail to start."""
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
    """The first container's new image, which the pool must allow."""
    timeout: str | None = None
    """The older name of `waitReadyTimeout`."""
    resources: Embedded | None = None
    """A field of OpenKruise that Sandfleet refuses."""


class SandboxClaimSpec(Model):
    template_name: str | None = Field(default=None, max_length=253)
    """The name of a SandboxSet in the same namespace. Required without a template or a snapshot."""
    template: str | None = Field(default=None, max_length=256)
    """A built template, as name, name:tag or name:buildID. Its owner must be `ns-<namespace>`."""
    snapshot: str | None = Field(default=None, max_length=128)
    """The id or name of a snapshot whose files each sandbox gets. Its owner must be `ns-<namespace>`."""
    replicas: int = Field(default=1, ge=1, le=MAX_CLAIM_REPLICAS)
    """How many sandboxes to claim."""
    claim_timeout: str = "1m"
    """How long to keep claiming. The sandboxes claimed by then are kept."""
    ttl_after_completed: str = "60m"
    """How long after completion this object, but no sandbox, is deleted. A negative duration means never."""
    shutdown_time: datetime | None = None
    """When the sandboxes end. By default after the pool's default lifetime, else at the owner's limit."""
    batch: str | None = Field(default=None, max_length=63)
    """The name of a batch, whose report then has a row for each replica."""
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
    """Environment variables for every command that a sandbox's agent runs."""
    skip_init_runtime: bool | None = None
    """Leave the agent uninitialised, so that it never runs a command."""
    pause_mode: PauseModeName | None = None
    """What each sandbox's pauses keep."""
    paused_retention_seconds: float | None = Field(default=None, ge=1, le=MAX_RETENTION_SECONDS)
    """How long a sandbox is kept after each pause."""
    auto_resume: bool | None = None
    """Resume a paused sandbox when a request for it reaches the gateway."""
    pause_when_idle_seconds: float | None = Field(default=None, ge=0, le=MAX_LIFETIME_SECONDS)
    """Pause a sandbox after this long without a request or a running command. It needs the agent."""
    previews: str | None = None
    """`private` opens each sandbox's ports to its preview token, and `public` to anybody."""
    expose_localhost_ports: bool | None = None
    """Whether the gateway reaches servers that listen only on loopback. By default true, with the agent."""
    mask_request_host: str | None = None
    """The Host that a sandbox's servers are sent. `${PORT}` stands for the port."""
    https_ports: list[int] | None = None
    """The ports that speak TLS. Their certificates are not checked."""
    network: NetworkRules | None = None
    """What each sandbox may reach. These replace its snapshot's rules and its pool's defaults."""
    runtimes: list[RuntimeRef] | None = Field(default=None, max_length=16)
    """Runtimes that the pool must have. Only agent-runtime, the agent, is supported."""
    dynamic_volumes_mount: list[Embedded] | None = None
    """PersistentVolumes to mount, each with pvName, mountPath and optionally readOnly."""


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
    """The owner's name, needed if it has capitals or _. By default the object's name."""
    namespaces: list[Annotated[str, Field(pattern=NAMESPACE_PATTERN)]] | None = Field(
        default=None, max_length=256
    )
    """The namespaces whose pools the owner may claim from. * stands for any text."""
    max_sandboxes: int | None = Field(default=None, ge=0, le=2**31 - 1)
    """How many sandboxes the owner may hold at once, paused ones included."""
    fallback_max_sandboxes: int | None = Field(default=None, ge=0, le=2**31 - 1)
    """The limit on sandboxes if neither `maxSandboxes` nor the default policy sets one."""
    max_snapshots: int | None = Field(default=None, ge=0, le=2**31 - 1)
    """How many snapshots the owner may keep. By default the snapshot keeper's limit, which is 100."""
    max_snapshot_bytes: int | None = Field(default=None, ge=0, le=2**53 - 1)
    """How large its snapshots may be in all, compressed. By default the keeper's limit, which is 20 GiB."""
    max_warm_sandboxes: int | None = Field(default=None, ge=0, le=2**31 - 1)
    """How many warm sandboxes the owner's pools may have in all. By default the pool autoscaler's limit."""
    templates: TemplatePolicy | None = None
    """What the owner's templates may be."""
    revoked: bool | None = None
    """Shuts the owner out: it may not claim, and its sandboxes stay but cannot be reached."""
    revocations: dict[str, Annotated[str, Field(pattern=r"^[0-9a-f]{1,32}$")]] | None = None
    """A hex value for each namespace, or * for all. Changing one replaces the owner's tokens there."""
    max_lifetime_seconds: int | None = Field(default=None, ge=1, le=MAX_LIFETIME_SECONDS)
    """How long after its claim a sandbox is deleted at the latest, however it is extended or paused."""
