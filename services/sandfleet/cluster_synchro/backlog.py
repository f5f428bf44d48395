"""The changes of one resource that have been read and are not yet stored. The newest of each object wins."""

import asyncio
from dataclasses import dataclass, field
from itertools import islice

from sandfleet.kube import Json

BATCH_OBJECTS = 1000
BATCH_BYTES = 16 << 20

Place = tuple[str, str]
"""A namespace and a name."""


@dataclass
class Batch:
    """The changes that one transaction stores."""

    puts: list[Json] = field(default_factory=list)
    deletes: list[Place] = field(default_factory=list)
    position: int = 0


class Backlog:
    def __init__(self) -> None:
        self._changes: dict[Place, tuple[Json | None, int, int]] = {}  # the object, its sequence and size
        self._bytes = 0
        self._added = 0
        self._stored = 0
        self._changed = asyncio.Event()

    def add(self, place: Place, obj: Json | None, sequence: int, size: int) -> None:
        """None stands for its deletion."""
        if superseded := self._changes.pop(place, None):
            self._bytes -= superseded[2]
        self._changes[place] = (obj, sequence, size)
        self._bytes += size
        self._added = sequence
        self._changed.set()

    async def take(self) -> Batch:
        """At once, however few there are: batches grow only while the last one is being stored."""
        while not self._changes:
            await self._next_change()
        batch, limit = Batch(), self._bytes - BATCH_BYTES
        for place in list(islice(self._changes, BATCH_OBJECTS)):
            obj, batch.position, size = self._changes.pop(place)
            if obj is None:
                batch.deletes.append(place)
            else:
                batch.puts.append(obj)
            self._bytes -= size
            if self._bytes <= limit:
                break
        self._changed.set()
        return batch

    def note_stored(self, batch: Batch) -> None:
        self._stored = batch.position
        self._changed.set()

    async def room(self) -> None:
        while len(self._changes) >= BATCH_OBJECTS or self._bytes >= BATCH_BYTES:
            await self._next_change()

    @property
    def is_flushed(self) -> bool:
        return self._stored >= self._added

    async def flushed(self) -> None:
        """Until all that has been added so far is stored."""
        added = self._added
        while self._stored < added:
            await self._next_change()

    async def _next_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()
