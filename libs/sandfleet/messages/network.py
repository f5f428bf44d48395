"""A sandbox's rules for what leaves it. They are E2B's, under E2B's names."""

from pydantic import ConfigDict

from sandfleet.messages.base import Model


class Transform(Model):
    model_config = ConfigDict(extra="forbid")

    headers: dict[str, str]
    """Set on each HTTPS request. In a value, ${e2b.secrets.NAME} stands for that secret."""


class HostRule(Model):
    model_config = ConfigDict(extra="forbid")

    transform: Transform
    """What is done to each request."""


class NetworkRules(Model):
    """An allow wins, then a deny, and the rest is allowed."""

    model_config = ConfigDict(extra="forbid")

    allow_internet_access: bool | None = None
    """False is the same as 0.0.0.0/0 in denyOut."""
    allow_out: list[str] | None = None
    """Addresses, ranges, domains and wildcards such as *.example.com."""
    deny_out: list[str] | None = None
    """Addresses and ranges. 0.0.0.0/0 closes IPv6 too."""
    dns_servers: list[str] | None = None
    """The name servers that are asked for allowed domains. By default the cluster's."""
    rules: dict[str, list[HostRule]] | None = None
    """From a domain or a wildcard to the headers that its HTTPS requests get. It allows nothing."""
