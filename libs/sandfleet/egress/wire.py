"""The routes and bodies of the firewall's control port."""

from typing import Literal, NotRequired, TypedDict

# GET. It answers 200 once a configuration is in force, and waits for one before it answers 503.
READY_PATH = "/ready"
# GET gives a `Status`. PUT takes a `Push` that is encrypted and then signed, and gives the `Status` once
# that is in force. A push that is older than the one in force gets 409, with the `Status`.
CONFIGURATION_PATH = "/configuration"
# POST takes a signed `DenialsQuery`, and gives `Denials`.
DENIALS_PATH = "/denials"

MAX_PUSH_BYTES = 2**20

Protocol = Literal["tcp", "udp", "sctp", "icmp"]


class Boundary(TypedDict):
    """The administrator's ranges. The rest of the IPv4 internet is open, and the rest of IPv6 is closed."""

    blocked: list[str]  # These win over `allowed`.
    allowed: list[str]  # Open, although they are in `NOT_THE_INTERNET` or are IPv6.


class Ports(TypedDict):
    protocol: Protocol
    first: NotRequired[int]
    last: NotRequired[int]


class Rule(TypedDict):
    """With neither ranges nor domains it matches every destination, and with no ports every port."""

    action: Literal["allow", "deny"]
    ranges: NotRequired[list[str]]
    domains: NotRequired[list[str]]  # Lower-case ASCII. `*.example.com` does not match `example.com`.
    ports: NotRequired[list[Ports]]
    source: str  # What a denial names, such as `denyOut` or `TrafficPolicy no-mail`.


class Configuration(TypedDict):
    """A connection must pass the boundary and every chain.

    In a chain the first rule that matches decides, and a connection that matches none passes.
    """

    boundary: Boundary
    chains: list[list[Rule]]  # The last is the owner's, even if it is empty.
    dnsServers: NotRequired[list[str]]  # Asked for allowed names, in place of the Pod's resolvers.
    # From a domain or a wildcard to the headers of its HTTPS requests, with their secrets filled in.
    headers: NotRequired[dict[str, dict[str, str]]]
    authoritySeed: str  # 32 bytes in hex. A pool's Pods get the same, and each keeps its first.


class Push(TypedDict):
    configuration: Configuration
    # The versions that it was made from. It is older if any is lower than in the stamp in force.
    stamp: dict[str, int]
    # A `Status.revision`. It is then taken whatever its stamp, but only at that revision.
    replaces: NotRequired[int]


class Status(TypedDict):
    podUid: str
    publicKey: str  # For `encryption.encrypt`. It changes when the firewall restarts.
    revision: int  # How many pushes the Pod has taken.
    stamp: dict[str, int]


class DenialsQuery(TypedDict):
    # Whether to give only those that no earlier such query got. One of them waits at a time; others get 409.
    unreported: bool
    waitSeconds: float


class Denial(TypedDict):
    """The sandbox chooses the host and the address."""

    protocol: str  # tcp, udp, sctp, icmp, dns or other.
    host: NotRequired[str]
    address: NotRequired[str]
    port: NotRequired[int]
    source: str  # A `Rule.source`, or `boundary`.
    count: int
    ageSeconds: float  # Since the last one.


class Denials(TypedDict):
    denials: list[Denial]
    dropped: int  # How many more there were, over the limits.
