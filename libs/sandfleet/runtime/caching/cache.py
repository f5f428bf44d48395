"""A service's own copy of one resource, fed from the watcher's streams, and how fresh it is."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import orjson
import structlog

from sandfleet.bus import Bus, BusError, Delivery, StreamReader
from sandfleet.kube import HUB, Conflict, Json, Key, Kube, NotFound, Resource
from sandfleet.kube.client import MERGE_PATCH
from sandfleet.messages.internal import Beat, CacheStatus, WatchReport
from sandfleet.messages.subjects import NOBODY
from sandfleet.runtime.caching.following import Following
from sandfleet.runtime.caching.store import Store, T
from sandfleet.runtime.caching.watch_client import Watch
from sandfleet.runtime.signals import Signal

MAX_API_SILENCE_SECONDS = 150
# Set on an object that the watcher has cut down, for `read` to see.
PARTIAL = "sandfleet.io/partial"

log = structlog.get_logger()


@dataclass
class _ClusterState:
    """Times are this process's monotonic clock, taken before asking, so they never flatter."""

    owns: Callable[[str], bool] | None
    """Other namespaces are dropped by their subject, unread."""
    loaded: bool = False
    has_last_known: bool = False
    confirmed_at: float = -math.inf
    heard_at: float = -math.inf
    problem: str | None = None

    def stale_at(self, stale_seconds: float) -> float:
        return min(self.confirmed_at + stale_seconds, self.heard_at + MAX_API_SILENCE_SECONDS)


class Cache(Store[T]):
    """One resource in several clusters. `CacheSet.add` makes a cache, and explains the options."""

    def __init__(
        self,
        bus: Bus,
        kube: Callable[[str], Kube],
        resource: Resource,
        read: Callable[[str, Json], T],
        *,
        labels: str = "",
        stale_seconds: float,
        hub_namespaces: Sequence[str] = (),
        serve_stale_members: bool = False,
        emit_final_state: Callable[[T], bool] | None = None,
        get_from_server: Callable[[Key], Awaitable[Json | None]] | None = None,
        keeps: Callable[[T], bool] | None = None,
        following: Following | None = None,
    ) -> None:
        super().__init__()
        self.resource = resource
        self.became_loaded: Signal[[]] = Signal()
        self.freshness_changed: Signal[[]] = Signal()
        """It has become loaded, fresh or stale in some cluster."""
        self._hub_namespaces = hub_namespaces
        self._serve_stale_members = serve_stale_members
        self._emit_final_state = emit_final_state
        self._get_from_server = get_from_server or (lambda key: kube(key.cluster).get(resource, *key[1:]))
        self._bus = bus
        self._kube = kube
        self._read = read
        self._keeps = keeps
        self._labels = labels
        self._stale_seconds = stale_seconds
        self._following = following or Following(bus, stale_seconds)
        self._clusters: dict[str, _ClusterState] = {}
        self._sizes: Counter[str] = Counter()
        self._expiry: asyncio.TimerHandle | None = None
        self._expires_at = math.inf
        self.on_change(self._count)

    def loaded(self, cluster: str) -> bool:
        """Whether it has ever been complete. It then keeps its last contents, however stale."""
        return cluster in self._clusters and self._clusters[cluster].loaded

    def fresh(self, cluster: str) -> bool:
        state = self._clusters.get(cluster)
        return state is not None and time.monotonic() < state.stale_at(self._stale_seconds)

    def statuses(self) -> list[CacheStatus]:
        now = time.monotonic()
        return [
            CacheStatus(
                cluster=cluster,
                resource=str(self.resource),
                fresh=self.fresh(cluster),
                objects=self._sizes[cluster],
                heartbeat_seconds_ago=now - state.confirmed_at if state.loaded else None,
                heard_seconds_ago=now - state.heard_at if state.loaded else None,
                problem=state.problem,
            )
            for cluster, state in self._clusters.items()
        ]

    def apply_response(self, cluster: str, obj: Json) -> T:
        """Take in an object as the API server returned it."""
        item = self._read(cluster, obj)
        if cluster in self._clusters and (not self._keeps or self._keeps(item)):
            self.overlay(item, time.monotonic())
        return item

    def forget(self, item: T) -> None:
        """The API server has said that this object is gone."""
        self.overlay(item, time.monotonic(), deleted=True)

    async def get_live_json(self, key: Key) -> Json | None:
        """Ask the API server, and correct the cache by its answer."""
        cached = self.get(key)
        obj = await self._get_from_server(key)
        if obj:
            self.apply_response(key.cluster, obj)
        elif cached:
            self.forget(cached)
        return obj

    async def get_live(self, key: Key) -> T | None:
        """As `get_live_json`, but as an item."""
        obj = await self.get_live_json(key)
        return self._read(key.cluster, obj) if obj else None

    async def relist(
        self,
        cluster: str,
        namespace: str,
        labels: str,
        cached: Iterable[T] = (),
        *,
        on_item: Callable[[T], object] = lambda _: None,
    ) -> None:
        """Take in a list from the API server. Those of `cached` that it lacks are looked up one by one.

        `on_item` also sees the items that the cache does not keep.
        """
        missing = {item.key for item in cached}
        limited = self._hub_namespaces if cluster == HUB and not namespace else []
        kube = self._kube(cluster)
        for each in limited if limited and await kube.is_namespaced(self.resource) else [namespace]:
            async for obj in kube.items(self.resource, each, labels=labels):
                on_item(item := self.apply_response(cluster, obj))
                missing.discard(item.key)
        for key in missing:
            await self.get_live_json(key)

    async def write(
        self, item: T, patch: Json, *, subresource: str = "", content_type: str = MERGE_PATCH
    ) -> T | None:
        """Patch the object if it is still as cached. None if it had changed or gone."""
        cluster, namespace, name = item.key
        try:
            written = await self._kube(cluster).patch(
                self.resource,
                namespace,
                name,
                patch,
                version=item.version,
                subresource=subresource,
                content_type=content_type,
            )
        except (Conflict, NotFound):
            await self.get_live_json(item.key)
            return None
        return self.apply_response(cluster, written)

    async def write_status(self, item: T, status: Json) -> bool:
        return await self.write(item, {"status": status}, subresource="status") is not None

    async def remove(self, item: T, *, unchanged: bool = True, grace_seconds: int | None = None) -> bool:
        """Delete the object, by default only if it is still as cached. False if it had changed or gone."""
        cluster, namespace, name = item.key
        try:
            answer = await self._kube(cluster).delete(
                self.resource,
                namespace,
                name,
                uid=item.uid,
                version=item.version if unchanged else None,
                grace_seconds=grace_seconds,
            )
        except NotFound:
            self.forget(item)
            return False
        except Conflict:
            await self.get_live_json(item.key)
            return False
        # A Pod comes back without a version if another's deletion overtook this one. It is gone then.
        if {"deletionTimestamp", "resourceVersion"} <= answer["metadata"].keys():
            self.apply_response(cluster, answer)
        else:
            self.forget(item)
        return True

    def follow(
        self, cluster: str, owns: Callable[[str], bool] | None = None
    ) -> Coroutine[Any, Any, NoReturn]:
        """It counts as followed, and as stale, before the coroutine has started."""
        state = self._clusters[cluster] = _ClusterState(owns, problem="not loaded yet")
        return self._follow(cluster, state)

    def drop(self, cluster: str) -> None:
        """Once `follow` has been cancelled. Listeners see the cluster's objects go."""
        del self._clusters[cluster]
        self.swap(cluster, {}, ())
        self.drop_overlay(cluster, before=math.inf)

    def problem(self, cluster: str) -> str | None:
        return self._clusters[cluster].problem if cluster in self._clusters else "not followed"

    async def _follow(self, cluster: str, state: _ClusterState) -> NoReturn:
        while True:
            try:
                await self._replay_and_follow(cluster, state)
            except BusError as error:
                if state.problem != str(error):
                    log.info("cache is waiting", resource=str(self.resource), cluster=cluster, why=str(error))
                state.problem = str(error)
                with self._following.retrying(cluster) as seconds:
                    await asyncio.sleep(seconds)

    async def _replay_and_follow(self, cluster: str, state: _ClusterState) -> None:
        """Returns when the watcher starts a new epoch, which calls for a new replay."""
        items: dict[Key, T] = {}
        deletions: dict[Key, tuple[Key, str, int]] = {}
        replaying = True

        def receive(delivery: Delivery) -> None:
            if self._clusters.get(cluster) is not state:
                return None
            if state.owns:
                # A namespace's name needs no escape.
                namespace = delivery.subject.rsplit(".", 2)[1]
                if namespace != NOBODY and not state.owns(namespace):
                    return None
            change = self._decode(cluster, delivery)
            if isinstance(change, tuple):
                if not replaying:
                    self._show_last_state(cluster, change[0], delivery)
                    return self.delete(*change)
                items.pop(change[0], None)
                deletions[change[0]] = change
            elif change is not None and (not self._keeps or self._keeps(change)):
                if not replaying:
                    return self.put(change)
                items[change.key] = change
            return None

        def on_beat(asked_at: float, beat: Beat) -> bool:
            if is_current := beat.epoch == epoch and feed.position >= beat.sequence:
                self._confirm(cluster, state, asked_at, beat, None)
            return is_current

        watch, slots = self._watch(cluster), self._following.slots(cluster)
        try:
            asked_at, report = await self._ask(cluster)
        except BusError:
            if self._serve_stale_members and cluster != HUB and not (state.loaded or state.has_last_known):
                async with StreamReader(
                    self._bus, watch.stream, watch.subject_filter, receive, slots=slots
                ) as feed:
                    await feed.catch_up()
                self.swap(cluster, items, deletions.values())
                state.has_last_known = True
            raise
        async with StreamReader(
            self._bus, watch.stream, watch.subject_filter, receive, slots=slots, rests=True
        ) as feed:
            if feed.stream_created != report.stream_created:
                raise BusError(f"the watcher has yet to refill {watch.stream}")
            await feed.catch_up()
            self.swap(cluster, items, deletions.values())
            items, deletions, replaying, epoch = {}, {}, False, report.epoch
            while report.epoch == epoch:
                if await feed.reach(report.sequence, self._stale_seconds):
                    self._confirm(cluster, state, asked_at, report, report.error)
                await feed.follow_until(self._following.heartbeats.listen(watch.key, on_beat))
                asked_at, report = await self._ask_until_answered(cluster, state, feed)

    def _confirm(
        self,
        cluster: str,
        state: _ClusterState,
        asked_at: float,
        report: Beat | WatchReport,
        error: str | None,
    ) -> None:
        """The stream has been applied up to the report's sequence."""
        if self._writes:
            self.drop_overlay(cluster, before=asked_at - report.listed_seconds_ago)
        was_fresh = time.monotonic() < state.stale_at(self._stale_seconds)
        was_loaded, state.loaded, state.problem = state.loaded, True, error
        state.confirmed_at, state.heard_at = asked_at, asked_at - report.heard_seconds_ago
        if not was_loaded or (not was_fresh and self.fresh(cluster)):
            self._note_freshness()
        if not was_loaded:
            self.became_loaded.emit()

    def _note_freshness(self, *, is_due: bool = False) -> None:
        """A cache goes stale by the clock, so a timer waits for the first cluster in which it could."""
        now = time.monotonic()
        times = [state.stale_at(self._stale_seconds) for state in self._clusters.values()]
        has_changed = not is_due or any(self._expires_at <= at <= now for at in times)
        if self._expiry:
            self._expiry.cancel()
        self._expires_at = min((at for at in times if at > now), default=math.inf)
        if self._expires_at < math.inf:
            again = partial(self._note_freshness, is_due=True)
            self._expiry = asyncio.get_running_loop().call_later(self._expires_at - now + 0.01, again)
        if has_changed:
            self.freshness_changed.emit()

    def _count(self, old: T | None, new: T | None) -> None:
        if old is None and new is not None:
            self._sizes[new.key.cluster] += 1
        elif new is None and old is not None:
            self._sizes[old.key.cluster] -= 1

    async def _ask_until_answered(
        self, cluster: str, state: _ClusterState, feed: StreamReader
    ) -> tuple[float, WatchReport]:
        while True:
            try:
                return await self._ask(cluster)
            except BusError as error:
                state.problem = str(error)
                with self._following.retrying(cluster) as seconds:
                    await feed.follow_for(seconds)

    async def _ask(self, cluster: str) -> tuple[float, WatchReport]:
        asked_at = time.monotonic()
        report = await self._watch(cluster).renew()
        if not report.listed:
            raise BusError(report.error or "the watcher is still listing")
        return asked_at, report

    def _watch(self, cluster: str) -> Watch:
        return Watch(self._bus, cluster, self.resource, labels=self._labels)

    def _show_last_state(self, cluster: str, key: Key, delivery: Delivery) -> None:
        """The stream merges quick changes, so the tombstone alone may tell why the object went."""
        if self._emit_final_state and (item := self.get(key)) and self._emit_final_state(item):
            obj = orjson.loads(delivery.body)["object"]
            if "status" in obj:  # A tombstone that a list has led to is bare.
                self.put(self._read(cluster, obj))

    def _item_of(self, cluster: str, obj: Json) -> T:
        """The stream repeats each of our own writes, which need not be read again."""
        meta = obj["metadata"]
        known = self.get(Key(cluster, meta.get("namespace", ""), meta["name"]))
        if known and known.version == int(meta["resourceVersion"]) and known.uid == meta["uid"]:
            return known
        return self._read(cluster, obj)

    def _decode(self, cluster: str, delivery: Delivery) -> T | tuple[Key, str, int] | None:
        try:
            message = orjson.loads(delivery.body)
            obj = message["object"]
            if message["type"] == "delete":
                meta = obj["metadata"]
                return Key.of(cluster, obj), meta["uid"], int(meta["resourceVersion"])
            if message.get("partial"):
                obj[PARTIAL] = True
            return self._item_of(cluster, obj)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            log.warning("skipped an unreadable object", subject=delivery.subject, error=type(error).__name__)
            return None
