"""What the hub stores about members' connectors: their annotations, their credentials and the server's.

Certificates are self-signed and pinned, so there is no authority to look after.
"""

import base64
import contextlib
import hashlib
import hmac
import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self
from urllib.parse import quote

from sandfleet.kube import Conflict, Json, Kube
from sandfleet.kube.resource import SECRETS
from sandfleet.resources.names import (
    APP_LABEL,
    COMPONENT_LABEL,
    CONNECTOR_SERVER_SECRET,
    MANAGED_BY_LABEL,
    MANAGER,
)

# On a PediaCluster: what its connector carries. Any value but ALL counts as SANDBOXES_ONLY.
CONNECTOR_ANNOTATION = "sandfleet.io/connector"
SANDBOXES_ONLY = "sandboxes"
ALL = "all"
# On a PediaCluster: the certificates that may speak for it, in PEM, oldest first.
CERTIFICATES_ANNOTATION = "sandfleet.io/connector-certificates"
# On a PediaCluster: the SHA-256 of each password that leads to its API server, with commas between.
PASSWORDS_ANNOTATION = "sandfleet.io/connector-password-hashes"
MAX_CERTIFICATES = 8

SERVER_SECRET = CONNECTOR_SERVER_SECRET
CERTIFICATE_KEY = "tls.crt"
PRIVATE_KEY_KEY = "tls.key"
TRUSTED_KEY = "ca.crt"
# Beside the API relay's certificate and key: the hash of the token that the hub shows to it.
RELAY_TOKEN_KEY = "token.sha256"

# Of the connector's Pods, in the member's sandfleet-system. Its sandboxes admit those alone.
POD_LABELS = {APP_LABEL: MANAGER, COMPONENT_LABEL: "connector"}

LINK_PORT = 8132
PROXY_PORT = 8133

_PEM = re.compile(r"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")


@dataclass(frozen=True, slots=True)
class Credential:
    """A certificate and its key in PEM, for either end of a link."""

    certificate: str
    key: str = field(repr=False)

    @classmethod
    def new(cls) -> Self:
        # OpenSSL finds a trusted certificate by its subject, so no two share one.
        from sandfleet.resources.certificates import self_signed  # Late, as in `fingerprint`.

        return cls(*self_signed(f"sandfleet-link-{secrets.token_hex(12)}"))

    @classmethod
    def in_secret(cls, secret: Json) -> Self:
        data = secret.get("data") or {}
        certificate, key = (base64.b64decode(data.get(k, "")) for k in (CERTIFICATE_KEY, PRIVATE_KEY_KEY))
        return cls(certificate.decode(errors="replace"), key.decode(errors="replace"))

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.certificate)

    @property
    def files(self) -> dict[str, str]:
        """As a Secret's `stringData`."""
        return {CERTIFICATE_KEY: self.certificate, PRIVATE_KEY_KEY: self.key}


@dataclass(frozen=True, slots=True)
class Enrolment:
    """What a PediaCluster's annotations say about its connector."""

    carries_api: bool = False
    certificates: tuple[str, ...] = ()
    """In PEM, oldest first."""
    password_hashes: tuple[str, ...] = ()

    @classmethod
    def read(cls, annotations: Mapping[str, str]) -> Self | None:
        """None for a member without a connector. Of too many certificates, the newest count."""
        if CONNECTOR_ANNOTATION not in annotations:
            return None
        certificates = certificates_in(annotations.get(CERTIFICATES_ANNOTATION, ""))
        return cls(
            carries_api=annotations[CONNECTOR_ANNOTATION] == ALL,
            certificates=tuple(certificates[-MAX_CERTIFICATES:]),
            password_hashes=tuple(re.findall(r"[0-9a-f]{64}", annotations.get(PASSWORDS_ANNOTATION, ""))),
        )

    def annotations(self) -> dict[str, str]:
        return {
            CONNECTOR_ANNOTATION: ALL if self.carries_api else SANDBOXES_ONLY,
            CERTIFICATES_ANNOTATION: joined(self.certificates),
            PASSWORDS_ANNOTATION: ",".join(self.password_hashes),
        }

    @property
    def fingerprints(self) -> list[str]:
        return [fingerprint(each) for each in self.certificates]

    def without_replaced(self, in_use: Collection[str]) -> Self:
        """Without the certificates before the oldest that a link uses. `in_use` are fingerprints."""
        oldest = next((index for index, each in enumerate(self.fingerprints) if each in in_use), 0)
        return replace(self, certificates=self.certificates[oldest:])

    def admits_to_api(self, password: str) -> bool:
        given = password_hash(password)
        return self.carries_api and any(hmac.compare_digest(given, each) for each in self.password_hashes)


def certificates_in(text: str) -> list[str]:
    """Those that can be read, each once, in PEM."""
    found = {}
    for block in _PEM.findall(text):
        with contextlib.suppress(ValueError):
            found[fingerprint(block)] = block + "\n"
    return list(found.values())


def joined(certificates: Iterable[str]) -> str:
    return "".join(each.strip() + "\n" for each in certificates)


def fingerprint(certificate: str) -> str:
    """The SHA-256 of a certificate in PEM, in hexadecimal."""
    # Late: every service loads this module, few meet a certificate, and these take 8 MB.
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes

    try:
        return x509.load_pem_x509_certificate(certificate.encode()).fingerprint(hashes.SHA256()).hex()
    except x509.InvalidVersion as error:
        raise ValueError(str(error)) from None


def new_password() -> str:
    return secrets.token_hex(32)


def password_hash(password: str) -> str:
    """A password is 256 random bits, so a quick hash will do."""
    return hashlib.sha256(password.encode(errors="replace")).hexdigest()


def api_proxy_url(server_address: str, member: str, password: str) -> str:
    """The `proxy-url` of a kubeconfig that reaches this member's API server through its connector."""
    return f"http://{quote(member, safe='')}:{quote(password, safe='')}@{server_address}"


def server_secret(namespace: str) -> Json:
    """With a new credential."""
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"namespace": namespace, "name": SERVER_SECRET, "labels": {MANAGED_BY_LABEL: MANAGER}},
        "stringData": Credential.new().files,
    }


async def ensure_server_credential(hub: Kube, namespace: str) -> Credential:
    """Makes the server's Secret if there is none. For an administrator: no service may write it."""
    while (secret := await hub.get(SECRETS, namespace, SERVER_SECRET)) is None:
        with contextlib.suppress(Conflict):
            await hub.create(SECRETS, server_secret(namespace))
    return Credential.in_secret(secret)
