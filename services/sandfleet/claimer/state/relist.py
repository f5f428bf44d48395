"""Lists an owner's sandboxes afresh, where missing one would give a wrong answer that is final.

A claimer that was frozen or cut off can get a request before the news of the claim that it follows.
"""

import asyncio
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.state.clusters import ClusterSelection
from sandfleet.kube import HUB, KubeError, Unavailable
from sandfleet.resources.names import CLAIM_LABEL, OWNER_LABEL
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.tasks import for_each


@dataclass
class _Listing:
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    began_at: float = -math.inf
    left_out: Sequence[str] = ()


class Relister:
    """Lists claimed sandboxes from the API servers into the cache."""

    def __init__(self, sandboxes: Cache[CachedSandbox], clusters: ClusterSelection) -> None:
        self._sandboxes = sandboxes
        self._clusters = clusters
        self._listings: WeakValueDictionary[str | None, _Listing] = WeakValueDictionary()

    async def relist_owner(self, owner: str | None, seconds: float) -> Sequence[str]:
        """None stands for every owner. An owner has one list at a time, which all who wait for it share.

        Returns the members that were left out for being silent. After a `KubeError`, the cache has still
        taken in what the other clusters answered.
        """
        asked_at, listing = time.monotonic(), self._listings.setdefault(owner, _Listing())
        try:
            async with asyncio.timeout(seconds), listing.turn:
                if listing.began_at <= asked_at:
                    began_at, silent = time.monotonic(), self._clusters.silent()
                    labels = f"{OWNER_LABEL}={owner}" if owner else CLAIM_LABEL
                    if errors := await self._list_in(self._clusters.reachable(), labels):
                        raise next(iter(errors.values()))
                    listing.began_at, listing.left_out = began_at, silent
                return listing.left_out
        except TimeoutError:
            raise Unavailable(f"the sandboxes could not be listed within {seconds} s") from None

    async def relist_claimed(self) -> None:
        """Claims must not wait for a member, so only the hub's error is raised."""
        await self._clusters.wait_until_connected()
        if error := (await self._list_in(self._clusters.connected(), CLAIM_LABEL)).get(HUB):
            raise error

    async def _list_in(self, clusters: list[str], labels: str) -> dict[str, KubeError]:
        """The errors, by cluster. No cluster's failure ends another's list."""
        errors: dict[str, KubeError] = {}

        async def relist(cluster: str) -> None:
            try:
                await self._sandboxes.relist(cluster, "", labels)
            except KubeError as error:
                errors[cluster] = error

        await for_each(clusters, relist, at_once=len(clusters))
        return errors
