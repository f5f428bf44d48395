"""A firewall's configuration, from the administrator's layers and the owner's rules. Pure."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import orjson

from sandfleet.egress.wire import Boundary, Configuration, Rule
from sandfleet.messages import destinations
from sandfleet.messages.network import NetworkRules
from sandfleet.resources import names
from sandfleet.resources.sandboxes.network_rules import UNREADABLE
from sandfleet.resources.sandboxes.sandbox import Sandbox

# The key of a Sandbox's version in a stamp. It is the same for all, since a Pod may pass to another Sandbox.
SANDBOX_VERSION = "sandbox"
# In the stamp of the configuration that stands in for one that was refused.
_REFUSED = "refused"
_EVERYTHING = [destinations.ALL_IPV4, destinations.ALL_IPV6]


@dataclass(frozen=True)
class Layers:
    """All that a configuration is made from, with the versions at which it was read."""

    boundary: Boundary
    rules: NetworkRules | None
    stamp: dict[str, int]
    policies: list[list[Rule]] = field(default_factory=list)
    headers: dict[str, dict[str, str]] = field(default_factory=dict, repr=False)
    """With their secrets filled in."""

    def configuration(self, authority_seed: str) -> Configuration:
        return self._without_seed | {"authoritySeed": authority_seed}

    def closed_in_place_of(self, in_force: Mapping[str, int]) -> "Layers | None":
        """What to push if these are refused. None if that, or a later Sandbox's rules, are in force."""
        if _REFUSED in in_force or in_force.get(SANDBOX_VERSION, 0) > self.stamp[SANDBOX_VERSION]:
            return None
        denial: Rule = {"action": "deny", "ranges": _EVERYTHING, "source": "a refused configuration"}
        return Layers({"blocked": [], "allowed": []}, None, self.stamp | {_REFUSED: 1}, [[denial]])

    @cached_property
    def digest(self) -> bytes:
        """Equal for layers that differ only in the Sandbox's version."""
        versions = sorted((self.stamp | {SANDBOX_VERSION: 0}).items())
        return hashlib.sha256(orjson.dumps([self._without_seed, versions])).digest()

    @cached_property
    def _without_seed(self) -> Configuration:
        chains = [*self.policies, owner_chain(self.rules)]
        configuration: Configuration = {"boundary": self.boundary, "chains": chains, "authoritySeed": ""}
        if self.rules and self.rules.dns_servers:
            configuration["dnsServers"] = self.rules.dns_servers
        if self.headers:
            configuration["headers"] = self.headers
        return configuration


def owner_chain(rules: NetworkRules | None) -> list[Rule]:
    """In E2B's order: an allow wins, then a deny, and the rest is allowed."""
    chain: list[Rule] = []
    if rules is None:
        return chain
    if ranges := rules.allowed_ranges:
        chain.append({"action": "allow", "ranges": ranges, "source": "allowOut"})
    if domains := rules.allowed_domains:
        chain.append({"action": "allow", "domains": domains, "source": "allowOut"})
    if rules.allow_internet_access is False:
        source = f"the malformed {names.NETWORK_ANNOTATION}" if rules is UNREADABLE else "allowInternetAccess"
        chain.append({"action": "deny", "ranges": _EVERYTHING, "source": source})
    elif rules.deny_out:
        denied = _EVERYTHING if rules.denies_all else rules.deny_out
        chain.append({"action": "deny", "ranges": denied, "source": "denyOut"})
    return chain


def policy_stamp(generations: Mapping[str, int]) -> dict[str, int]:
    """With one more key, which stands for this very set of policies.

    A firewall refuses a stamp that lacks a key. So a late push cannot bring a deleted policy back.
    """
    digest = hashlib.sha256(orjson.dumps(sorted(generations))).hexdigest()
    return {**generations, f"policies/{digest[:16]}": 1}


def is_covered(wanted: Mapping[str, int], in_force: Mapping[str, int]) -> bool:
    """Whether what is in force was made from the same sources, at those versions or later ones."""
    return wanted.keys() == in_force.keys() and all(in_force[key] >= wanted[key] for key in wanted)


def authority_scope(sandbox: Sandbox) -> str:
    """The sandboxes that have one authority.

    A process reads the authority once. It may begin in warm stock, and be restored into another of the pool's
    Pods, so they must all have the same.
    """
    return f"{sandbox.home_namespace}/{sandbox.pool}" if sandbox.pool else sandbox.id
