import ipaddress
from pathlib import Path
from typing import Annotated

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding
from pydantic import AfterValidator, Field

from sandfleet.messages.labels import is_subdomain, quoted
from sandfleet.runtime.settings import ShardSettings

MAX_AUTHORITIES_BYTES = 64 << 10

Network = ipaddress.IPv4Network | ipaddress.IPv6Network


def parse_ranges(text: str) -> list[Network]:
    return [ipaddress.ip_network(each.strip()) for each in text.split(",") if each.strip()]


def _ranges(text: str) -> str:
    parse_ranges(text)
    return text


def _certificates(text: str) -> str:
    """Written anew, so that a key that was pasted with them reaches no Pod."""
    if not text.strip():
        return ""
    try:
        found = x509.load_pem_x509_certificates(text.encode())
    except ValueError:
        raise ValueError("it must be the text of certificates in PEM") from None
    written = "".join(each.public_bytes(Encoding.PEM).decode() for each in found)
    if len(written) > MAX_AUTHORITIES_BYTES:
        raise ValueError(f"the certificates must be under {MAX_AUTHORITIES_BYTES >> 10} KiB in all")
    return written


def _parse_clusters(text: str) -> list[str]:
    return sorted(set(text.lower().replace(",", " ").split()))


def _clusters(text: str) -> str:
    for name in _parse_clusters(text):
        if not is_subdomain(name):
            raise ValueError(f"{quoted(name)} is no cluster's name: name each one, such as hub or a member")
    return text


Ranges = Annotated[str, AfterValidator(_ranges)]


class NetworkSettings(ShardSettings):
    network_policy: bool = True
    """Whether each namespace with sandboxes gets a NetworkPolicy before its first Pod."""
    blocked_ranges: Ranges = ""
    """Public address ranges that sandboxes must not reach, comma-separated."""
    allowed_ranges: Ranges = ""
    """Address ranges that sandboxes may reach besides the internet, comma-separated."""
    dns_ranges: Ranges = "169.254.20.10/32"
    """Address ranges of name servers that sandboxes may use, besides the cluster's own and kube-system."""
    resolv_conf: Path = Path("/etc/resolv.conf")
    """The file from which to learn the hub's name server. It is used only if a kubelet wrote it."""
    gateway_ranges: Ranges = ""
    """The address ranges from which the gateway, the claimer and the snapshot keeper connect,
    if they run outside Kubernetes."""
    hub_ranges: Ranges = ""
    """The address ranges from which the gateway, the claimer and the snapshot keeper connect,
    as members without a connector see them.
    By default --gateway-ranges, else the addresses of their Pods and nodes."""


class PodKeeperSettings(NetworkSettings):
    workers: int = Field(default=16, ge=1, le=512)
    """How many sandboxes are reconciled at once, in each cluster."""
    agent_image: str = Field(default="", pattern=r"^\S*$")
    """Sandfleet's sandbox image, which runs the firewall, and from which agent-runtime copies the agent."""
    firewall_authorities: Annotated[str, AfterValidator(_certificates)] = ""
    """Certificates in PEM, at most 64 KiB, that new firewalls and their sandboxes trust besides the public
    authorities."""
    outage_grace_seconds: float = Field(default=300, ge=0, le=86400)
    """How long owners have, after an outage, to extend a sandbox that was due to end or pause."""
    open_clusters: Annotated[str, AfterValidator(_clusters)] = ""
    """Clusters whose sandboxes are handed out although nothing may confine their network, comma-separated.
    The hub's name is hub. No canary runs there."""
    canary_seconds: float = Field(default=3600, ge=1, le=21600)
    """How often the canary tests a namespace's NetworkPolicy again, after it has passed."""

    @property
    def accepted_clusters(self) -> list[str]:
        return _parse_clusters(self.open_clusters)
