"""Open watches, from their first event to their end."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, NoReturn

from aiohttp import web

from sandfleet.inventory.model import InventoryError, VersionGone
from sandfleet.inventory.query import Cursor
from sandfleet.runtime.tasks import race, wait_for_event
from sandfleet.search import metrics
from sandfleet.search.events import Stored, error_event
from sandfleet.search.feed import BATCH_BYTES, POLL_SECONDS, Batch, Feed
from sandfleet.search.fleet import FleetCache
from sandfleet.search.grants import Grant
from sandfleet.search.settings import SearchSettings
from sandfleet.search.status import Refusal
from sandfleet.search.twins import PAGE_OBJECTS, TwinFinder, Twins
from sandfleet.search.versions import version_in, version_text
from sandfleet.search.watch_request import WatchRequest

if TYPE_CHECKING:
    from sandfleet.inventory.reader import InventoryReader

BOOKMARK_SECONDS = 30
QUERIES_AT_ONCE = 4
SURE_ROOM_BYTES = 16 << 10
"""A write of this much into an empty buffer does not wait."""

_REASONS = {401: "denied", 403: "denied", 410: "expired"}


class Watches:
    """What the watches of a replica share."""

    def __init__(self, reader: "InventoryReader", fleets: FleetCache, settings: SearchSettings) -> None:
        self.reader = reader
        self.fleets = fleets
        self.settings = settings
        self.feed = Feed(reader)
        self.turns = asyncio.Semaphore(QUERIES_AT_ONCE)
        """For their queries, so that lists get the other connections."""
        self.twins = TwinFinder(reader, self.turns)
        self.stopping = asyncio.Event()


class _Stalled(Exception):
    """The caller does not take what it is sent."""


class Watch:
    def __init__(self, shared: Watches, asked: WatchRequest, review: Callable[[], Awaitable[Grant]]) -> None:
        """`review` checks the caller's token and rights again."""
        self._shared = shared
        self._asked = asked
        self._review = review
        self._response = web.StreamResponse()
        self._transport: asyncio.Transport | None = None
        self._version: int | None = None
        """All up to here has been written. None until the initial events have."""
        self._catalog_version = 0
        """A catalog from before this may lack a source whose objects have been sent."""

    async def serve(self, request: web.BaseRequest, headers: list[tuple[str, str]]) -> web.StreamResponse:
        self._response.headers.extend(headers)
        self._transport, reason = request.transport, "closed"
        try:
            await self._response.prepare(request)
            ending, last_line = await self._run() if request.method == "GET" else (reason, b"")
            await self._write(last_line)
            async with asyncio.timeout(self._shared.settings.watch_stall_seconds):
                await self._response.write_eof()
            reason = ending
        except (_Stalled, TimeoutError, ConnectionError) as error:
            reason = "closed" if isinstance(error, ConnectionError) else "slow"
            if request.transport:
                request.transport.abort()
        finally:
            metrics.ENDED_WATCHES.labels(reason).inc()
        return self._response

    async def _run(self) -> tuple[str, bytes]:
        """Why it has ended, and its last line."""
        stopping = self._shared.stopping
        try:
            with self._shared.feed.watching(self._asked.resource):
                await race(
                    self._send_events(),
                    self._send_bookmarks(),
                    self._keep_reviewing(),
                    wait_for_event(stopping, self._asked.options.seconds),
                )
        except VersionGone:
            why = "the inventory no longer has the changes since this watch's resourceVersion; list again"
            return "expired", error_event(Refusal(410, why))
        except InventoryError as error:
            return "unavailable", error_event(Refusal(503, str(error)))
        except Refusal as refusal:
            return _REASONS.get(refusal.code, "unavailable"), error_event(refusal)
        return "shutdown" if stopping.is_set() else "timeout", self._bookmark()

    async def _send_events(self) -> NoReturn:
        asked, hint = self._asked, None
        if asked.options.version and not asked.options.sends_initial_events:
            version = version_in(asked.options.version, asked.grant)
        else:
            version = await self._send_initial_events()
        self._version = self._catalog_version = version
        while True:
            batch = await self._shared.feed.after(asked.resource, version, hint)
            if batch.has_new_source:
                self._catalog_version = batch.version
            lines = await self._lines_for(batch)
            self._version, version, hint = batch.version, batch.version, batch.hint
            del batch  # A caller that is slow holds only its lines.
            await self._write(lines)

    async def _send_initial_events(self) -> int:
        """Returns the version from which the changes bring them up to date."""
        shared, asked = self._shared, self._asked
        fleet = await shared.fleets.get(max_age=0)
        if not fleet.head:
            raise Refusal(503, "the inventory has no change log yet; cluster-synchro makes it")
        if not asked.options.sends_initial_events:
            return fleet.head.version
        query, version = asked.query_in(fleet), 0
        cursor: Cursor | None = Cursor()
        while cursor:
            async with shared.turns:
                head = None if version else fleet.head
                page = await shared.reader.page(
                    query, cursor, limit=PAGE_OBJECTS, max_bytes=BATCH_BYTES, catalog_head=head
                )
            version, cursor = page.version or version, page.next
            await self._write(self._initial_lines(page.objects, None if cursor else version))
        if asked.options.marks_their_end:
            text = version_text(version, asked.grant)
            await self._write(asked.writer.bookmark(text, ends_initial_events=True))
        return version

    def _initial_lines(self, bodies: list[str], last_version: int | None) -> bytes:
        """Only the very last has our version. To resume from another would miss objects, and so gets 410."""
        objects = [Stored(body) for body in bodies]
        versions = [each.own_version if each.own_version.isdecimal() else "1" for each in objects]
        if objects and last_version:
            versions[-1] = version_text(last_version, self._asked.grant)
        event = self._asked.writer.event
        return b"".join(event(b"ADDED", *each) for each in zip(objects, versions, strict=True))

    async def _lines_for(self, batch: Batch) -> bytes:
        asked = self._asked
        events: list[tuple[bytes, Stored, int]] = []
        gone: list[Stored] = []
        for version, old, new in batch.changes:
            was_shown = old and asked.shows(old)
            if new and asked.shows(new):
                events.append((b"MODIFIED" if was_shown else b"ADDED", new, version))
            elif old and was_shown:
                events.append((b"DELETED", old, version))
                gone.append(old)
        twins = await self._twins_of(gone, batch.version) if gone else {}
        lines = []
        for kind, stored, version in events:
            text = version_text(version, asked.grant)
            if kind == b"DELETED" and (twin := twins.get((stored.cluster, stored.key))):
                # A caller who is cut off between the two must not go on from after the second.
                lines.append(asked.writer.event(kind, stored, version_text(version - 1, asked.grant)))
                lines.append(asked.writer.event(b"MODIFIED", twin, text))
            else:
                lines.append(asked.writer.event(kind, stored, text))
        return b"".join(lines)

    async def _twins_of(self, gone: list[Stored], version: int) -> Twins:
        while True:
            with contextlib.suppress(InventoryError):
                fleet = await self._shared.fleets.get()
                if not fleet.head or fleet.head.version < self._catalog_version:
                    fleet = await self._shared.fleets.get(max_age=0)
                return await self._shared.twins.find(self._asked.query_in(fleet), gone, version)
            await asyncio.sleep(POLL_SECONDS)

    async def _send_bookmarks(self) -> NoReturn:
        while True:
            await asyncio.sleep(BOOKMARK_SECONDS)
            await self._write(self._bookmark())

    def _bookmark(self) -> bytes:
        if self._version is None or not self._asked.options.sends_bookmarks:
            return b""
        return self._asked.writer.bookmark(version_text(self._version, self._asked.grant))

    async def _keep_reviewing(self) -> NoReturn:
        while True:
            await asyncio.sleep(self._shared.settings.review_seconds / 2)
            if (await self._review()).places != self._asked.grant.places:
                raise Refusal(410, "the caller's grant has changed; list again")

    async def _write(self, lines: bytes) -> None:
        """They are buffered before it first waits, so a cancelled write cuts no line."""
        if not lines:
            return
        if len(lines) <= SURE_ROOM_BYTES and self._transport and not self._transport.get_write_buffer_size():
            await self._response.write(lines)  # A timer for each watch and change would cost as much again.
            return
        try:
            async with asyncio.timeout(self._shared.settings.watch_stall_seconds):
                await self._response.write(lines)
        except TimeoutError:
            raise _Stalled from None
