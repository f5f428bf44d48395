"""The change log, read once for all the watches of a replica."""

import asyncio
import contextlib
from collections import Counter, OrderedDict
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, NoReturn

import structlog
from nats.aio.msg import Msg

from sandfleet.bus import Bus, BusError
from sandfleet.inventory.model import Changes, InventoryError, VersionGone
from sandfleet.inventory.rows import resource_key
from sandfleet.kube import Resource
from sandfleet.messages import subjects
from sandfleet.runtime.tasks import wait_for_event
from sandfleet.search import metrics
from sandfleet.search.events import Stored

if TYPE_CHECKING:
    from sandfleet.inventory.reader import InventoryReader

POLL_SECONDS = 1
RESUBSCRIBE_SECONDS = 60
BATCH_BYTES = 256 << 10
KEPT_BYTES = 8 << 20
KEPT_BATCHES = 256

log = structlog.get_logger()


class Batch:
    """Changes of one resource, parsed."""

    def __init__(self, read: Changes, hint: asyncio.Event) -> None:
        self.version = read.version
        self.has_new_source = read.has_new_source
        self.size = sum(len(old or "") + len(new or "") for _, old, new in read.changes)
        self.changes = [
            (version, Stored(old) if old else None, Stored(new) if new else None)
            for version, old, new in read.changes
        ]
        self.hint = hint if read.is_latest else None
        """If nothing followed it when it was read: set once something may."""


_Start = tuple[str, int]
"""A resource, and the version that a batch follows."""


class Feed:
    """Each watch takes batches at its own pace, so nothing is queued for one that is slow.

    Watches at one version share the read of what follows. A read ends where another has begun, so a watch
    that is catching up joins those ahead of it.
    """

    def __init__(self, reader: "InventoryReader") -> None:
        self._reader = reader
        self._watches: Counter[str] = Counter()
        self._hints: dict[str, asyncio.Event] = {}
        self._reads: dict[_Start, tuple[asyncio.Task[Batch], list[asyncio.Future[None]]]] = {}
        self._kept: OrderedDict[_Start, Batch] = OrderedDict()
        self._kept_bytes = 0

    async def follow_hints(self, bus: Bus) -> NoReturn:
        """cluster-synchro says when it has stored something. Without that, watches are only later."""

        async def receive(message: Msg) -> None:
            if hint := self._hints.pop(message.data.decode(errors="replace"), None):
                hint.set()

        while True:
            try:
                async with bus.subscription(subjects.INVENTORY_CHANGED, receive):
                    await asyncio.Future()
            except BusError as error:
                log.warning("watches look for changes only once a second", error=str(error))
            await asyncio.sleep(RESUBSCRIBE_SECONDS)

    @contextlib.contextmanager
    def watching(self, resource: Resource) -> Iterator[None]:
        key = resource_key(resource)
        self._watches[key] += 1
        try:
            yield
        finally:
            self._watches[key] -= 1
            if not self._watches[key]:
                del self._watches[key]
                self._forget(key)

    async def after(self, resource: Resource, version: int, hint: asyncio.Event | None) -> Batch:
        """Waits until the log has gone past `version`. `hint` is the last batch's. Raises `VersionGone`."""
        start = resource_key(resource), version
        if kept := self._kept.get(start):
            return kept
        if start not in self._reads:
            task = asyncio.create_task(self._read(resource, version, hint))
            self._reads[start] = task, []
            task.add_done_callback(partial(self._finish, start))
        task, waiters = self._reads[start]
        waiters.append(waiter := asyncio.get_running_loop().create_future())
        try:
            await waiter
        except asyncio.CancelledError:
            waiters.remove(waiter)
            if not waiters and task.cancel():
                del self._reads[start]
            raise
        return task.result()

    async def _read(self, resource: Resource, version: int, hint: asyncio.Event | None) -> Batch:
        key = resource_key(resource)
        while True:
            if hint:
                await wait_for_event(hint, POLL_SECONDS)
            hint = self._hints.setdefault(key, asyncio.Event())
            ahead = (at for its_key, at in (*self._reads, *self._kept) if its_key == key and at > version)
            try:
                metrics.LOG_READS.inc()
                read = await self._reader.changes(
                    resource, version, max_bytes=BATCH_BYTES, until=min(ahead, default=None)
                )
            except VersionGone:
                self._forget(key)  # They may be of a history that the database has lost.
                raise
            except InventoryError:  # The replica's readiness reports it, and the log will still be there.
                await asyncio.sleep(POLL_SECONDS)
                hint = None
            else:
                if read.version != version:
                    return Batch(read, hint)

    def _finish(self, start: _Start, task: asyncio.Task[Batch]) -> None:
        failed = task.cancelled() or task.exception()
        its_task, waiters = self._reads.get(start, (None, []))
        if its_task is not task:  # All who waited have left.
            return
        del self._reads[start]
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)
        if not failed and start[0] in self._watches:
            self._kept[start] = task.result()
            self._kept_bytes += task.result().size
            while self._kept_bytes > KEPT_BYTES or len(self._kept) > KEPT_BATCHES:
                self._kept_bytes -= self._kept.popitem(last=False)[1].size

    def _forget(self, key: str) -> None:
        for start in [start for start in self._kept if start[0] == key]:
            self._kept_bytes -= self._kept.pop(start).size
