"""The requests and replies of the verbs update-network and denials."""

from datetime import datetime

from sandfleet.messages.base import Model
from sandfleet.messages.network import NetworkRules
from sandfleet.messages.replies import Reply
from sandfleet.messages.requests import GetRequest, Identifier


class UpdateNetworkRequest(GetRequest):
    """Replaces a sandbox's network rules. The reply comes once they are in force."""

    network: NetworkRules
    """All of its rules from now on. {} allows whatever the administrator does."""
    update_id: Identifier | None = None
    """New for each change, and the same in its repeats, so that a late copy cannot undo a later change."""


class DenialsRequest(GetRequest):
    """Asks what a sandbox's firewall has denied in its present Pod."""


class DenialInfo(Model):
    """Connections to one destination that a firewall denied. The sandbox chose the host and the address."""

    protocol: str
    """tcp, udp, sctp, icmp, dns or other."""
    host: str | None = None
    address: str | None = None
    port: int | None = None
    source: str
    """What denied them: denyOut, allowInternetAccess, the administrator's boundary, or a policy by name."""
    count: int
    last_at: datetime

    @property
    def destination(self) -> str:
        """The host, or else the address, with the port."""
        name = self.host or self.address or "an unknown address"
        if self.port is None or self.protocol == "dns":
            return name
        return f"[{name}]:{self.port}" if ":" in name else f"{name}:{self.port}"


class DenialsReply(Reply):
    denials: list[DenialInfo]
    """The latest first."""
    dropped: int = 0
    """How many more there were, over the firewall's limits."""
