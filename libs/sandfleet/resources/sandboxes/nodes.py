"""A Node as the services that keep warm stock see it: whether it is going away."""

from dataclasses import dataclass
from typing import Self

from sandfleet.kube import Json, Key

# Each is put on a node whose Pods are about to be evicted or stopped.
LEAVING_TAINTS = frozenset(
    {
        "ToBeDeletedByClusterAutoscaler",
        "karpenter.sh/disrupted",
        "karpenter.sh/disruption",
        "node.kubernetes.io/out-of-service",
        "node.cloudprovider.kubernetes.io/shutdown",
        "cloud.google.com/impending-node-termination",
        "aws-node-termination-handler/spot-itn",
        "aws-node-termination-handler/asg-lifecycle-termination",
        "aws-node-termination-handler/scheduled-maintenance",
    }
)


@dataclass(slots=True)
class Node:
    key: Key
    uid: str
    version: int
    leaving: str | None
    """How it shows that it is going away, such as "is cordoned"."""

    @classmethod
    def read(cls, cluster: str, obj: Json) -> Self:
        meta = obj["metadata"]
        return cls(Key.of(cluster, obj), meta["uid"], int(meta["resourceVersion"]), _leaving(obj))


def why_leaving(node: Node | None) -> str | None:
    """Pods outlive their Node for a while, and stay Ready."""
    return node.leaving if node else "is gone"


def _leaving(node: Json) -> str | None:
    spec = node.get("spec", {})
    if "deletionTimestamp" in node["metadata"]:
        return "is being deleted"
    if spec.get("unschedulable"):
        return "is cordoned"
    taint = next((each["key"] for each in spec.get("taints", ()) if each["key"] in LEAVING_TAINTS), None)
    return f"has the taint {taint}" if taint else None
