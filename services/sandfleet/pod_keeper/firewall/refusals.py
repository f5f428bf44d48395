"""Says by name why a Pod cannot have its firewall, and what to do. Pure."""

import re

from sandfleet.egress.pod import CONTAINER
from sandfleet.kube import HUB
from sandfleet.resources.names import BASELINE_LABEL
from sandfleet.resources.sandboxes.firewall import CANNOT_RUN
from sandfleet.resources.sandboxes.sandbox import Sandbox

# Pod Security and most policy engines name the container or its capability.
_ABOUT_SIDECAR = re.compile(f"NET_ADMIN|{CONTAINER}")
_WITHOUT = "or take spec.firewall out of the pool (for templates: the template builder's --firewall=false)"
NO_SIDECAR = (
    f"{CANNOT_RUN}, since its Pod lacks the container {CONTAINER}. Replace the sandbox, and see that every "
    "pod keeper is upgraded and that no webhook removes that container"
)


def refused_by_admission(sandbox: Sandbox, refusal: str) -> str | None:
    """None if the cause is another."""
    if not (sandbox.firewall and _ABOUT_SIDECAR.search(refusal)):
        return None
    if "violates PodSecurity" not in refusal:
        advice = f"Admit the container {CONTAINER}, which is root with NET_ADMIN"
    else:
        advice = f"Label the namespace {sandbox.home_namespace} pod-security.kubernetes.io/enforce=privileged"
        if (cluster := sandbox.key.cluster) != HUB:  # A mirror follows the stricter of the two.
            advice += (
                f" in the hub, and annotate the PediaCluster {cluster} sandfleet.io/pod-security=privileged"
            )
        else:
            advice += f" {BASELINE_LABEL}=baseline"
    return f"{CANNOT_RUN}, since its Pod is refused. {advice}, {_WITHOUT}. The refusal: {refusal}"


def failed_on_node(node: str | None, cause: str) -> str:
    return (
        f"{CANNOT_RUN} on node {node}. It needs a kernel with nftables, which gVisor lacks, and this "
        f"release's sandbox image as --agent-image. Provide those, {_WITHOUT}. It {cause}"
    )
