"""Following a list of sandboxes. Events say which to ask about, and a list now and then finds the rest."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

import orjson
from nats.aio.msg import Msg

from sandfleet.bus import Denied
from sandfleet.client.connection import as_sandfleet_error
from sandfleet.client.link import Link
from sandfleet.messages import subjects
from sandfleet.messages.replies import ListReply, SandboxInfo
from sandfleet.messages.requests import MAX_LISTED_IDS, ListRequest

GATHER_SECONDS = 0.25
# An event can be ahead of the claimer's cache, so its sandbox is asked about once more.
SECOND_LOOK_SECONDS = 1.5
RELIST_SECONDS = 5
# Longer lists are read more rarely, so that a watch at rest costs a claimer no more than this.
RELISTED_PER_SECOND = 200
MAX_NAMED = 5 * MAX_LISTED_IDS

S = TypeVar("S", bound=SandboxInfo)


@dataclass(frozen=True)
class SandboxChanges(Generic[S]):
    """How a list of sandboxes has changed. Both lists are empty after a look that found nothing new."""

    changed: list[S]
    """Those that are new or different."""
    gone: list[str]
    """The ids of those that have left the list."""
    is_complete: bool
    """False while the first list is still arriving."""


class KnownSandboxes:
    """What a watch has told its caller so far, as a hash for each sandbox."""

    def __init__(self) -> None:
        self.hashes: dict[str, int] = {}

    def take(self, found: Iterable[SandboxInfo]) -> list[SandboxInfo]:
        """Returns those that are new or different."""
        changed = []
        for info in found:
            if self.hashes.get(info.id) != (digest := hash(info.encode())):
                self.hashes[info.id] = digest
                changed.append(info)
        return changed

    def drop(self, ids: Iterable[str]) -> list[str]:
        """Returns those that were known."""
        return [each for each in ids if self.hashes.pop(each, None) is not None]


class Watch:
    """One caller's watch of what `request` lists. `owner` narrows the events, and None stands for all."""

    def __init__(self, link: Link, verb: str, request: ListRequest, owner: str | None) -> None:
        self._link = link
        self._verb = verb
        self._request = request
        self._events = f"{subjects.EVENTS}.{owner or '*'}.>"
        self._known = KnownSandboxes()
        self._is_complete = False
        self._due: dict[str, list[float]] = {}
        """For each sandbox that an event named, when to ask about it."""
        self._relist_at = 0.0

    async def changes(self) -> AsyncGenerator[SandboxChanges[SandboxInfo]]:
        bus = await self._link.connected()
        # In a task of its own, since a refused subscription cancels the task that holds it.
        listening = asyncio.create_task(self._listen())
        interrupted = bus.interrupted
        try:
            while True:
                if interrupted.done():  # Events were lost with the connection.
                    interrupted, self._relist_at = bus.interrupted, 0
                if time.monotonic() >= self._relist_at:
                    async with contextlib.aclosing(self._relist()) as pages:
                        async for page in pages:
                            yield page
                elif ids := self._take_due():
                    yield await self._look_at(ids)
                if (await asyncio.wait([listening], timeout=GATHER_SECONDS))[0]:
                    listening.result()
        finally:
            listening.cancel()
            await asyncio.gather(listening, return_exceptions=True)

    async def _listen(self) -> None:
        try:
            async with (await self._link.connected()).subscription(self._events, self._note):
                await asyncio.Future()
        except Denied as error:
            raise as_sandfleet_error(error) from None

    async def _note(self, message: Msg) -> None:
        with contextlib.suppress(ValueError, LookupError, TypeError):
            about = orjson.loads(message.data)["data"]
            if about["owner"] and subjects.is_identifier(about["sandbox"]):
                now = time.monotonic()
                self._due[about["sandbox"]] = [now, now + SECOND_LOOK_SECONDS]
        if len(self._due) > MAX_NAMED:
            self._due, self._relist_at = {}, 0

    def _take_due(self) -> list[str]:
        now = time.monotonic()
        ids = [each for each, times in self._due.items() if times[0] <= now][:MAX_LISTED_IDS]
        for each in ids:
            if later := self._due.pop(each)[1:]:
                self._due[each] = later
        return ids

    async def _look_at(self, ids: list[str]) -> SandboxChanges[SandboxInfo]:
        found = await self._link.list_all(self._verb, self._request.model_copy(update={"ids": ids}))
        gone = self._known.drop(set(ids) - {info.id for info in found})
        return SandboxChanges(self._known.take(found), gone, is_complete=True)

    async def _relist(self) -> AsyncGenerator[SandboxChanges[SandboxInfo]]:
        unseen, self._relist_at = set(self._known.hashes), float("inf")
        async for page in self._link.pages(self._verb, self._request.model_copy(), ListReply):
            unseen.difference_update(info.id for info in page.sandboxes)
            gone = [] if page.next_page_token else self._known.drop(unseen)
            self._is_complete |= not page.next_page_token
            yield SandboxChanges(self._known.take(page.sandboxes), gone, self._is_complete)
        rest = RELIST_SECONDS + len(self._known.hashes) / RELISTED_PER_SECOND
        self._relist_at = min(self._relist_at, time.monotonic() + rest)
