"""The installation's sealing keys, which the first claimer to need them makes."""

import asyncio
import contextlib
import math
import time

from sandfleet.kube import Conflict, Kube, Unavailable
from sandfleet.kube.resource import SECRETS
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.resources import names
from sandfleet.resources.keys.generated import new_signing_key, read_secret
from sandfleet.resources.keys.sealing import FIELD, SECRET_NAME, Cipher, SealingKeys, Unreadable, key_id_of

CACHED_SECONDS = 5


class SealingKeyring:
    """Its methods raise `KubeError`, and `data_loss` for a key that is missing or damaged."""

    def __init__(self, hub: Kube, system_namespace: str) -> None:
        self._hub = hub
        self._namespace = system_namespace
        self._keys: SealingKeys | None = None
        self._read_at = -math.inf
        self._reading = asyncio.Lock()

    async def unwrap(self, wrapped: str, owner: str) -> Cipher:
        asked_at = time.monotonic()
        with contextlib.suppress(Unavailable):  # Nobody can have changed them meanwhile.
            await self._refresh(asked_at - CACHED_SECONDS)
        with contextlib.suppress(Unreadable):
            return self._unwrap(wrapped, owner)
        await self._refresh(asked_at)  # A rotation may have come in between.
        with contextlib.suppress(Unreadable):
            return self._unwrap(wrapped, owner)
        raise self._lost(f"lacks the key {key_id_of(wrapped)}, which sealed the secrets of {owner}")

    async def new_owner_key(self, owner: str) -> str:
        """Never from keys in memory, one of which may have been retired."""
        keys = await self._read()
        if keys is None:
            # New keys would hide the loss, and be overwritten when the old ones are restored.
            is_in_use = bool([each async for each in self._hub.items(names.SECRET_SETS)])
            if not is_in_use:
                await self._create()
            keys = await self._read()
        if keys is None:
            raise self._lost("is missing or empty")
        return keys.new_owner_key(owner)

    def _unwrap(self, wrapped: str, owner: str) -> Cipher:
        if self._keys is None:
            raise Unreadable
        return self._keys.unwrap(wrapped, owner)

    async def _refresh(self, since: float) -> None:
        async with self._reading:
            if self._read_at < since:
                asked_at = time.monotonic()
                self._keys, self._read_at = await self._read(), asked_at

    async def _read(self) -> SealingKeys | None:
        text = (await read_secret(self._hub, self._namespace, SECRET_NAME)).get(FIELD)
        try:
            return SealingKeys(text) if text else None
        except ValueError:
            raise self._lost(f"has malformed {FIELD}") from None

    async def _create(self) -> None:
        labels = {names.MANAGED_BY_LABEL: names.MANAGER}
        meta = {"namespace": self._namespace, "name": SECRET_NAME, "labels": labels}
        with contextlib.suppress(Conflict):
            await self._hub.create(SECRETS, {"metadata": meta, "stringData": {FIELD: new_signing_key()}})

    def _lost(self, problem: str) -> SandfleetError:
        return SandfleetError(
            Code.DATA_LOSS,
            f"the Secret {self._namespace}/{SECRET_NAME} {problem}. An administrator must restore it from "
            "a backup, or delete the SecretSets that `sandfleet sealing-keys list` shows as lost",
        )
