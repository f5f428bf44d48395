"""From an API key to its owner and namespace."""

import asyncio
import time
from collections import OrderedDict

from sandfleet.e2b_api.errors import ApiError
from sandfleet.kube import Kube, KubeError
from sandfleet.resources.api_keys import ApiKey, find_key, hash_of

FRESH_SECONDS = 5
MAX_KNOWN = 10_000
MAX_STRANGERS = 64
RECHECK_SECONDS = 2


class Keys:
    """While the hub is down, a key that worked goes on working, since nobody can revoke it (G10)."""

    def __init__(self, hub: Kube, system_namespace: str) -> None:
        self._hub = hub
        self._namespace = system_namespace
        self._known: OrderedDict[str, tuple[ApiKey, float]] = OrderedDict()
        self._lookups: dict[str, asyncio.Task[ApiKey | KubeError | None]] = {}

    async def admit(self, key: str) -> ApiKey:
        key_hash = hash_of(key)
        grant = await self._grant_for(key_hash) if key_hash else None
        if grant is None:
            raise ApiError(401, "X-API-KEY is missing or is not a key; `sandfleet keys create` makes one")
        return grant

    async def _grant_for(self, key_hash: str) -> ApiKey | None:
        known = self._known.get(key_hash)
        if known and time.monotonic() - known[1] < FRESH_SECONDS:
            return known[0]
        if key_hash not in self._lookups:
            if not known and len(self._lookups) >= MAX_STRANGERS:
                raise ApiError(503, "too many unknown keys are being looked up", may_retry=True)
            self._lookups[key_hash] = asyncio.create_task(self._look_up(key_hash, known and known[0]))
        found = await asyncio.shield(self._lookups[key_hash])
        if isinstance(found, KubeError):  # Its text is not for strangers.
            raise ApiError(503, "the key cannot be checked, as Kubernetes does not answer", may_retry=True)
        return found

    async def _look_up(self, key_hash: str, before: ApiKey | None) -> ApiKey | KubeError | None:
        asked_at = time.monotonic()
        try:
            async with asyncio.timeout(RECHECK_SECONDS if before else None):
                grant = await find_key(self._hub, self._namespace, key_hash)
        except (KubeError, TimeoutError) as error:
            if not before:
                return KubeError(str(error))
            grant, asked_at = before, time.monotonic()
        finally:
            del self._lookups[key_hash]
        self._known.pop(key_hash, None)
        if grant:
            self._known[key_hash] = (grant, asked_at)
            if len(self._known) > MAX_KNOWN:
                self._known.popitem(last=False)
        return grant
