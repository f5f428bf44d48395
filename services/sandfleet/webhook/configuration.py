"""The MutatingWebhookConfiguration, and the certificates that it tells the API server to trust."""

import base64
import contextlib
import re
from urllib.parse import urlsplit

from cryptography import x509

from sandfleet.kube import Conflict, Json, Kube, NotFound, clock
from sandfleet.kube.client import STRATEGIC_PATCH
from sandfleet.kube.resource import WEBHOOK_CONFIGURATIONS
from sandfleet.resources import names
from sandfleet.resources.installation.webhooks import NAME, webhooks
from sandfleet.webhook.settings import WebhookSettings

# Each start of a replica leaves one behind, until it expires.
MAX_CERTIFICATES = 128
TRIES = 5

_PEM = re.compile(r"-----BEGIN CERTIFICATE-----\n[^-]+-----END CERTIFICATE-----\n")


class Configuration:
    def __init__(self, hub: Kube, settings: WebhookSettings) -> None:
        self._hub = hub
        self._url = settings.webhook_url
        self._own = webhooks(settings.system_namespace, settings.hub_namespaces)
        self._has_written = False
        self.host = urlsplit(self._url).hostname or f"sandfleet-webhook.{settings.system_namespace}.svc"
        """The name by which the API server calls."""

    async def trust(self, certificates: list[str]) -> None:
        """Adds these to every webhook, beside those of the other replicas. Raises `KubeError`."""
        for _ in range(TRIES - 1):
            with contextlib.suppress(Conflict):
                return await self._trust(certificates)
        return await self._trust(certificates)

    async def _trust(self, certificates: list[str]) -> None:
        present = await self._hub.get(WEBHOOK_CONFIGURATIONS, "", NAME) or await self._create()
        hooks = present.get("webhooks", [])
        bundles = [_decoded(hook["clientConfig"].get("caBundle", "")) for hook in hooks]
        if self._has_written and hooks and all(own in bundle for bundle in bundles for own in certificates):
            return
        bundle = merged_bundle("".join(bundles), certificates, clock.now())
        client = {"caBundle": base64.b64encode(bundle.encode()).decode()}
        version = present["metadata"]["resourceVersion"]
        if self._url:
            whole = [
                hook | {"clientConfig": client | {"url": f"{self._url}/{path}"}}
                for path, hook in self._own.items()
            ]
            await self._hub.patch(WEBHOOK_CONFIGURATIONS, "", NAME, {"webhooks": whole}, version=version)
        else:  # Every other field is Helm's.
            patch = {"webhooks": [{"name": hook["name"], "clientConfig": client} for hook in hooks]}
            await self._hub.patch(
                WEBHOOK_CONFIGURATIONS, "", NAME, patch, version=version, content_type=STRATEGIC_PATCH
            )
        self._has_written = True

    async def _create(self) -> Json:
        """Never the chart's, or a replica that outlives `helm uninstall` would bring it back."""
        if not self._url:
            raise NotFound(f"there is none named {NAME}: install the chart, or give --webhook-url")
        metadata = {"name": NAME, "labels": {names.MANAGED_BY_LABEL: names.MANAGER}}
        kind = {"apiVersion": WEBHOOK_CONFIGURATIONS.api_version, "kind": "MutatingWebhookConfiguration"}
        # Unlike a plain create, this can be granted for one name.
        return await self._hub.apply(WEBHOOK_CONFIGURATIONS, kind | {"metadata": metadata})


def merged_bundle(present: str, own: list[str], now: float) -> str:
    """Without what has expired. If there are too many, those that were added first go."""

    def is_valid(pem: str) -> bool:
        with contextlib.suppress(ValueError):
            return x509.load_pem_x509_certificate(pem.encode()).not_valid_after_utc.timestamp() > now
        return False

    others = [pem for pem in dict.fromkeys(_PEM.findall(present)) if pem not in own and is_valid(pem)]
    return "".join([*others, *own][-MAX_CERTIFICATES:])


def _decoded(bundle: str) -> str:
    return base64.b64decode(bundle).decode(errors="replace")
