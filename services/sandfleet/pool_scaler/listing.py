"""Lists a namespace's sandboxes once in a term: the last leader's final writes may not be in our cache."""

import asyncio

from sandfleet.resources.names import POOL_LABEL
from sandfleet.resources.sandboxes.sandbox import Sandbox
from sandfleet.runtime.caching.cache import Cache


class NamespaceListing:
    """Its pools share it, since the API server may read the whole namespace even for one pool's list."""

    def __init__(self, sandboxes: Cache[Sandbox], cluster: str, namespace: str) -> None:
        self._sandboxes = sandboxes
        self._place = (cluster, namespace)
        self._turn = asyncio.Lock()
        self._is_done = False

    async def once(self) -> None:
        async with self._turn:
            if not self._is_done:
                cached = (s for s in self._sandboxes.values() if s.warm_pool_id and s.key[:2] == self._place)
                await self._sandboxes.relist(*self._place, POOL_LABEL, cached)
                self._is_done = True
