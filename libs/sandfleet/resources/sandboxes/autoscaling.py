"""The PoolAutoscaler that a template's pool gets."""

from sandfleet.kube import Json
from sandfleet.resources import names
from sandfleet.resources.sandboxes.sandbox import controlled_by

DEFAULT_MAX_WARM_SANDBOXES = 100
# The owner's budget is the limit that usually counts.
TEMPLATE_MAX_REPLICAS = 10_000


def default_autoscaler(pool: Json) -> Json:
    """For a SandboxSet as the API server returned it. It has the pool's name, and goes with the pool."""
    meta = pool["metadata"]
    return {
        "apiVersion": names.POOL_AUTOSCALERS.api_version,
        "kind": "PoolAutoscaler",
        "metadata": {
            "name": meta["name"],
            "namespace": meta["namespace"],
            "labels": {names.MANAGED_BY_LABEL: names.MANAGER},
            "ownerReferences": controlled_by("SandboxSet", meta["name"], meta["uid"]),
        },
        "spec": {
            "scaleTargetRef": {"kind": "SandboxSet", "name": meta["name"]},
            "maxReplicas": TEMPLATE_MAX_REPLICAS,
            "demandPolicy": {},
        },
    }
