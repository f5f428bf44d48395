"""A TrafficPolicy of either kind as rules for a firewall. Pure."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Self

from sandfleet.egress.wire import Ports, Protocol, Rule
from sandfleet.kube import Json, Key
from sandfleet.messages import destinations
from sandfleet.messages.labels import Selector
from sandfleet.resources.names import OWNER_LABEL
from sandfleet.resources.schemas.traffic_models import TrafficPolicySpec, TrafficPort, TrafficRule

_PROTOCOLS: dict[str, Protocol] = {"TCP": "tcp", "UDP": "udp", "SCTP": "sctp", "ICMP": "icmp"}


@dataclass(frozen=True, slots=True)
class TrafficPolicy:
    """A global one has no namespace."""

    key: Key
    uid: str
    version: int
    generation: int
    status: Json
    selector: Selector
    priority: int
    rules: tuple[Rule, ...]
    problem: str | None
    """Why it cannot be read. It then rejects everything, before any other policy."""

    @classmethod
    def read(cls, cluster: str, obj: Json) -> Self:
        meta, key = obj["metadata"], Key.of(cluster, obj)
        source, selector, problem = _title(key), Selector(()), None
        try:
            spec = TrafficPolicySpec.model_validate(obj.get("spec"))
            selector, priority = Selector.of(spec.selector.plain()), spec.priority
            rules = tuple(_rule(each, source) for each in spec.egress.rules or ())
        except ValueError as error:
            problem, priority = str(error), 2**31
            rules = ({"action": "deny", "source": f"the malformed {source}"},)
        identity = key, meta["uid"], int(meta["resourceVersion"]), meta.get("generation", 0)
        return cls(*identity, obj.get("status", {}), selector, priority, rules, problem)

    @property
    def title(self) -> str:
        return _title(self.key)

    @property
    def stamp_key(self) -> str:
        return f"policy/{self.uid}"

    @property
    def selects_by_owner(self) -> bool:
        return any(term.key == OWNER_LABEL for term in self.selector.terms)

    @property
    def rejects(self) -> bool:
        """One that only allows asks nothing of a sandbox without a firewall."""
        return any(rule["action"] == "deny" for rule in self.rules)


def selecting(policies: Iterable[TrafficPolicy], labels: Mapping[str, str]) -> list[TrafficPolicy]:
    """In the order in which their rules are tried."""
    selected = (policy for policy in policies if policy.selector.matches(labels))
    return sorted(selected, key=lambda policy: (-policy.priority, policy.key.name))


def chains_of(selected: list[TrafficPolicy]) -> Iterator[list[Rule]]:
    """Each kind has its own, so that a namespace cannot open what a global policy has closed."""
    for is_global in (True, False):
        of_kind = (policy for policy in selected if (not policy.key.namespace) == is_global)
        if chain := [rule for policy in of_kind for rule in policy.rules]:
            yield chain


def _title(key: Key) -> str:
    return f"{'TrafficPolicy' if key.namespace else 'GlobalTrafficPolicy'} {key.name}"


def _rule(given: TrafficRule, source: str) -> Rule:
    rule: Rule = {"action": "allow" if given.action == "allow" else "deny", "source": source}
    if ranges := [destinations.address_range(peer.cidr) for peer in given.to or () if peer.cidr]:
        rule["ranges"] = ranges
    if domains := [destinations.domain(peer.fqdn) for peer in given.to or () if peer.fqdn]:
        rule["domains"] = domains
    if given.ports:
        rule["ports"] = [_ports(each) for each in given.ports]
    return rule


def _ports(given: TrafficPort) -> Ports:
    ports: Ports = {"protocol": _PROTOCOLS[given.protocol]}
    if given.port:
        ports["first"], ports["last"] = given.port, given.end_port or given.port
    return ports
