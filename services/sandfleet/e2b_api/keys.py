"""From an API key to its owner and namespace."""

import asyncio
import math
import time
from collections.abc import Callable

from sandfleet.e2b_api.errors import ApiError
from sandfleet.e2b_api.templates.upload_links import UploadLink, not_issued
from sandfleet.kube import Kube, KubeError
from sandfleet.resources.keys.api_keys import CACHED_SECONDS, ApiKey, hash_of, read_keys

RECHECK_SECONDS = 2


class Keys:
    """While the hub is down, a key that worked goes on working, since nobody can revoke it (G10)."""

    def __init__(self, hub: Kube, system_namespace: str) -> None:
        self._hub = hub
        self._namespace = system_namespace
        self._known: dict[str, ApiKey] = {}
        self._read_at = -math.inf
        self._could_read = False
        self._reading = asyncio.Lock()

    async def admit(self, key: str) -> tuple[str, ApiKey]:
        """Returns the key's hash, and what is stored under it."""
        key_hash = hash_of(key)
        if key_hash and (found := await self._look_up(lambda: key_hash)):
            return found
        raise ApiError(401, "X-API-KEY is missing or is not a key; `sandfleet keys create` makes one")

    async def admit_upload(self, link: UploadLink) -> tuple[str, ApiKey]:
        """The same for the key to whose holder the link was given."""
        found = await self._look_up(
            lambda: next((each for each in self._known if each.startswith(link.key_id)), "")
        )
        if not found:
            raise not_issued()
        link.check(found[0], time.time())
        return found

    async def _look_up(self, pick: Callable[[], str]) -> tuple[str, ApiKey] | None:
        # An unknown key may have been made a moment ago.
        await self._read_since(time.monotonic() - (CACHED_SECONDS if pick() in self._known else 0))
        if grant := self._known.get(key_hash := pick()):
            return key_hash, grant
        if not self._could_read:
            raise ApiError(503, "the key cannot be checked, as Kubernetes does not answer", may_retry=True)
        return None

    async def _read_since(self, moment: float) -> None:
        """All who wait share the next read, so strangers cause one at a time."""
        if self._read_at >= moment:
            return
        async with self._reading:
            if self._read_at >= moment:
                return
            began = time.monotonic()
            try:
                async with asyncio.timeout(RECHECK_SECONDS if self._known else None):
                    self._known = await read_keys(self._hub, self._namespace)
                self._read_at, self._could_read = began, True
            except (KubeError, TimeoutError):
                self._read_at, self._could_read = time.monotonic(), False
