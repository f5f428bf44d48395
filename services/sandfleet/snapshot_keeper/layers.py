"""Keeps each owner's layers, which are the snapshots of templates' builds, within their budget."""

import asyncio
from collections.abc import Callable, Collection

from sandfleet.kube import Key
from sandfleet.resources.sandboxes.checkpoint import Checkpoint, Phase
from sandfleet.runtime.caching.store import Store
from sandfleet.runtime.signals import Signal

UNUSED_SECONDS = 7 * 86400
MAX_UNREFERENCED = 2000
GATHER_SECONDS = 0.25


def last_used(layer: Checkpoint) -> float:
    """A build holds each layer that it uses, and leaves the hold to lapse."""
    return max(layer.held_until, layer.created_at)


def beyond_budget(
    layers: Collection[Checkpoint], is_referenced: Callable[[Checkpoint], bool], most_bytes: int
) -> set[Key]:
    """The least recently used that nothing refers to, as many as must go for the rest to fit."""
    stored = [each for each in layers if each.phase is Phase.SUCCEEDED]
    spare = sorted((each for each in stored if not is_referenced(each)), key=last_used)
    excess_bytes, evicted = sum(each.size_bytes for each in stored) - most_bytes, set[Key]()
    for layer in spare:
        if excess_bytes <= 0 and len(spare) - len(evicted) <= MAX_UNREFERENCED:
            break
        excess_bytes -= layer.size_bytes
        evicted.add(layer.key)
    return evicted


class Layers:
    """`due` gives the layers that have come to lie beyond their owner's budget."""

    def __init__(
        self,
        checkpoints: Store[Checkpoint],
        is_referenced: Callable[[Checkpoint], bool],
        budget_of: Callable[[str], int],
    ) -> None:
        self.due: Signal[[Key]] = Signal()
        self._is_referenced = is_referenced
        self._budget_of = budget_of
        self._of_owner = checkpoints.index(lambda each: each.owner if each.layer else None)
        self._evicted: dict[str, set[Key]] = {}
        self._to_review: set[str] = set()

    def kept_until(self, layer: Checkpoint) -> float:
        """For a complete layer that nothing refers to."""
        is_evicted = layer.deleting or layer.key in self._evicted_of(layer.owner or "")
        return layer.held_until if is_evicted else last_used(layer) + UNUSED_SECONDS

    def review(self, owner: str) -> None:
        """To be called when the owner's layers, their references or its budget change."""
        self._evicted.pop(owner, None)
        if owner not in self._to_review:
            self._to_review.add(owner)
            asyncio.get_running_loop().call_later(GATHER_SECONDS, self._announce, owner)

    def _announce(self, owner: str) -> None:
        self._to_review.discard(owner)
        for key in self._evicted_of(owner):
            self.due.emit(key)

    def _evicted_of(self, owner: str) -> set[Key]:
        if owner not in self._evicted and (layers := self._of_owner[owner]):
            self._evicted[owner] = beyond_budget(layers, self._is_referenced, self._budget_of(owner))
        return self._evicted.get(owner, set())
