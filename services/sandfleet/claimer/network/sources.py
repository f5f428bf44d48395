"""Reads what a sandbox's firewall is to enforce."""

from dataclasses import dataclass

from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.network.configuration import SANDBOX_VERSION, Layers, policy_stamp
from sandfleet.claimer.network.policies.model import chains_of
from sandfleet.claimer.network.policies.selection import TrafficPolicies
from sandfleet.claimer.secrets.headers import SecretHeaders
from sandfleet.egress.caller import FirewallError


@dataclass(frozen=True)
class Sources:
    secrets: SecretHeaders
    policies: TrafficPolicies

    async def layers(self, sandbox: CachedSandbox, *, live: bool) -> Layers:
        """From caches, or with `live` from the API server. The sandbox is taken as it is given."""
        if not (sandbox.firewall and (boundary := sandbox.firewall.boundary)):
            raise FirewallError("its status does not show the administrator's boundary yet")
        headers, versions = await self.secrets.headers(sandbox, live=live)
        policies = await self.policies.of(sandbox, live=live)
        generations = {each.stamp_key: each.generation for each in policies}
        stamp = {SANDBOX_VERSION: sandbox.version} | versions | policy_stamp(generations)
        return Layers(boundary, sandbox.network, stamp, list(chains_of(policies)), headers)
