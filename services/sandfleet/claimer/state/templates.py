"""Resolves the name of a built template to its pool."""

import asyncio
import contextlib
import math
import time
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakValueDictionary

from nats.aio.msg import Msg
from pydantic import ValidationError

from sandfleet.bus import Bus
from sandfleet.claimer.state.owners import Owners
from sandfleet.claimer.state.pools import Pools
from sandfleet.kube import HUB, Key, KubeError, NotServed
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.labels import is_subdomain
from sandfleet.messages.templates import DEFAULT_TAG, Reference
from sandfleet.resources import names
from sandfleet.resources.templates.objects import BuildPhase, BuildSummary, TemplateId
from sandfleet.resources.templates.resolving import not_resolved, resolve
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.sandboxes import build_news
from sandfleet.runtime.tasks import Spawn

LOOKUPS_AT_ONCE = 8


class Resolved(NamedTuple):
    pool: str
    built_from: str | None
    """The template's name and the build's id, with a colon between. None for an administrator's pool."""


@dataclass(eq=False)
class _Listing:
    """Of one template's builds, for as long as a claim waits for one."""

    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    last_began_at: float = -math.inf


@dataclass(eq=False)
class Templates:
    """Answers from the cache, unless that may lack a build of which the caller has heard."""

    bus: Bus
    spawn: Spawn
    cache: Cache[BuildSummary]
    pools: Pools
    owners: Owners

    def __post_init__(self) -> None:
        self._builds = self.cache.index(lambda build: build.template)
        self._lookups = asyncio.Semaphore(LOOKUPS_AT_ONCE)
        self._unread_news: dict[TemplateId, int] = {}
        self._listings = WeakValueDictionary[TemplateId, _Listing]()

    async def find(self, owner: str, namespace: str, text: str) -> Resolved:
        """A name that has no ready build may be that of a pool."""
        self.owners.policy(owner).check_namespace(owner, namespace)
        pool_name = text.removesuffix(f":{DEFAULT_TAG}")
        try:
            reference = Reference.parse(text)
        except ValueError as error:
            if not is_subdomain(pool_name):
                raise SandfleetError(Code.INVALID, f"template: {error}") from None
            reference = Reference(pool_name)  # A pool's name may have dots.
        template, pool_key = TemplateId(namespace, owner, reference.name), Key(HUB, namespace, pool_name)
        found = self._cached(template, reference, pool_key)
        # No template can take a pool's name, so a claim from a pool never waits for a list of builds.
        if found and (self.cache.loaded(HUB) if found.built_from is None else not self._may_lag(template)):
            return found
        await self._read(template)
        if found := self._cached(template, reference, pool_key):
            return found
        refusal = not_resolved(reference, self._builds[template])
        if self._builds[template] or not is_subdomain(pool_name):
            raise refusal
        with contextlib.suppress(SandfleetError):
            return Resolved((await self.pools.find(pool_key, owner)).key.name, None)
        raise SandfleetError(refusal.code, refusal.message + self.pools.hint(pool_key, owner))

    def _cached(self, template: TemplateId, reference: Reference, pool_key: Key) -> Resolved | None:
        builds = self._builds[template]
        if (build := resolve(reference, builds)) and build.pool:
            return Resolved(build.pool, f"{reference.name}:{build.id}")
        is_pool = self.pools.visible(pool_key, template.owner) and not any(each.is_ready for each in builds)
        return Resolved(pool_key.name, None) if is_pool else None

    def _may_lag(self, template: TemplateId) -> bool:
        is_building = any(each.phase == BuildPhase.BUILDING for each in self._builds[template])
        return is_building or template in self._unread_news or not self.cache.fresh(HUB)

    async def _read(self, template: TemplateId) -> None:
        """All who wait share the next list, so a burst of claims during a build costs only a few."""
        labels, asked_at = f"{names.BUILD_OF_LABEL}={template.key.name}", time.monotonic()
        listing = self._listings.setdefault(template, _Listing())
        async with listing.turn:
            if listing.last_began_at > asked_at:
                return
            async with self._lookups:
                began_at = time.monotonic()
                with contextlib.suppress(NotServed):  # A hub without the CRD has pools all the same.
                    await self.cache.relist(HUB, template.namespace, labels, self._builds[template])
                listing.last_began_at = began_at

    async def follow_news(self) -> None:
        async with self.bus.subscription(build_news.SUBJECT, self._receive):
            await asyncio.Future()

    async def _receive(self, message: Msg) -> None:
        with contextlib.suppress(ValidationError):
            news = build_news.BuildChanged.model_validate_json(message.data)
            key = Key(HUB, news.template.namespace, news.object_name)
            known = self.cache.get(key)
            is_known = known is None if news.version is None else known and known.version >= news.version
            if not is_known:
                self._unread_news[news.template] = self._unread_news.get(news.template, 0) + 1
                self.spawn(self._catch_up(news.template, key))

    async def _catch_up(self, template: TemplateId, key: Key) -> None:
        try:
            with contextlib.suppress(KubeError):  # The watcher brings the same later.
                async with self._lookups:
                    await self.cache.get_live_json(key)
        finally:
            if left := self._unread_news.pop(template) - 1:
                self._unread_news[template] = left
