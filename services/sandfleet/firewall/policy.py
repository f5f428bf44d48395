"""What a configuration allows. The ruleset, the proxy and the name server all follow it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from sandfleet.egress import wire
from sandfleet.egress.ranges import NOT_THE_INTERNET
from sandfleet.firewall.addresses import EVERYWHERE, IPV4, Addresses, number_of

BOUNDARY = "boundary"
DNS_PORT, HTTP_PORT, HTTPS_PORT = 53, 80, 443
LAST_PORT = 65535
PROTOCOLS = ("tcp", "udp", "sctp", "icmp")
INTERNET = IPV4 - Addresses.of(NOT_THE_INTERNET)
# A chain that lets less than this much of the internet through is a list of exceptions.
OPEN_SIZE = INTERNET.size // 4


class Verdict(NamedTuple):
    allowed: bool
    source: str = ""  # Of the first layer that denies.


ALLOWED = Verdict(True)


class Ports(NamedTuple):
    protocol: str
    first: int
    last: int


@dataclass(frozen=True, slots=True)
class Rule:
    allows: bool
    addresses: Addresses
    domains: frozenset[str]
    ports: tuple[Ports, ...]  # Empty means all, of every protocol.
    source: str

    def covers(self, protocol: str, port: int) -> bool:
        return not self.ports or any(
            ports.protocol == protocol and ports.first <= port <= ports.last for ports in self.ports
        )

    def names(self, name: str) -> bool:
        return not self.domains.isdisjoint(patterns_of(name))


Chain = tuple[Rule, ...]


def patterns_of(name: str) -> list[str]:
    """The domains and wildcards that match a name, the most exact first."""
    labels = name.lower().removesuffix(".").split(".")
    if not all(labels):
        return []
    return [".".join(labels), *(".".join(["*", *labels[start:]]) for start in range(1, len(labels)))]


class Policy:
    """Raises ValueError for a rule that it could not enforce."""

    def __init__(self, configuration: wire.Configuration) -> None:
        boundary = configuration["boundary"]
        self.reachable = _reachable(tuple(boundary["allowed"]), tuple(boundary["blocked"]))
        self.chains: tuple[Chain, ...] = tuple(tuple(map(_rule, chain)) for chain in configuration["chains"])
        self.dns_servers = tuple(configuration.get("dnsServers", ()))
        for server in self.dns_servers:
            number_of(server)
        self.has_headers = bool(configuration.get("headers"))
        self.has_domains = any(rule.domains for chain in self.chains for rule in chain)
        self._closing = [
            (chain, source) for chain in self.chains if (source := _closed_by(chain)) is not None
        ]

    @property
    def is_closed(self) -> bool:
        """Whether any chain denies the internet at large."""
        return bool(self._closing)

    def judge(self, protocol: str, address: str, port: int = 0, name: str | None = None) -> Verdict:
        """Give a name only with an address that the firewall itself resolved it to."""
        by_name = protocol == "tcp" and port in (HTTP_PORT, HTTPS_PORT)
        return self._judge(self.chains, protocol, number_of(address), port, name if by_name else None)

    def judge_lookup(self, name: str) -> Verdict:
        """Whether a query for this name may leave the sandbox."""
        for chain, source in self._closing:
            if not any(_opens(chain, name, port) for port in (HTTPS_PORT, HTTP_PORT)):
                return Verdict(False, source)
        return ALLOWED

    def judge_dns_server(self, address: str, protocol: str = "udp") -> Verdict:
        """One of `dns_servers` must pass every layer but the owner's, which is the last chain."""
        return self._judge(self.chains[:-1], protocol, number_of(address), DNS_PORT, None)

    def _judge(
        self, chains: Iterable[Chain], protocol: str, number: int, port: int, name: str | None
    ) -> Verdict:
        if number not in self.reachable:
            return Verdict(False, BOUNDARY)
        for chain in chains:
            for rule in chain:
                if rule.covers(protocol, port) and (number in rule.addresses or (name and rule.names(name))):
                    if not rule.allows:
                        return Verdict(False, rule.source)
                    break
        return ALLOWED


@lru_cache(maxsize=1)
def _reachable(allowed: Sequence[str], blocked: Sequence[str]) -> Addresses:
    return (INTERNET | Addresses.of(allowed)) - Addresses.of(blocked)


def _rule(rule: wire.Rule) -> Rule:
    if rule["action"] not in ("allow", "deny"):
        raise ValueError("a rule's action is allow or deny")
    allows, domains = rule["action"] == "allow", frozenset(rule.get("domains", ()))
    if domains and not allows:
        raise ValueError("a domain can be allowed, but not denied")
    addresses = Addresses.of(rule.get("ranges", ()))
    if not (addresses or domains) or not (allows or IPV4 - addresses):
        addresses = EVERYWHERE
    return Rule(allows, addresses, domains, tuple(map(_ports, rule.get("ports", ()))), rule["source"])


def _ports(ports: wire.Ports) -> Ports:
    if ports["protocol"] not in PROTOCOLS:
        raise ValueError(f"a protocol is one of {', '.join(PROTOCOLS)}")
    if ports["protocol"] == "icmp":
        return Ports("icmp", 0, LAST_PORT)
    first, last = ports.get("first", 0), ports.get("last", ports.get("first", LAST_PORT))
    if not (type(first) is type(last) is int and 0 <= first <= last <= LAST_PORT):
        raise ValueError(f"ports run from first to last, within 0 to {LAST_PORT}")
    return Ports(ports["protocol"], first, last)


def _closed_by(chain: Chain) -> str | None:
    """The source of the widest denial, if no TCP or UDP port is open to the internet at large."""
    edges = {0} | {edge for rule in chain for ports in rule.ports for edge in (ports.first, ports.last + 1)}
    selections = {
        tuple(index for index, rule in enumerate(chain) if rule.covers(protocol, port))
        for protocol in ("tcp", "udp")
        # Nothing listens on port 0, so a denial of 1 to 65535 is one of all.
        for port in {max(edge, 1) for edge in edges if edge <= LAST_PORT}
    }
    denials = []
    for selection in selections:
        denied = _denied([chain[index] for index in selection])
        if INTERNET.size - sum(size for size, _ in denied) >= OPEN_SIZE:
            return None
        denials += denied
    return max(denials)[1]


def _denied(rules: Iterable[Rule]) -> list[tuple[int, str]]:
    """How much of the internet each denial takes, with its source."""
    undecided, denied = INTERNET, []
    for rule in rules:
        rest = undecided - rule.addresses
        if not rule.allows:
            denied.append((undecided.size - rest.size, rule.source))
        undecided = rest
    return denied


def _opens(chain: Chain, name: str, port: int) -> bool:
    """Whether the chain allows the name before it has denied the internet at large."""
    rules = [rule for rule in chain if rule.covers("tcp", port)]
    for index, rule in enumerate(rules):
        if rule.names(name):
            return INTERNET.size - sum(size for size, _ in _denied(rules[:index])) >= OPEN_SIZE
    return False
