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

    async def on(self, owner: str | None) -> None:
        """None stands for every owner. An owner has one list at a time, which all who wait for it share."""
        asked_at, listing = time.monotonic(), self._listings.setdefault(owner, _Listing())
        labels = f"{OWNER_LABEL}={owner}" if owner else CLAIM_LABEL
        async with listing.turn:
            if listing.began_at <= asked_at:
                began_at, clusters = time.monotonic(), self._hosts.reachable()
                await for_each(
                    clusters, lambda each: self._sandboxes.relist(each, "", labels), at_once=len(clusters)
                )
                listing.began_at = began_at
