"""The resources, labels and annotations of sandboxes. Those under agents.kruise.io are OpenKruise Agents'."""

from sandfleet.kube import Resource

SYSTEM_NAMESPACE = "sandfleet-system"

GROUP = "agents.kruise.io"
SANDBOXES = Resource(GROUP, "v1alpha1", "sandboxes")
SANDBOX_SETS = Resource(GROUP, "v1alpha1", "sandboxsets")
SANDBOX_TEMPLATES = Resource(GROUP, "v1alpha1", "sandboxtemplates")

POOL_LABEL = f"{GROUP}/sandbox-pool"
TEMPLATE_LABEL = f"{GROUP}/sandbox-template"
CLAIMED_LABEL = f"{GROUP}/sandbox-claimed"
REVISION_LABEL = f"{GROUP}/template-hash"
OWNER_LABEL = "sandfleet.io/owner"
CLAIM_LABEL = "sandfleet.io/claim"
SANDBOX_ID_LABEL = "sandfleet.io/sandbox-id"
MANAGED_BY_LABEL = "app.kubernetes.io/managed-by"
MANAGER = "sandfleet"

LOCK_ANNOTATION = f"{GROUP}/lock"
OWNER_ANNOTATION = f"{GROUP}/owner"
CLAIMED_AT_ANNOTATION = f"{GROUP}/claim-timestamp"
