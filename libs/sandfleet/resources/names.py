"""Our resources, labels and annotations. Those of other systems keep their names."""

from sandfleet.kube import Resource

SYSTEM_NAMESPACE = "sandfleet-system"

GROUP = "agents.kruise.io"
SANDBOXES = Resource(GROUP, "v1alpha1", "sandboxes")
SANDBOX_SETS = Resource(GROUP, "v1alpha1", "sandboxsets")
SANDBOX_TEMPLATES = Resource(GROUP, "v1alpha1", "sandboxtemplates")
SANDBOX_CLAIMS = Resource(GROUP, "v1alpha1", "sandboxclaims")
CHECKPOINTS = Resource(GROUP, "v1alpha1", "checkpoints")
POOL_AUTOSCALERS = Resource(GROUP, "v1alpha1", "poolautoscalers")
TRAFFIC_POLICIES = Resource(GROUP, "v1alpha1", "trafficpolicies")
GLOBAL_TRAFFIC_POLICIES = Resource(GROUP, "v1alpha1", "globaltrafficpolicies")
ANNOUNCEMENTS = Resource("sandfleet.io", "v1alpha1", "announcements")
SANDBOX_OWNERS = Resource("sandfleet.io", "v1alpha1", "sandboxowners")
SECRET_SETS = Resource("sandfleet.io", "v1alpha1", "secretsets")
TEMPLATES = Resource("sandfleet.io", "v1alpha1", "templates")
TEMPLATE_BUILDS = Resource("sandfleet.io", "v1alpha1", "templatebuilds")

CLUSTER_GROUP = "cluster.clusterpedia.io"
PEDIA_CLUSTERS = Resource(CLUSTER_GROUP, "v1alpha2", "pediaclusters")
SYNC_RESOURCES = Resource(CLUSTER_GROUP, "v1alpha2", "clustersyncresources")
CLUSTER_FINALIZER = "clusterpedia.io/cluster-synchro-controller"
FUZZY_NAME_LABEL = "internalstorage.clusterpedia.io/fuzzy-name"
MAX_CLUSTER_NAME_CHARS = 63
NAMESPACE_PATTERN = r"^[a-z0-9*-]{1,63}$"
SHARDING_NAME_PATTERN = r"^([a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?)?$"

OFFLOADINGS = Resource("offloading.liqo.io", "v1beta1", "namespaceoffloadings")
SHARDING_CONFIGS = Resource("ctrlmesh.kusionstack.io", "v1alpha1", "shardingconfigs")

POOL_LABEL = f"{GROUP}/sandbox-pool"
TEMPLATE_LABEL = f"{GROUP}/sandbox-template"
CLAIMED_LABEL = f"{GROUP}/sandbox-claimed"
REVISION_LABEL = f"{GROUP}/template-hash"
CLAIM_NAME_LABEL = f"{GROUP}/claim-name"
RESERVED_LABEL = f"{GROUP}/reserved-failed-sandbox"
BATCH_LABEL = "sandfleet.io/batch"
OWNER_LABEL = "sandfleet.io/owner"
CLAIM_LABEL = "sandfleet.io/claim"
SANDBOX_ID_LABEL = "sandfleet.io/sandbox-id"
# On a TemplateBuild: the name of its Template object.
BUILD_OF_LABEL = "sandfleet.io/build-of"
# With the value baseline, on a namespace: that Pod Security level, with an exception for the firewall.
BASELINE_LABEL = "sandfleet.io/pod-security"
# On the pools and Secrets that the template builder makes, and removes once nothing refers to them.
BUILT_LABEL = "sandfleet.io/for-templates"
MANAGED_BY_LABEL = "app.kubernetes.io/managed-by"
MANAGER = "sandfleet"
CONNECTOR_SERVER_SECRET = "sandfleet-connector-server"
# On what the chart deploys.
APP_LABEL = "app.kubernetes.io/name"
COMPONENT_LABEL = "app.kubernetes.io/component"

LOCK_ANNOTATION = f"{GROUP}/lock"
OWNER_ANNOTATION = f"{GROUP}/owner"
CLAIMED_AT_ANNOTATION = f"{GROUP}/claim-timestamp"
# On a Sandbox in a member: the hub's namespace that its own mirrors.
HOME_ANNOTATION = "sandfleet.io/home-namespace"
# On a pool's copy that only waits for its claimed sandboxes to end.
WITHDRAWN_ANNOTATION = "sandfleet.io/withdrawn"
# On a pool: its size in members, such as "edge-1=20,*=5".
REPLICAS_ANNOTATION = "sandfleet.io/replicas"
# On a reflected object: its source's kind, namespace, name and UID, joined by slashes.
SOURCE_ANNOTATION = "sandfleet.io/source"
# On a Sandbox that is locked but not yet handed out: when its claim gives up on it.
READY_BY_ANNOTATION = "sandfleet.io/ready-by"
# On a Sandbox that pauses on expiry: how long it runs after each resume.
RUN_SECONDS_ANNOTATION = "sandfleet.io/run-seconds"
# On a claimed Sandbox: when its owner last changed its pauseTime or shutdownTime.
TIMED_AT_ANNOTATION = "sandfleet.io/timed-at"
# On a paused Sandbox: the shutdownTime that the pause has set, and the one that a resume goes back to.
KEPT_UNTIL_ANNOTATION = "sandfleet.io/kept-until"
RUN_ENDS_AT_ANNOTATION = "sandfleet.io/run-ends-at"
# Who has acted on a Sandbox or a SecretSet lately, signed by a claimer.
AUDIT_ANNOTATION = "sandfleet.io/audit"
# When the pod keeper last paused it because its time had come.
TIMED_PAUSE_ANNOTATION = "sandfleet.io/timed-pause"
# The retention that a timed pause has asked for.
KEEP_SECONDS_ANNOTATION = "sandfleet.io/keep-seconds"
SCHEDULED_MODE_ANNOTATION = "sandfleet.io/scheduled-pause-mode"
# On a Sandbox: the mode and the retention, in seconds, of each pause that names none.
PAUSE_MODE_ANNOTATION = "sandfleet.io/pause-mode"
RETENTION_ANNOTATION = "sandfleet.io/paused-retention"
# On a Sandbox: "true" if traffic resumes it, and after how long without any it pauses.
AUTO_RESUME_ANNOTATION = "sandfleet.io/auto-resume"
IDLE_SECONDS_ANNOTATION = "sandfleet.io/pause-when-idle-seconds"
# On a Sandbox, in JSON: its present pause, the Checkpoint with its files, and what it has lost.
PAUSE_ANNOTATION = "sandfleet.io/pause"
SAVED_STATE_ANNOTATION = "sandfleet.io/saved-state"
LOSS_ANNOTATION = "sandfleet.io/lost"
# On a Sandbox whose pause was undone: that pause's id, an error's code and its message, with colons between.
PAUSE_FAILED_ANNOTATION = "sandfleet.io/pause-failed"
# How often in a row outages have moved a deadline, and to when.
POSTPONED_ANNOTATION = "sandfleet.io/postponed"
# On a Sandbox: "pause" lets it pause without volumes, and "resume" lets it resume once with empty ones.
# On an offloaded volume claim: "true" lets a lost copy be replaced once by an empty one.
ACCEPT_LOSS_ANNOTATION = "sandfleet.io/accept-data-loss"
# On a Sandbox that went back to being paused: a reason, a colon and a message.
RESUME_FAILED_ANNOTATION = "sandfleet.io/resume-failed"
# On a warm Sandbox that gives its Pod to one that resumes: that Sandbox's name and UID, joined by a slash.
RECIPIENT_ANNOTATION = "sandfleet.io/pod-recipient"
# On a Sandbox whose image has been changed: the one to which it may always go back.
FIRST_IMAGE_ANNOTATION = "sandfleet.io/first-image"
# On a Sandbox: what its claim asked of the agent, less the values of its variables.
AGENT_SETUP_ANNOTATION = "sandfleet.io/agent-setup"
# On a Sandbox: the id of the snapshot that its claim restores, and for a fork the id of the source.
SNAPSHOT_ANNOTATION = "sandfleet.io/snapshot"
FORKED_FROM_ANNOTATION = "sandfleet.io/forked-from"
# On a Sandbox, in JSON: how its preparation ended, and in which start of its container.
PREPARED_ANNOTATION = "sandfleet.io/prepared"
# On a Sandbox: the built template that it is of, as its name and the build's id with a colon between.
BUILT_FROM_ANNOTATION = "sandfleet.io/built-from"
# On a Sandbox, in JSON: its owner's network rules. They hold placeholders, and never a secret.
NETWORK_ANNOTATION = "sandfleet.io/network"
# On a Sandbox: a digest of each of the last requests that have set those rules, with spaces between.
NETWORK_UPDATES_ANNOTATION = "sandfleet.io/network-updates"
PREVIEWS_ANNOTATION = "sandfleet.io/previews"
LOCALHOST_ANNOTATION = "sandfleet.io/expose-localhost-ports"
MASK_HOST_ANNOTATION = "sandfleet.io/mask-request-host"
HTTPS_PORTS_ANNOTATION = "sandfleet.io/https-ports"
# On a Sandbox: the last of its owner's revocations that it has had, or that came before its claim.
REVOCATION_ANNOTATION = "sandfleet.io/revocation"
# On a Sandbox whose first tokens were revoked: what its present ones are derived from.
TOKEN_GENERATION_ANNOTATION = "sandfleet.io/token-generation"
# On a PersistentVolume: the namespaces whose claims may have an agent mount it, such as "team-a,lab-*".
MOUNTABLE_IN_ANNOTATION = "sandfleet.io/mountable-in"
# On a Pod: what of its Sandbox's template it has been given.
APPLIED_ANNOTATION = "sandfleet.io/applied"
# On a Sandbox or a TemplateBuild: the trace of the request that it is carrying out.
TRACE_ANNOTATION = "sandfleet.io/trace"
# In these, kubectl and kapp repeat the whole object, secrets and all, and OpenShift a Secret's token.
REPEATING_ANNOTATIONS = (
    "kubectl.kubernetes.io/last-applied-configuration",
    "kapp.k14s.io/original",
    "openshift.io/token-secret.value",
)


def pods_of(*components: str) -> str:
    """A selector for these services' pods and workloads, as the chart labels them."""
    return f"{APP_LABEL}={MANAGER},{COMPONENT_LABEL} in ({','.join(components)})"
