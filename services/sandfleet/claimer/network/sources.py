"""Reads what a sandbox's firewall is to enforce."""

from dataclasses import dataclass

from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.network.configuration import SANDBOX_VERSION, Layers
from sandfleet.claimer.secrets.headers import SecretHeaders
from sandfleet.egress.caller import FirewallError


@dataclass(frozen=True)
class Sources:
    secrets: SecretHeaders

    async def layers(self, sandbox: CachedSandbox, *, live: bool) -> Layers:
        """From caches, or with `live` from the API server. The sandbox is taken as it is given."""
        if not (sandbox.firewall and (boundary := sandbox.firewall.boundary)):
            raise FirewallError("its status does not show the administrator's boundary yet")
        headers, versions = await self.secrets.headers(sandbox, live=live)
        stamp = {SANDBOX_VERSION: sandbox.version} | versions
        return Layers(boundary, sandbox.network, stamp, headers=headers)
