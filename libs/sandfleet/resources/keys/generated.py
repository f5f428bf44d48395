"""The Secrets that an installation makes for itself, once. Nothing here replaces a value that exists."""

import base64
import secrets
from collections.abc import Callable, Iterable

from sandfleet.kube import Conflict, Kube
from sandfleet.kube.resource import SECRETS
from sandfleet.resources import names
from sandfleet.resources.certificates import self_signed

SIGNING_KEYS = "sandfleet-signing-keys"
NATS_USERS = "sandfleet-nats-users"
NATS_TENANTS = "sandfleet-nats-tenants"
NATS_TLS = "sandfleet-nats-tls"
NATS_STORE = "sandfleet-nats-store"
POSTGRESQL = "sandfleet-postgresql"
SEARCH_TLS = "sandfleet-search-tls"
CONSOLE_KEY = "sandfleet-console-key"
NAMES = (
    SIGNING_KEYS,
    NATS_USERS,
    NATS_TENANTS,
    NATS_TLS,
    NATS_STORE,
    POSTGRESQL,
    SEARCH_TLS,
    CONSOLE_KEY,
    names.CONNECTOR_SERVER_SECRET,
)
NATS_SERVICE = "sandfleet-nats"
TENANTS_FILE = "tenants.conf"
TRIES = 10

Values = dict[str, str]


def new_password() -> str:
    """The letter keeps NATS from reading it as a number."""
    return f"p{secrets.token_hex(20)}"


def new_signing_key() -> str:
    return f"k{secrets.token_hex(3)}:{secrets.token_hex(32)}"


async def read_secret(kube: Kube, namespace: str, name: str) -> Values:
    """Returns a Secret's decoded values, or none if the Secret is missing."""
    return _values((await kube.get(SECRETS, namespace, name) or {}).get("data") or {})


async def change_secret(kube: Kube, namespace: str, name: str, change: Callable[[Values], Values]) -> Values:
    """Stores `change` of a Secret's values, creating it if need be, and retries after a conflict."""
    tries_left = TRIES
    while True:
        present = await kube.get(SECRETS, namespace, name)
        old = _values((present or {}).get("data") or {})
        new = change(dict(old))
        data = {key: base64.b64encode(_bytes(value)).decode() for key, value in new.items()}
        try:
            if present is None:
                meta = {
                    "namespace": namespace,
                    "name": name,
                    "labels": {names.MANAGED_BY_LABEL: names.MANAGER},
                }
                await kube.create(SECRETS, {"metadata": meta, "data": data})
            elif new != old:
                version = present["metadata"]["resourceVersion"]
                await kube.patch(
                    SECRETS, namespace, name, {"data": dict.fromkeys(old) | data}, version=version
                )
            return new
        except Conflict:
            if not (tries_left := tries_left - 1):
                raise


async def ensure_secrets(kube: Kube, namespace: str, nats_users: Iterable[str]) -> list[str]:
    nats_identity = _identity_of(NATS_SERVICE, namespace)
    wanted = {
        SIGNING_KEYS: {"keys": new_signing_key()},
        NATS_USERS: {user: new_password() for user in nats_users},
        NATS_TENANTS: {TENANTS_FILE: ""},
        NATS_TLS: nats_identity | {"ca.crt": nats_identity["tls.crt"]},
        NATS_STORE: {"key": new_password()},
        POSTGRESQL: {"password": new_password()},
        SEARCH_TLS: _identity_of("sandfleet-search", namespace),
        names.CONNECTOR_SERVER_SECRET: _identity_of("sandfleet-connectors", namespace),
    }
    for name, defaults in wanted.items():
        await change_secret(kube, namespace, name, defaults.__or__)
    return list(wanted)


def _identity_of(service: str, namespace: str) -> Values:
    hosts = [service, *(f"{service}.{namespace}{suffix}" for suffix in ("", ".svc", ".svc.cluster.local"))]
    certificate, key = self_signed(service, hosts)
    return {"tls.crt": certificate, "tls.key": key}


def _values(data: Values) -> Values:
    return {key: base64.b64decode(value).decode(errors="surrogateescape") for key, value in data.items()}


def _bytes(value: str) -> bytes:
    return value.encode(errors="surrogateescape")
