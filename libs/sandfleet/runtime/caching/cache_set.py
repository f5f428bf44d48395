"""All the caches of a service, and the clusters in which each is followed."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn, Protocol

from sandfleet.bus import Bus
from sandfleet.kube import HUB, Json, Key, Kube, Resource
from sandfleet.messages.internal import CacheStatus
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.caching.following import Following
from sandfleet.runtime.caching.store import T
from sandfleet.runtime.settings import KubeSettings, Settings
from sandfleet.runtime.signals import Signal

CacheIn = tuple[Cache[Any], str]
"""A cache and a cluster."""


class Scope(Protocol):
    """The clusters and namespaces that this replica serves."""

    def kube(self, cluster: str) -> Kube: ...
    def served_clusters(self) -> Iterable[str]: ...
    def owns(self, namespace: str) -> bool: ...
    @property
    def owns_everything(self) -> bool: ...


@dataclass(frozen=True)
class _Options:
    where: Callable[[str], bool]
    all_shards: bool
    optional: bool
    owns_in_member: Callable[[str], bool]


class CacheSet:
    """Makes caches, and starts and stops them as clusters come and go and as the shard changes."""

    def __init__(
        self,
        bus: Bus,
        settings: Settings,
        declared: Iterable[Resource],
        scope: Scope,
        tasks: asyncio.TaskGroup,
    ) -> None:
        self._bus = bus
        self._settings = settings
        self._declared = declared
        self._scope = scope
        self._tasks = tasks
        self._caches: dict[Cache[Any], _Options] = {}
        self._following: dict[CacheIn, asyncio.Task[NoReturn]] = {}
        self.changed: Signal[[]] = Signal()
        """The answers of `loaded` and `fresh` may have changed."""

    @cached_property
    def shared(self) -> Following:
        """Also for a service's other readers of the watcher's streams."""
        assert isinstance(self._settings, KubeSettings)
        following = Following(self._bus, self._settings.stale_seconds)
        self._tasks.create_task(following.heartbeats.run())
        return following

    def add(
        self,
        resource: Resource,
        read: Callable[[str, Json], T],
        *,
        labels: str = "",
        where: Callable[[str], bool] = lambda _: True,
        all_shards: bool = False,
        owns_in_member: Callable[[str], bool] | None = None,
        keeps: Callable[[T], bool] | None = None,
        optional: bool = False,
        serve_stale_members: bool = False,
        emit_final_state: Callable[[T], bool] | None = None,
        get_from_server: Callable[[Key], Awaitable[Json | None]] | None = None,
    ) -> Cache[T]:
        """A new cache of a resource that the service declares. `read` makes each object into an item.

        - `labels` spares the watcher other objects, but some may still come if another cache wants them.
        - `where` picks among the connected clusters. When its answers change, call `adjust`.
        - `all_shards` keeps every namespace. By default only this shard's namespaces are kept.
        - `owns_in_member` says which of a member's namespaces those are, if their names do not.
        - `keeps` picks among the items, also those that come from the API server.
        - `optional` lets the service be ready, and write, without this cache.
        - `serve_stale_members` shows what the stream has of a member that cannot be listed.
        - `emit_final_state` picks the items whose final state listeners see just before their deletion.
        - `get_from_server` replaces the plain GET with which one object is read.
        """
        assert isinstance(self._settings, KubeSettings)
        assert resource in self._declared, f"the service does not declare a cache of {resource}"
        cache = Cache(
            self._bus,
            self._scope.kube,
            resource,
            read,
            labels=labels,
            stale_seconds=self._settings.stale_seconds,
            hub_namespaces=self._settings.hub_namespaces,
            serve_stale_members=serve_stale_members,
            emit_final_state=emit_final_state,
            get_from_server=get_from_server,
            keeps=keeps,
            following=self.shared,
        )
        cache.freshness_changed.connect(self.changed.emit)
        self._caches[cache] = _Options(where, all_shards, optional, owns_in_member or self._scope.owns)
        self.adjust()
        return cache

    def adjust(self) -> None:
        """Follows what is wanted now, and drops the rest."""
        self._drop(self._following.keys() - self._wanted())
        for cache, cluster in self._wanted() - self._following.keys():
            options = self._caches[cache]
            owns = self._scope.owns if cluster == HUB else options.owns_in_member
            keeps_all = options.all_shards or self._scope.owns_everything
            following = cache.follow(cluster, None if keeps_all else owns)
            self._following[cache, cluster] = self._tasks.create_task(following)
        self.changed.emit()

    def reload(self, *, members_only: bool = False) -> None:
        """For when the caches should hold other namespaces. They are stale until they do."""
        sharded = [place for place in self._following if not self._caches[place[0]].all_shards]
        self._drop([place for place in sharded if not members_only or place[1] != HUB])
        self.adjust()

    def required_in(self, cluster: str) -> list[Cache[Any]]:
        """The caches that follow the cluster and are not optional."""
        caches = self._caches.items()
        return [cache for cache, how in caches if not how.optional and (cache, cluster) in self._following]

    def statuses(self) -> list[CacheStatus]:
        return [status for cache in self._caches for status in cache.statuses()]

    def _wanted(self) -> set[CacheIn]:
        clusters = self._scope.served_clusters()
        return {(cache, name) for cache, how in self._caches.items() for name in clusters if how.where(name)}

    def _drop(self, places: Iterable[CacheIn]) -> None:
        for cache, cluster in places:
            # A listener may have had it dropped already.
            if following := self._following.pop((cache, cluster), None):
                following.cancel()
                cache.drop(cluster)
