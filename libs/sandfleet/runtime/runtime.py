"""What a running service is handed: its connections, and the machinery to build on them."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from importlib.metadata import version
from typing import Any, Generic, NoReturn, TypeVar

import structlog

from sandfleet.bus import Bus, BusError, StreamSpec
from sandfleet.bus.streams import ensure_stream, keep_limits, stream_info
from sandfleet.kube import HUB, Json, Key, Kube, Resource, Unavailable
from sandfleet.messages.internal import ServiceStatus
from sandfleet.resources.fleet.offloading import source_by_name
from sandfleet.resources.keys.signing import Keyring
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.caching.store import T
from sandfleet.runtime.controller.reconciler import Reconcile, Reconciler
from sandfleet.runtime.controller.retries import Retries
from sandfleet.runtime.controller.worker_groups import Lanes
from sandfleet.runtime.election.shard_replica import Membership
from sandfleet.runtime.service import Service
from sandfleet.runtime.settings import KubeSettings, Settings
from sandfleet.runtime.telemetry.event_stream import Events

RETRY_SECONDS = 0.25
STREAM_CHECK_SECONDS = 2

R = TypeVar("R")
S = TypeVar("S", bound=Settings, covariant=True)

log = structlog.get_logger()


class Runtime(Generic[S]):
    def __init__(
        self, service: Service, settings: S, bus: Bus, clusters: dict[str, Kube], tasks: asyncio.TaskGroup
    ) -> None:
        self.service = service
        self.settings = settings
        self.bus = bus
        self.clusters = clusters
        self.events = Events(bus, service.name)
        self.waiting_for: dict[str, str] = {"start": "the service to start"}
        """Why the service is not ready, by the part that says so."""
        self.queues: list[Callable[[], int]] = []
        """Each counts work that waits."""
        self.serves_without_nats = False
        self._version = version("sandfleet")
        keys = getattr(settings, "signing_keys", None)
        self._key_fingerprints = Keyring(keys.get_secret_value()).fingerprints() if keys else {}
        self._tasks = tasks
        self._caches: dict[Cache[Any], Callable[[str], bool]] = {}
        """With the clusters in which each is wanted."""
        self._following: dict[tuple[Cache[Any], str], asyncio.Task[NoReturn]] = {}
        self._optional: set[Cache[Any]] = set()
        self.unreachable: dict[str, str] = {}
        """Why, for each connected member that does not answer."""
        self._scoped: set[Cache[Any]] = set()
        self.takes_retry: Callable[[Key], bool] = lambda key: self.owns(key.namespace)
        self.owns_in_member: Callable[[str], bool] = self.owns
        """For a service that knows which namespace of the hub a member's namespace mirrors."""
        self.membership: Membership | None = None
        self._retries: Retries | None = None
        if isinstance(settings, KubeSettings):
            if service.elected:
                self.membership = Membership(service, settings, clusters[HUB], bus, self.reload_caches)
            if service.reconciles:
                self._retries = Retries(
                    bus,
                    service.retry_stream,
                    service.retry_subjects,
                    settings.stream_replicas,
                    lambda key: self.takes_retry(key),
                )

    def kube(self, cluster: str) -> Kube:
        if cluster not in self.clusters:
            raise Unavailable(f"cluster {cluster} is not connected")
        return self.clusters[cluster]

    def spawn(self, work: Coroutine[Any, Any, R]) -> asyncio.Task[R]:
        """Run `work` until the service stops. If it fails, so does the process."""
        return self._tasks.create_task(work)

    def cache(
        self,
        resource: Resource,
        read: Callable[[str, Json], T],
        *,
        labels: str = "",
        where: Callable[[str], bool] = lambda _: True,
        all_shards: bool = False,
        optional: bool = False,
    ) -> Cache[T]:
        """`labels` spares the watcher other objects, but some may still come if another cache wants them.

        `where` picks among the connected clusters. When its answers change, call `adjust_caches`.
        It keeps only this shard's namespaces and what has no namespace, unless it is for `all_shards`.
        The service is ready, and acts, without one that is `optional`.
        """
        assert isinstance(self.settings, KubeSettings)
        assert resource in self.service.all_caches, (
            f"{self.service.name} does not declare a cache of {resource}"
        )
        cache = Cache(
            self.bus, self.kube, resource, read, labels=labels, stale_seconds=self.settings.stale_seconds
        )
        cache.hub_namespaces = self.settings.hub_namespaces
        self._caches[cache] = where
        if optional:
            self._optional.add(cache)
        if not all_shards:
            self._scoped.add(cache)
            cache.admits = self._admission()
        self.adjust_caches()
        return cache

    def adjust_caches(self) -> None:
        """Follows what is wanted now, and drops the rest."""
        self._drop(self._following.keys() - self._wanted())
        for cache, cluster in self._wanted() - self._following.keys():
            self._following[cache, cluster] = self.spawn(cache.follow(cluster))

    def reload_caches(self, *, members_only: bool = False) -> None:
        """For when they should hold other namespaces. They are stale until they do."""
        for cache in self._scoped:
            cache.admits = self._admission()
        scoped = {(cache, cluster) for cache, cluster in self._following if cache in self._scoped}
        self._drop({place for place in scoped if not members_only or place[1] != HUB})
        self.adjust_caches()

    def _wanted(self) -> set[tuple[Cache[Any], str]]:
        clusters = () if self.membership and self.membership.is_idle else self.clusters
        return {(cache, name) for cache, where in self._caches.items() for name in clusters if where(name)}

    def _drop(self, places: set[tuple[Cache[Any], str]]) -> None:
        for cache, cluster in places:
            # A listener may have had it dropped already.
            if following := self._following.pop((cache, cluster), None):
                following.cancel()
                cache.drop(cluster)

    def _admission(self) -> Callable[[str, str], bool] | None:
        if self.membership is None or self.membership.is_whole:
            return None
        return lambda cluster, namespace: (self.owns if cluster == HUB else self.owns_in_member)(namespace)

    def owns(self, namespace: str) -> bool:
        """What has no namespace counts under the empty name, and a mirror under its source."""
        return self.membership is None or self.membership.owns(source_by_name(namespace))

    @property
    def leading(self) -> bool:
        return self.membership is None or self.membership.leading

    def loaded(self, cluster: str) -> bool:
        return cluster in self.clusters and all(cache.loaded(cluster) for cache in self._caches_of(cluster))

    def may_act(self, cluster: str) -> bool:
        """Whether creating and deleting on the word of the caches is allowed right now."""
        return (
            self.leading
            and cluster in self.clusters
            and cluster not in self.unreachable
            and all(cache.fresh(cluster) for cache in self._caches_of(cluster))
        )

    def _caches_of(self, cluster: str) -> Iterator[Cache[Any]]:
        return (
            cache
            for cache in self._caches
            if (cache, cluster) in self._following and cache not in self._optional
        )

    def reconciler(
        self,
        reconcile: Reconcile,
        *,
        keys: Callable[[], Iterable[Key]],
        workers: int | Lanes,
        otherwise: Reconcile | None = None,
        now: Callable[[], float] = time.time,
    ) -> Reconciler:
        """A number of `workers` is for each cluster."""
        assert self._retries, f"{self.service.name} does not declare that it reconciles"
        lanes = self._lane_for_each_cluster(workers) if isinstance(workers, int) else workers
        reconciler = Reconciler(
            reconcile,
            keys=keys,
            lanes=lanes,
            retries=self._retries,
            owns=self.owns,
            otherwise=otherwise,
            now=now,
        )
        self.queues.append(lambda: reconciler.queued)
        return reconciler

    def _lane_for_each_cluster(self, workers: int) -> Lanes:
        return Lanes(
            names=self.clusters.keys,
            of=lambda key: key.cluster,
            workers=lambda _: workers,
            may_act=self.may_act,
        )

    async def lead(self, work: Callable[[], Coroutine[Any, Any, object]]) -> NoReturn:
        assert self.membership, f"{self.service.name} does not declare that it is elected"
        await self.membership.lead(work)

    async def persist(self, part: str, work: Callable[[Callable[[], object]], Awaitable[object]]) -> NoReturn:
        """Run `work` again whenever NATS fails it. The service is unready until it calls its argument."""
        self.waiting_for[part] = part
        try:
            while True:
                try:
                    await work(lambda: self.waiting_for.pop(part, None))
                except BusError as error:
                    problem = f"{part}: {error}"
                    if self.waiting_for.get(part) != problem:
                        log.info("waiting", what=problem)
                    self.waiting_for[part] = problem
                    await asyncio.sleep(RETRY_SECONDS)
        finally:
            self.waiting_for.pop(part, None)

    def own_stream(self, spec: StreamSpec) -> None:
        """Keep a stream in existence that needs no refilling."""

        async def keep(ready: Callable[[], object]) -> NoReturn:
            await ensure_stream(self.bus, spec)
            ready()
            while True:
                await asyncio.wait([self.bus.interrupted], timeout=STREAM_CHECK_SECONDS)
                info = await stream_info(self.bus, spec.name)
                if spec.first_bytes and spec.first_bytes < spec.max_bytes:
                    await keep_limits(self.bus, spec, info)

        self.spawn(self.persist(f"stream {spec.name}", keep))

    def status(self) -> ServiceStatus:
        caches = [status for cache in self._caches for status in cache.statuses()]
        waiting_for = list(self.waiting_for.values())
        # A member's silence must not take a service out of rotation.
        waiting_for += [
            f"a fresh cache of {cache.resource}: {cache.problem(HUB) or 'it is behind the stream'}"
            for cache in self._caches_of(HUB)
            if not cache.fresh(HUB)
        ]
        if self.membership and self.membership.problem:
            waiting_for.append(self.membership.problem)
        if not self.bus.connected and not self.serves_without_nats:
            waiting_for = [f"NATS at {self.bus.address}: {self.bus.last_error or 'connecting'}"]
        return ServiceStatus(
            service=self.service.name,
            instance=self.settings.instance,
            version=self._version,
            waiting_for=waiting_for,
            leader=self.membership.leading if self.membership else None,
            shard=(self.membership.shard or None) if self.membership else None,
            caches=caches,
            queued=sum(count() for count in self.queues),
            retry_backlog=self._retries.failing if self._retries else 0,
            signing_keys=self._key_fingerprints,
            failing_writes=self.bus.failing_writes.errors(),
        )

    async def status_with_retries(self) -> ServiceStatus:
        status = self.status()
        if self._retries:
            status.retry_backlog, status.retries = await self._retries.backlog()
        return status
