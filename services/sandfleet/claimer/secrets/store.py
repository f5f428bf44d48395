"""Each owner's SecretSet. It is one object, so its limits are exact and one version covers it all."""

import asyncio
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Self
from weakref import WeakValueDictionary

from sandfleet.claimer.audit.secrets import SecretAudit
from sandfleet.claimer.secrets.keyring import SealingKeyring
from sandfleet.kube import HUB, Conflict, Json, Key, Kube
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.resources import names
from sandfleet.resources.keys.sealing import Cipher, secret_set_name
from sandfleet.resources.schemas.secret_models import SecretSetSpec, StoredSecret
from sandfleet.runtime.audit.callers import current_actor
from sandfleet.runtime.caching.cache import PARTIAL, Cache
from sandfleet.runtime.signals import KeyedLocks

MAX_SECRETS = 1000
# An object must fit into one NATS message.
MAX_STORED_BYTES = 512 << 10
WRITE_TRIES = 20

ByName = dict[str, StoredSecret]


@dataclass(frozen=True, slots=True)
class SecretSet:
    key: Key
    uid: str
    version: int
    owner: str
    wrapped_key: str
    by_reference: Mapping[str, StoredSecret]
    is_partial: bool
    """The watcher had to cut it down."""
    audit_trail: str | None = None

    @classmethod
    def read(cls, cluster: str, obj: Json) -> Self:
        meta, spec = obj["metadata"], obj.get("spec", {})
        stored = map(StoredSecret.model_validate, spec.get("secrets", ()))
        return cls(
            Key.of(cluster, obj),
            meta["uid"],
            int(meta["resourceVersion"]),
            spec.get("owner", ""),
            spec.get("key", ""),
            {each.reference: each for each in stored},
            PARTIAL in obj,
            meta.get("annotations", {}).get(names.AUDIT_ANNOTATION),
        )

    def by_name(self) -> ByName:
        return {each.name: each for each in self.by_reference.values()}


@dataclass
class _Reading:
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    began_at: float = -math.inf
    found: SecretSet | None = None


class SecretStore:
    def __init__(
        self, hub: Kube, cache: Cache[SecretSet], keyring: SealingKeyring, audit: SecretAudit
    ) -> None:
        self._audit = audit
        self._hub = hub
        self._cache = cache
        self._keyring = keyring
        self._readings: WeakValueDictionary[str, _Reading] = WeakValueDictionary()
        self._writing: KeyedLocks[str] = KeyedLocks()

    async def cached(self, owner: str) -> SecretSet | None:
        found = self._cache.get(_key_of(owner))
        return found if found and not found.is_partial else await self.live(owner)

    async def live(self, owner: str) -> SecretSet | None:
        """With every write that was answered before the call. Those who wait together share one request."""
        asked_at, reading = time.monotonic(), self._readings.setdefault(owner, _Reading())
        async with reading.turn:
            if reading.began_at <= asked_at:
                began_at = time.monotonic()
                reading.found, reading.began_at = await self._cache.get_live(_key_of(owner)), began_at
            return reading.found

    async def cipher(self, secret_set: SecretSet, owner: str) -> Cipher:
        """Raises `data_loss` if its key is lost, or was made for another owner."""
        return await self._keyring.unwrap(secret_set.wrapped_key, owner)

    async def ensure(self, owner: str) -> SecretSet:
        """Makes an empty set, with the owner's key, if there is none."""
        for _ in range(WRITE_TRIES):
            if found := await self.live(owner):
                return found
            obj = {
                "apiVersion": names.SECRET_SETS.api_version,
                "kind": "SecretSet",
                "metadata": {"name": secret_set_name(owner), "labels": {names.OWNER_LABEL: owner}},
                "spec": SecretSetSpec(owner=owner, key=await self._keyring.new_owner_key(owner)).plain(),
            }
            try:
                return self._cache.apply_response(HUB, await self._hub.create(names.SECRET_SETS, obj))
            except Conflict:
                continue
        raise _contended(owner)

    async def change(self, owner: str, edit: Callable[[ByName, Cipher], StoredSecret]) -> StoredSecret:
        """Stores what `edit` makes of the secrets, and returns its result. It runs again after a conflict."""
        async with self._writing[owner]:
            for _ in range(WRITE_TRIES):
                present = await self.ensure(owner)
                before, after = present.by_name(), present.by_name()
                result = edit(after, await self.cipher(present, owner))
                if after == before:
                    return result
                if after.keys() >= before.keys():
                    check_limits(owner, after)
                secrets = [after[name].plain() for name in sorted(after)]
                patch = self._audit.noting(
                    {"spec": {"secrets": secrets}},
                    owner,
                    present.uid,
                    present.audit_trail,
                    (before, after),
                    current_actor.get(),
                )
                if await self._cache.write(present, patch):
                    return result
        raise _contended(owner)


def _key_of(owner: str) -> Key:
    return Key(HUB, "", secret_set_name(owner))


def check_limits(owner: str, secrets: ByName) -> None:
    if len(secrets) > MAX_SECRETS:
        problem = f"{owner} has {MAX_SECRETS} secrets, which is the limit"
    elif sum(len(each.encode()) for each in secrets.values()) > MAX_STORED_BYTES:
        problem = f"the secrets of {owner} would take over {MAX_STORED_BYTES >> 10} KiB, which is the limit"
    else:
        return
    raise SandfleetError(Code.QUOTA_EXCEEDED, f"{problem}: delete some", retryable=False)


def _contended(owner: str) -> SandfleetError:
    return SandfleetError(Code.OVERLOADED, f"too many requests are changing the secrets of {owner}")
