"""Lists an owner's sandboxes afresh, where missing one would give a wrong answer that is final.

A claimer that was frozen or cut off can get a request before the news of the claim that it follows.
"""

import asyncio
import math
import time
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from sandfleet.claimer.hosts import Hosts
from sandfleet.claimer.locks import Claimable
from sandfleet.kube import KubeError, Unavailable
from sandfleet.resources.names import CLAIM_LABEL, OWNER_LABEL
from sandfleet.runtime.cache import Cache
from sandfleet.runtime.tasks import for_each


@dataclass
class _Listing:
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    began_at: float = -math.inf


class CatchingUp:
    def __init__(self, sandboxes: Cache[Claimable], hosts: Hosts) -> None:
        self._sandboxes = sandboxes
        self._hosts = hosts
        self._listings: WeakValueDictionary[str | None, _Listing] = WeakValueDictionary()

    async def on(self, owner: str | None, seconds: float) -> None:
        """None stands for every owner. An owner has one list at a time, which all who wait for it share.

        After a `KubeError`, the cache has still taken in what the other clusters answered.
        """
        asked_at, listing = time.monotonic(), self._listings.setdefault(owner, _Listing())
        try:
            async with asyncio.timeout(seconds), listing.turn:
                if listing.began_at <= asked_at:
                    began_at = time.monotonic()
                    await self._list_everywhere(f"{OWNER_LABEL}={owner}" if owner else CLAIM_LABEL)
                    listing.began_at = began_at
        except TimeoutError:
            raise Unavailable(f"the sandboxes could not be listed within {seconds} s") from None

    async def _list_everywhere(self, labels: str) -> None:
        clusters, errors = self._hosts.reachable(), list[KubeError]()

        async def list_in(cluster: str) -> None:
            try:
                await self._sandboxes.relist(cluster, "", labels)
            except KubeError as error:
                errors.append(error)

        await for_each(clusters, list_in, at_once=len(clusters))
        if errors:
            raise errors[0]
