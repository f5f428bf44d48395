"""The fields of TrafficPolicy and GlobalTrafficPolicy, which are OpenKruise's."""

from typing import Annotated, Literal

from pydantic import Field

from sandfleet.messages.base import Model
from sandfleet.resources.schemas.sandbox_models import Condition, Embedded
from sandfleet.resources.schemas.shard_models import LabelSelector

MAX_RULES = 50
MAX_ENTRIES = 20
# The last label has a letter, so that an address is not taken for a name.
FQDN_PATTERN = r"^(\*\.)?([A-Za-z0-9_-]{1,63}\.)*[A-Za-z][A-Za-z0-9-]{0,62}\.?$"

_Port = Annotated[int, Field(ge=1, le=65535)]


class TrafficPeer(Model):
    cidr: str | None = Field(default=None, max_length=50, json_schema_extra={"format": "cidr"})
    """A range of addresses. Rejecting 0.0.0.0/0 closes IPv6 too."""
    fqdn: str | None = Field(default=None, max_length=253, pattern=FQDN_PATTERN)
    """A domain, or a wildcard such as *.example.com. It can only be allowed, on TCP ports 80 and 443."""
    service: Embedded | None = None
    """Refused. Give its addresses in `cidr`."""
    workload: Embedded | None = None
    """Refused. Give its addresses in `cidr`."""


class TrafficPort(Model):
    protocol: Literal["TCP", "UDP", "ICMP", "SCTP"] = "TCP"
    """ICMP has no ports."""
    port: _Port | None = None
    """The port, or the first of a range. By default every port."""
    end_port: _Port | None = None
    """The last port of the range."""


class TrafficRule(Model):
    action: Literal["allow", "reject"]
    """What happens to a connection that matches."""
    to: list[TrafficPeer] | None = Field(default=None, max_length=MAX_ENTRIES)
    """The destinations that match. By default all."""
    ports: list[TrafficPort] | None = Field(default=None, max_length=MAX_ENTRIES)
    """The protocols and ports that match. By default all."""
    from_: list[Embedded] | None = Field(default=None, alias="from", max_length=MAX_ENTRIES)
    """Refused. `selector` says which sandboxes the rule is for."""


class Egress(Model):
    rules: list[TrafficRule] | None = Field(default=None, max_length=MAX_RULES)
    """The first that matches decides."""


class TrafficPolicySpec(Model):
    selector: LabelSelector
    """Selects sandboxes by the labels of their Pods. An empty one selects all."""
    priority: int = Field(default=1000, ge=0, le=2**31 - 1)
    """Among policies of one kind, a higher number comes first. Equal numbers go by name."""
    egress: Egress
    """The rules for what leaves a sandbox."""
    ingress: Embedded | None = None
    """Refused. Traffic enters a sandbox through the gateway."""


class TrafficPolicyStatus(Model):
    conditions: list[Condition] | None = None
    """Accepted, and Programmed once every running sandbox that it selects obeys it."""
