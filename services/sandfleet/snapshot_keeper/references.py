"""Which snapshots the pools, sandboxes and builds start from. Those are never removed (G12)."""

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from sandfleet.kube import Json, Key, Kube, NotServed
from sandfleet.resources import names
from sandfleet.resources.sandboxes.checkpoint import Checkpoint
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.signals import Signal
from sandfleet.snapshot_keeper.sandboxes import Placed

REFERRING = (names.SANDBOX_SETS, names.SANDBOX_TEMPLATES, names.TEMPLATE_BUILDS)
# One listing serves a burst of removals. A build's hold on its layer lasts far longer.
LISTING_SECONDS = 5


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
        self._listed: tuple[str, float, set[str | None]] = "", 0, set()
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
        namespace, listed_at, found = self._listed
        if namespace != checkpoint.key.namespace or time.monotonic() - listed_at > LISTING_SECONDS:
            namespace, listed_at, found = checkpoint.key.namespace, time.monotonic(), set()
            for resource in (*REFERRING, names.SANDBOXES):
                with contextlib.suppress(NotServed):
                    found |= {_snapshot_of(obj) async for obj in self._hub.items(resource, namespace)}
            self._listed = namespace, listed_at, found
        return checkpoint.id in found or self.is_known_to(checkpoint)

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
