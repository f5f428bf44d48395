"""The verbs about announced demand. The pool autoscaler does what they ask for."""

import asyncio
import contextlib
import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass

from sandfleet.claimer.state.owners import Owners
from sandfleet.claimer.state.pools import Pools
from sandfleet.claimer.state.templates import Templates
from sandfleet.kube import HUB, Conflict, Key, Kube
from sandfleet.messages.announcements import (
    AnnouncementInfo,
    AnnouncementReply,
    AnnouncementRequest,
    AnnouncementsReply,
    AnnouncementsRequest,
    AnnouncementState,
    ExpectRequest,
)
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.resources import names
from sandfleet.resources.sandboxes.announcement import Announcement, announcement_name
from sandfleet.resources.sandboxes.pool import Pool
from sandfleet.resources.schemas.announcement_models import AnnouncementSpec
from sandfleet.runtime.caching.cache import Cache

MAX_LIVE_PER_OWNER = 100
MAX_STORED_PER_OWNER = 1000
PER_PAGE = 100
# Less than a client waits before it repeats its request.
VERDICT_SECONDS = 2
NOT_SEEN = "pool-autoscaler has not looked at it yet"


@dataclass(eq=False)
class AnnouncementOperations:
    hub: Kube
    cache: Cache[Announcement]
    owners: Owners
    pools: Pools
    templates: Templates
    now: Callable[[], float]

    def __post_init__(self) -> None:
        self._by_owner = self.cache.index(lambda each: each.spec.owner if each.spec.id else None)
        self._changed = asyncio.Event()

    def on_change(self, old: Announcement | None, new: Announcement | None) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def expect(self, owner: str, request: ExpectRequest) -> AnnouncementReply:
        self.owners.policy(owner).check_namespace(owner, request.namespace)
        made = self._find(owner, request.id) or await self._create(owner, request)
        if _terms_of(made) != _terms_in(request):
            raise SandfleetError(
                Code.CONFLICT, f"announcement {request.id} was made before with another body"
            )
        made = await self._judged(made)
        if made.state is AnnouncementState.REFUSED:
            await self.cache.remove(made)  # So that its id can be used for a smaller one.
            raise SandfleetError(Code.QUOTA_EXCEEDED, made.status.message, retryable=False)
        return AnnouncementReply(announcement=self._describe(made))

    async def get(self, owner: str, request: AnnouncementRequest) -> AnnouncementReply:
        return AnnouncementReply(announcement=self._describe(self._get(owner, request.id)))

    async def list_announcements(self, owner: str, request: AnnouncementsRequest) -> AnnouncementsReply:
        later = (each for each in self._owned(owner) if (each.spec.id or "") > request.page_token)
        page = heapq.nsmallest(PER_PAGE, later, key=lambda each: each.spec.id or "")
        return AnnouncementsReply(
            announcements=[self._describe(each) for each in page],
            next_page_token=page[-1].spec.id if len(page) == PER_PAGE else None,
        )

    async def cancel(self, owner: str, request: AnnouncementRequest) -> AnnouncementReply:
        """It stays stored, so that a late copy of its request does not make it again."""
        while not (found := self._get(owner, request.id)).ending(self.now()):
            await self.cache.write(found, {"spec": {"cancelled": True}})
        return AnnouncementReply(announcement=self._describe(found))

    async def _create(self, owner: str, request: ExpectRequest) -> Announcement:
        pool = await self._find_pool(owner, request)
        await self._make_room(owner)
        spec = AnnouncementSpec(
            pool=pool.key.name,
            count=request.count,
            in_seconds=int(request.in_seconds),
            hold_seconds=math.ceil(request.hold_seconds),
            owner=owner,
            any_owner=request.any_owner,
            id=request.id,
            template=request.template,
            max_sandboxes=self.owners.policy(owner).max_sandboxes,
        )
        key = Key(HUB, request.namespace, announcement_name(owner, request.id))
        obj = {
            "apiVersion": names.ANNOUNCEMENTS.api_version,
            "kind": "Announcement",
            "metadata": {"namespace": key.namespace, "name": key.name, "labels": {names.OWNER_LABEL: owner}},
            "spec": spec.plain(),
        }
        try:
            self.cache.apply_response(HUB, await self.hub.create(names.ANNOUNCEMENTS, obj))
        except Conflict:
            await self.cache.get_live_json(key)
        if made := self.cache.get(key):
            return made
        raise SandfleetError(Code.UNAVAILABLE, f"announcement {request.id} was deleted as it was made")

    async def _find_pool(self, owner: str, request: ExpectRequest) -> Pool:
        name = (
            request.pool or (await self.templates.find(owner, request.namespace, request.template or "")).pool
        )
        return await self.pools.find(Key(HUB, request.namespace, name), owner)

    async def _make_room(self, owner: str) -> None:
        stored, now = self._owned(owner), self.now()
        ended = [each for each in stored if each.ending(now)]
        if len(stored) - len(ended) >= MAX_LIVE_PER_OWNER:
            message = f"{owner} has {MAX_LIVE_PER_OWNER} announcements that have not ended, which is the most"
            raise SandfleetError(Code.QUOTA_EXCEEDED, message)
        excess = len(stored) + 1 - MAX_STORED_PER_OWNER
        for oldest in heapq.nsmallest(excess, ended, key=lambda each: each.created_at):
            await self.cache.remove(oldest, unchanged=False)

    async def _judged(self, made: Announcement) -> Announcement:
        """With its first status, if that comes soon."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(VERDICT_SECONDS):
                while made.state is AnnouncementState.PENDING:
                    if (latest := self.cache.get(made.key)) is None:
                        raise SandfleetError(Code.UNAVAILABLE, f"announcement {made.spec.id} was deleted")
                    if (made := latest).state is AnnouncementState.PENDING:
                        await self._changed.wait()
        return made

    def _owned(self, owner: str) -> list[Announcement]:
        if not self.cache.loaded(HUB):
            raise SandfleetError(Code.UNAVAILABLE, f"announcements are not loaded: {self.cache.problem(HUB)}")
        return list(self._by_owner[owner])

    def _find(self, owner: str, announcement_id: str) -> Announcement | None:
        return next((each for each in self._owned(owner) if each.spec.id == announcement_id), None)

    def _get(self, owner: str, announcement_id: str) -> Announcement:
        if found := self._find(owner, announcement_id):
            return found
        raise SandfleetError(Code.NOT_FOUND, f"{owner} has no announcement {announcement_id}")

    def _describe(self, each: Announcement) -> AnnouncementInfo:
        spec, status, state = each.spec, each.status, each.ending(self.now()) or each.state
        fields = spec.plain() | {"namespace": each.key.namespace, "state": state, "used": status.used}
        if state is each.state:
            fields |= status.plain() | {"message": status.message or NOT_SEEN}
        return AnnouncementInfo.model_validate(fields | {"dueAt": each.due_at, "endsAt": each.ends_at})


def _terms_of(made: Announcement) -> tuple[object, ...]:
    spec = made.spec
    target = made.key.namespace, None if spec.template else spec.pool, spec.template
    return *target, spec.count, spec.in_seconds, spec.hold_seconds, spec.any_owner


def _terms_in(request: ExpectRequest) -> tuple[object, ...]:
    target = request.namespace, request.pool, request.template
    return *target, request.count, int(request.in_seconds), math.ceil(request.hold_seconds), request.any_owner
