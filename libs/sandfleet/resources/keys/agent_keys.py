"""The keys that sign what is sent to agents. Pods get their public halves.

A Pod keeps the keys that it was made with, so these are not the signing keys: rotating those would strand
every warm sandbox (G11). Whichever service needs them first makes them.
"""

import asyncio
import base64
import math
import secrets
import time

from sandfleet.envd.signing import Signer
from sandfleet.kube import Conflict, Json, Kube, KubeError, Unavailable
from sandfleet.kube.resource import SECRETS
from sandfleet.resources import names
from sandfleet.resources.keys.signing import Keyring

SECRET_NAME = "sandfleet-agent-keys"
FIELD = "keys"
CACHED_SECONDS = 5


class AgentKeys:
    def __init__(self, hub: Kube, system_namespace: str) -> None:
        self._hub = hub
        self._namespace = system_namespace
        self._signer: Signer | None = None
        self._keys: Keyring | None = None
        self._read_at = -math.inf
        self._reading = asyncio.Lock()

    async def signer(self) -> Signer:
        """Raises `KubeError`."""
        async with self._reading:
            if self._signer is None or time.monotonic() - self._read_at > CACHED_SECONDS:
                try:
                    self._keys = await self._keyring()
                    self._signer = Signer(self._keys)
                except Unavailable:  # Nobody can have changed them meanwhile.
                    if self._signer is None:
                        raise
                self._read_at = time.monotonic()
            return self._signer

    async def secret(self, purpose: str) -> bytes:
        """32 bytes from the last key, so that a new key in front of it changes nothing."""
        await self.signer()
        assert self._keys
        return self._keys.derive(purpose)[self._keys.key_ids[-1]]

    async def _keyring(self) -> Keyring:
        secret = await self._hub.get(SECRETS, self._namespace, SECRET_NAME) or await self._create()
        try:
            return Keyring(base64.b64decode(secret.get("data", {}).get(FIELD, "")).decode())
        except ValueError as error:
            problem = "is not text" if isinstance(error, UnicodeError) else error
            raise KubeError(f"Secret {self._namespace}/{SECRET_NAME}: {FIELD} {problem}") from None

    async def _create(self) -> Json:
        labels = {names.MANAGED_BY_LABEL: names.MANAGER}
        secret = {
            "metadata": {"namespace": self._namespace, "name": SECRET_NAME, "labels": labels},
            "stringData": {FIELD: f"{secrets.token_hex(3)}:{secrets.token_hex(32)}"},
        }
        try:
            return await self._hub.create(SECRETS, secret)
        except Conflict:
            return await self._hub.call("GET", SECRETS.path(self._namespace, SECRET_NAME))
