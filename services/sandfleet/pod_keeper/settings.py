import ipaddress
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from sandfleet.runtime.settings import ShardSettings

Network = ipaddress.IPv4Network | ipaddress.IPv6Network


def parse_ranges(text: str) -> list[Network]:
    return [ipaddress.ip_network(each.strip()) for each in text.split(",") if each.strip()]


def _ranges(text: str) -> str:
    parse_ranges(text)
    return text


Ranges = Annotated[str, AfterValidator(_ranges)]


class NetworkSettings(ShardSettings):
    network_policy: bool = True
    """Whether each namespace with sandboxes gets a NetworkPolicy before its first Pod."""
    blocked_ranges: Ranges = ""
    """Public ranges that sandboxes must not reach either, comma-separated."""
    allowed_ranges: Ranges = ""
    """Ranges that they may reach besides the internet."""
    dns_ranges: Ranges = "169.254.20.10/32"
    """Name servers besides the cluster's own and the pods of kube-system."""
    resolv_conf: Path = Path("/etc/resolv.conf")
    """Names the hub's resolver, if a kubelet wrote it."""
    gateway_ranges: Ranges = ""
    """Where sandboxes see the gateway and the claimer come from, if those run outside Kubernetes."""
    hub_ranges: Ranges = ""
    """Where members see the gateway and the claimer come from. By default their Pods and nodes."""


class PodKeeperSettings(NetworkSettings):
    workers: int = Field(default=16, ge=1, le=512)
    """Sandboxes that are reconciled at once, in each cluster."""
    agent_image: str = Field(default="", pattern=r"^\S*$")
    """Sandfleet's sandbox image, from which the runtime agent-runtime copies the agent into new Pods."""
    outage_grace_seconds: float = Field(default=300, ge=0, le=86400)
    """How long owners have, after an outage, to extend a sandbox that was due to end or pause."""
