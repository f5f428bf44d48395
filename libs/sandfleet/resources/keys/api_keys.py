"""Keys for the E2B API. One Secret holds, under each key's hash, its name, owner and namespace.

One, so that the service that faces the internet needs the right to read that Secret alone.
"""

import contextlib
import hashlib
import re
import secrets
import time

from pydantic import TypeAdapter, ValidationError

from sandfleet.kube import Kube
from sandfleet.messages.actors import key_id
from sandfleet.messages.base import Model, format_time
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.subjects import is_identifier
from sandfleet.resources.keys.generated import Values, change_secret, read_secret

API_KEYS = "sandfleet-api-keys"
# A Secret holds 1 MiB.
MAX_KEYS = 2000
# The entry with the keys that were last revoked, so that even a short-lived one gets its audit events.
REVOKED = "revoked"
MAX_REVOKED = 200
# The entry with what was done to keys of other kinds.
NOTES = "notes"
# How long the E2B API goes by what it has read.
CACHED_SECONDS = 5
# The form that every E2B SDK accepts.
_KEY = re.compile(r"e2b_[0-9a-f]{40}")


class ApiKey(Model):
    """What is stored about a key: its name, and the owner and namespace that it acts for."""

    name: str
    owner: str
    namespace: str
    created_at: str | None = None
    revoked_at: str | None = None


_REVOKED_KEYS = TypeAdapter(dict[str, ApiKey])


def new_key() -> str:
    return f"e2b_{secrets.token_hex(20)}"


def hash_of(key: str) -> str | None:
    """None for what cannot be a key. A key has 160 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(key.encode()).hexdigest() if _KEY.fullmatch(key) else None


async def read_keys(hub: Kube, system_namespace: str) -> dict[str, ApiKey]:
    """Returns the stored keys by their hashes."""
    return valid_keys(await read_secret(hub, system_namespace, API_KEYS))


async def store_key(hub: Kube, system_namespace: str, key: str, grant: ApiKey) -> None:
    key_hash = hash_of(key)
    assert key_hash
    entry = grant.model_copy(update={"created_at": format_time(time.time())}).encode().decode()

    def with_it(values: Values) -> Values:
        if len(values.keys() - {REVOKED, NOTES}) >= MAX_KEYS:
            raise SandfleetError(Code.QUOTA_EXCEEDED, f"there are {MAX_KEYS} keys, which is the limit")
        return values | {key_hash: entry}

    await change_secret(hub, system_namespace, API_KEYS, with_it)


async def remove_keys(hub: Kube, system_namespace: str, hashes: list[str]) -> None:
    def without_them(values: Values) -> Values:
        now = {"revoked_at": format_time(time.time())}
        gone = {
            key_id(each): key.model_copy(update=now)
            for each, key in valid_keys(values).items()
            if each in hashes
        }
        revoked = _REVOKED_KEYS.dump_json(dict(list((revoked_keys(values) | gone).items())[-MAX_REVOKED:]))
        return {k: v for k, v in values.items() if k not in hashes} | {REVOKED: revoked.decode()}

    await change_secret(hub, system_namespace, API_KEYS, without_them)


def revoked_keys(values: Values) -> dict[str, ApiKey]:
    """By their ids."""
    try:
        return _REVOKED_KEYS.validate_json(values.get(REVOKED, "{}"))
    except ValidationError:
        return {}


def valid_keys(values: Values) -> dict[str, ApiKey]:
    """An entry that was spoilt by hand admits nobody, and spoils no other."""
    grants = {}
    for key_hash, entry in values.items():
        with contextlib.suppress(ValidationError):
            grant = ApiKey.model_validate_json(entry)
            if is_identifier(grant.owner) and grant.namespace:
                grants[key_hash] = grant
    return grants
