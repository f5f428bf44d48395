"""Keys for the E2B API. Each is a Secret in the system namespace that holds its hash, owner and namespace."""

import base64
import hashlib
import hmac
import re
import secrets
from typing import Self

from sandfleet.kube import Json, Kube
from sandfleet.kube.resource import SECRETS
from sandfleet.messages.base import Model
from sandfleet.messages.subjects import is_identifier

SECRET_TYPE = "sandfleet.io/api-key"
# The form that every E2B SDK accepts.
_KEY = re.compile(r"e2b_[0-9a-f]{40}")


class ApiKey(Model):
    name: str
    owner: str
    namespace: str
    created_at: str | None = None

    @classmethod
    def read(cls, secret: Json) -> Self:
        fields = {field: _field(secret, field) for field in ("name", "owner", "namespace")}
        return cls(**fields, created_at=secret["metadata"]["creationTimestamp"])


def new_key() -> str:
    return f"e2b_{secrets.token_hex(20)}"


def hash_of(key: str) -> str | None:
    """None for what cannot be a key. A key has 160 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(key.encode()).hexdigest() if _KEY.fullmatch(key) else None


async def store_key(hub: Kube, system_namespace: str, key: str, grant: ApiKey) -> None:
    key_hash = hash_of(key)
    assert key_hash
    secret = {
        "metadata": {"namespace": system_namespace, "name": _secret_name(key_hash)},
        "type": SECRET_TYPE,
        "stringData": grant.plain() | {"sha256": key_hash},
    }
    await hub.create(SECRETS, secret)


async def find_key(hub: Kube, system_namespace: str, key_hash: str) -> ApiKey | None:
    secret = await hub.get(SECRETS, system_namespace, _secret_name(key_hash))
    if secret is None or secret.get("type") != SECRET_TYPE:
        return None
    grant, is_same = (
        ApiKey.read(secret),
        hmac.compare_digest(_field(secret, "sha256").encode(), key_hash.encode()),
    )
    return grant if is_same and is_identifier(grant.owner) and grant.namespace else None


async def key_secrets(hub: Kube, system_namespace: str) -> list[Json]:
    return [secret async for secret in hub.items(SECRETS, system_namespace, fields=f"type={SECRET_TYPE}")]


def _secret_name(key_hash: str) -> str:
    return f"sandfleet-api-key-{key_hash[:20]}"


def _field(secret: Json, field: str) -> str:
    return base64.b64decode(secret.get("data", {}).get(field, "")).decode(errors="replace")
