"""Signing in. The console stores no session: each is a signed pass, checked again on every use."""

import time

from sandfleet.kube import Kube
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.resources.keys.api_keys import ApiKey, hash_of, read_keys
from sandfleet.resources.keys.cached import CachedKeys
from sandfleet.resources.keys.console import ADMIN, Pass, Purpose
from sandfleet.resources.keys.generated import CONSOLE_KEY, read_secret

SIGNED_OUT = "signed_out"
_REFUSALS = {
    "link": "this link has expired or was revoked. `sandfleet console` prints a new one",
    "session": "this session has expired, or its key was revoked",
}

Holder = tuple[str, ApiKey] | None
"""A key's hash and what it is for, or None for the administrator."""


class Sessions:
    def __init__(self, hub: Kube, system_namespace: str) -> None:
        self._api_keys = CachedKeys(lambda: read_keys(hub, system_namespace))
        self._signing_keys = CachedKeys(lambda: read_secret(hub, system_namespace, CONSOLE_KEY))

    async def for_key(self, key: str, purpose: Purpose) -> tuple[Pass, ApiKey]:
        key_hash = hash_of(key)
        if not key_hash or not (found := await self._api_keys.named(key_hash)):
            raise SandfleetError(SIGNED_OUT, "this is not a key. `sandfleet keys create` makes one")
        if not (signing_key := await self._signing_keys.starting_with("")):
            raise SandfleetError(Code.UNAVAILABLE, f"{CONSOLE_KEY} is missing: run `sandfleet install`")
        return Pass.issue(purpose, key_hash, signing_key, time.time()), found[1]

    async def for_link(self, text: str) -> tuple[Pass, ApiKey | None]:
        link, signing_key, holder = await self._check(text, "link")
        return Pass.issue("session", link.holder, signing_key, time.time()), holder[1] if holder else None

    async def admit(self, text: str) -> Holder:
        return (await self._check(text, "session"))[2]

    async def _check(self, text: str, purpose: Purpose) -> tuple[Pass, tuple[str, str], Holder]:
        given = Pass.parse(text)
        signing_key = await self._signing_keys.named(given.signer) if given else None
        if given and signing_key and given.is_valid(purpose, signing_key[1], time.time()):
            if given.holder == ADMIN:
                return given, signing_key, None
            if found := await self._api_keys.starting_with(given.holder):
                return given, signing_key, found
        raise SandfleetError(SIGNED_OUT, _REFUSALS[purpose] if text else "sign in first")
