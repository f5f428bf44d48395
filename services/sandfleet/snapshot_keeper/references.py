"""Which snapshots the pools, sandboxes and builds start from. Those are never removed (G12)."""

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from sandfleet.kube import Json, Key, Kube, NotServed
from sandfleet.resources import names
from sandfleet.resources.sandboxes.checkpoint import Checkpoint
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.signals import KeyedLocks, Signal
from sandfleet.snapshot_keeper.sandboxes import Placed

REFERRING = (names.SANDBOX_SETS, names.SANDBOX_TEMPLATES, names.TEMPLATE_BUILDS)
# A listing is large, and a full cache loses a layer for each new one. So a listing is believed for a while.
# That it shows a reference, which only delays a removal:
LISTING_SECONDS = 5
# That it shows none. A build holds its layer for at least 90 s after it has made a reference to it.
ABSENCE_SECONDS = 45


@dataclass(slots=True)
class Referrer:
    """What the cache keeps of a SandboxSet, a SandboxTemplate or a TemplateBuild."""

    key: Key
    uid: str
    version: int
    snapshot: str | None

    @classmethod
    def read(cls, cluster: str, obj: Json) -> Self:
        meta = obj["metadata"]
        return cls(Key.of(cluster, obj), meta["uid"], int(meta["resourceVersion"]), _snapshot_of(obj))


class References:
    """`changed` gives the id of a snapshot that has gained its first reference, or lost its last."""

    def __init__(
        self,
        hub: Kube,
        referrers: Sequence[Cache[Referrer]],
        sandboxes: Cache[Placed],
        hosts: Callable[[], list[str]],
    ) -> None:
        self.changed: Signal[[str]] = Signal()
        self._hub = hub
        self._sandboxes = sandboxes
        self._hosts = hosts
        self._counts: dict[tuple[str, str], int] = {}
        self._listings: dict[str, tuple[float, set[str | None]]] = {}
        """For each namespace, when it was listed and what was referred to."""
        self._listing_locks: KeyedLocks[str] = KeyedLocks()
        for cache in referrers:
            cache.on_change(
                lambda *both: self._move(*(each and (each.key.namespace, each.snapshot) for each in both))
            )
        sandboxes.on_change(
            lambda *both: self._move(*(each and (each.home[0], each.snapshot) for each in both))
        )

    def is_known_to(self, checkpoint: Checkpoint) -> bool:
        return (checkpoint.key.namespace, checkpoint.id) in self._counts

    async def may_exist_to(self, checkpoint: Checkpoint) -> bool:
        """Asks the hub's API server. A member whose sandboxes were never seen may have any."""
        if not all(map(self._sandboxes.loaded, self._hosts())):
            return True
        namespace = checkpoint.key.namespace
        async with self._listing_locks[namespace]:
            listed_at, found = self._listings.get(namespace, (-math.inf, set()))
            believed_seconds = LISTING_SECONDS if checkpoint.id in found else ABSENCE_SECONDS
            if time.monotonic() - listed_at > believed_seconds:
                found = await self._list(namespace)
        return checkpoint.id in found or self.is_known_to(checkpoint)

    async def _list(self, namespace: str) -> set[str | None]:
        now, found = time.monotonic(), set[str | None]()
        for resource in (*REFERRING, names.SANDBOXES):
            with contextlib.suppress(NotServed):
                found |= {_snapshot_of(obj) async for obj in self._hub.items(resource, namespace)}
        recent = {name: each for name, each in self._listings.items() if now - each[0] <= ABSENCE_SECONDS}
        self._listings = recent | {namespace: (now, found)}
        return found

    def _move(self, old: tuple[str, str | None] | None, new: tuple[str, str | None] | None) -> None:
        for place, change in ((new, 1), (old, -1)):
            if old != new and place and (snapshot := place[1]):
                before = self._counts.pop((place[0], snapshot), 0)
                if before + change:
                    self._counts[place[0], snapshot] = before + change
                if not (before and before + change):
                    self.changed.emit(snapshot)


def _snapshot_of(obj: Json) -> str | None:
    """A finished build no longer needs its base."""
    status = obj.get("status", {})
    built = status.get("base") if status.get("phase") == "Building" else status.get("result")
    snapshot: str | None = (built or obj.get("spec", {}).get("preparation") or {}).get("snapshot")
    return snapshot
