"""Says by name why a Pod with `hostUsers: false` cannot have its user namespace. Pure."""

import re

from sandfleet.envd.user_namespace import NODE_ADVICE, UNAVAILABLE
from sandfleet.kube import Json

# In the words of the kubelet, containerd, CRI-O, runc and crun.
_NODE_REFUSAL = re.compile(r"user[ _]?namespace|userns|hostusers|id[-_ ]?map|mount_setattr", re.IGNORECASE)
# In any other fault the words are the sandbox's own output.
_RUNTIME_FAULT = re.compile(r"container \S+( exited with code \d+ \(StartError|: (Run|Create)ContainerError)")
MAX_CAUSE_CHARS = 400


def asks_for_one(spec: Json) -> bool:
    return spec.get("hostUsers") is False


def dropped(fields: list[str]) -> str:
    """For the confining fields that an API server would not store."""
    cause = f"the API server would run it without {', '.join(fields)}"
    if "spec.hostUsers" not in fields:
        return f"{cause}. Turn on the feature gate of each, or take it out of the template"
    return (
        f"{UNAVAILABLE}: {cause}. Use Kubernetes 1.33 or later, or turn on the feature gate "
        "UserNamespacesSupport"
    )


def refused_by_admission(spec: Json, refusal: str) -> str:
    if not (asks_for_one(spec) and 'violates PodSecurity "restricted' in refusal and "runAs" in refusal):
        return refusal
    return (
        f"{UNAVAILABLE}: Pod Security allows no root there. Label the namespace "
        f"pod-security.kubernetes.io/enforce=baseline, or run as another user. The refusal: {refusal}"
    )


def refused_by_node(node: str | None, cause: str) -> str | None:
    """None if the cause is another."""
    if not _NODE_REFUSAL.search(cause):
        return None
    return f"{UNAVAILABLE}: node {node} says: {cause[-MAX_CAUSE_CHARS:]}. {NODE_ADVICE}"


def named_fault(spec: Json, fault: str) -> str:
    """For what a Pod's status says of a container."""
    is_runtimes = asks_for_one(spec) and _RUNTIME_FAULT.match(fault)
    return (is_runtimes and refused_by_node(spec.get("nodeName"), fault)) or fault
