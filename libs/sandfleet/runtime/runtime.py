"""What a running service is handed: its connections, and the machinery to build on them."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from importlib.metadata import version
from typing import Any, Generic, NoReturn, TypeVar

import structlog
from prometheus_client.registry import Collector

from sandfleet.bus import Bus, BusError, StreamSpec
from sandfleet.bus.streams import ensure_stream, keep_limits, stream_info
from sandfleet.bus.ticks import until_tick
from sandfleet.kube import HUB, Key, Kube
from sandfleet.messages.internal import NetworkStatus, ServiceStatus
from sandfleet.messages.shards import ShardSpec
from sandfleet.resources.fleet.members import Member
from sandfleet.resources.fleet.offloading import source_by_name
from sandfleet.resources.keys.signing import Keyring
from sandfleet.resources.sharding.slices import namespaces_of
from sandfleet.runtime.caching.cache_set import CacheIn, CacheSet
from sandfleet.runtime.clusters.connections import Clusters
from sandfleet.runtime.clusters.members import MemberClusters
from sandfleet.runtime.controller.local_retries import LocalRetries
from sandfleet.runtime.controller.reconciler import HUB_KEY, Reconcile, Reconciler
from sandfleet.runtime.controller.retries import Retries
from sandfleet.runtime.election.shard_replica import ShardReplica
from sandfleet.runtime.service import Service
from sandfleet.runtime.settings import ClusterShardSettings, KubeSettings, Settings
from sandfleet.runtime.shard_scope import holds
from sandfleet.runtime.signals import KeyedEvents
from sandfleet.runtime.stopping import Stopping
from sandfleet.runtime.telemetry import collectors
from sandfleet.runtime.telemetry.event_stream import Events
from sandfleet.runtime.telemetry.kube_events import Recorder
from sandfleet.runtime.telemetry.readiness import Readiness

RETRY_SECONDS = 0.25
STREAM_CHECK_SECONDS = 2

R = TypeVar("R")
S = TypeVar("S", bound=Settings, covariant=True)

log = structlog.get_logger()


class Runtime(Generic[S]):
    """What a service's `run` function builds on: connections, caches, reconcilers, leadership and events."""

    def __init__(
        self,
        service: Service,
        settings: S,
        bus: Bus,
        clusters: Clusters,
        tasks: asyncio.TaskGroup,
        stopping: Stopping,
        spec: ShardSpec | None = None,
    ) -> None:
        """`spec` is for one term of a `ShardedRuntime`."""
        self._shard = spec.shard if spec else ""
        self.namespaces = str(namespaces_of(spec).of_namespaces) if spec else ""
        """In a service without a leader: the selector of this shard's namespaces. Empty for all."""
        self.service = service
        self.settings = settings
        self.bus = bus
        self.clusters = clusters
        self.caches = CacheSet(bus, settings, service.all_caches, self, tasks)
        self.cache = self.caches.add
        self.events = Events(bus, service.name)
        self.recorder = Recorder(clusters.kube, service.event_source or f"sandfleet-{service.name}")
        self.readiness = Readiness()
        self.stopping = stopping
        self.in_service = asyncio.Event()
        """Set once the service should take requests. A term leaves them to the old one until it is ready."""
        if spec is None:
            self.in_service.set()
        self.retiring = asyncio.Event()
        """Set shortly before a term ends. The service should then take no more requests."""
        self.replica: ShardReplica | None = None
        self.network_statuses: Callable[[], list[NetworkStatus]] = list
        self._started = self.readiness.gate("the service to start")
        self._tasks = tasks
        self._version = version("sandfleet")
        keys = getattr(settings, "signing_keys", None)
        self._key_fingerprints = Keyring(keys.get_secret_value()).fingerprints() if keys else {}
        self._queues: list[Callable[[], int]] = []
        self._hosts: MemberClusters | None = None
        self._retries: Retries | LocalRetries | None = None
        self._collectors: list[Collector] = []
        self._waiters: KeyedEvents[None] = KeyedEvents()
        clusters.changed.connect(self.caches.adjust)
        clusters.health_changed.connect(lambda _: self._waiters.notify(None))
        self.caches.changed.connect(lambda: self._waiters.notify(None))
        if isinstance(settings, KubeSettings) and service.elected:
            self.replica = ShardReplica(service, settings, clusters.kube(HUB), bus)
            self.replica.slice_changed.connect(self.caches.reload)
        if self.namespaces:
            self._retries = LocalRetries()
        elif isinstance(settings, KubeSettings) and service.reconciles:
            stream, prefix = service.retry_stream, service.retry_subjects
            self._retries = Retries(bus, stream, prefix, settings.stream_replicas, tasks, self._takes_retry)

    async def run(self) -> None:
        """Starts what the service declares, and then the service's own work."""
        self.spawn(self.events.run())
        self.spawn(self.recorder.run())
        if self.service.serves_hosts:
            self._hosts = self.connect_members(
                lambda member: member.has_sandboxes, self.service.host_probe_seconds, optional=True
            )
        self._started.open()
        await self.service.run(self)

    def spawn(self, work: Coroutine[Any, Any, R]) -> asyncio.Task[R]:
        """Run `work` until the service stops. If it fails, so does the process."""
        return self._tasks.create_task(work)

    def kube(self, cluster: str) -> Kube:
        return self.clusters.kube(cluster)

    @property
    def hosts(self) -> MemberClusters:
        """The members that host sandboxes."""
        assert self._hosts, f"{self.service.name} does not declare that it serves hosts"
        return self._hosts

    def connect_members(
        self, wanted: Callable[[Member], bool], probe_seconds: float, *, optional: bool = False
    ) -> MemberClusters:
        """Keeps the wanted members in `clusters`. `optional` applies to the cache of PediaClusters."""
        assert isinstance(self.settings, KubeSettings)
        members = MemberClusters(
            self.clusters,
            self.caches,
            wanted,
            system_namespace=self.settings.system_namespace,
            probe_seconds=probe_seconds,
            optional=optional,
        )
        self.spawn(members.run())
        return members

    def served_clusters(self) -> Iterable[str]:
        """The connected clusters, or none while this replica has no shard."""
        return () if self.replica and self.replica.is_idle else self.clusters

    def owns(self, namespace: str) -> bool:
        """Whether a namespace is this shard's. A mirror counts as its source, and "" as cluster scope."""
        if self.replica:
            return self.replica.owns(source_by_name(namespace))
        return not self.namespaces or holds(self.namespaces, namespace)

    @property
    def owns_everything(self) -> bool:
        return self.replica.is_whole if self.replica else not self.namespaces

    @property
    def leading(self) -> bool:
        return self.replica is None or self.replica.leading

    def loaded(self, cluster: str) -> bool:
        """Whether every required cache of the cluster has been complete at some time."""
        return cluster in self.clusters and all(c.loaded(cluster) for c in self.caches.required_in(cluster))

    def can_write(self, cluster: str, needs: Iterable[CacheIn] | None = None) -> bool:
        """Whether this replica leads, the cluster answers, and the caches are fresh enough to act on.

        By default those are all of the cluster's required caches.
        """
        if not self.leading or self.clusters.why_unreachable(cluster) is not None:
            return False
        if needs is None:
            return cluster in self.clusters and all(
                c.fresh(cluster) for c in self.caches.required_in(cluster)
            )
        return all(cache.fresh(place) for cache, place in needs)

    async def wait_until(self, is_met: Callable[[], bool]) -> None:
        """For a condition on which clusters are connected, reachable and loaded."""
        with self._waiters.watching(None) as changed:
            while not is_met():
                changed.clear()
                await changed.wait()

    def reconciler(
        self,
        reconcile: Reconcile,
        *,
        keys: Callable[[], Iterable[Key]],
        workers: int = 1,
        name: str = "",
        clusters: Callable[[], Iterable[str]] | None = None,
        needs: Callable[[str], Iterable[CacheIn] | None] = lambda _: None,
        while_stale: Reconcile | None = None,
        takes_retry: Callable[[Key], bool] | None = None,
        now: Callable[[], float] = time.time,
    ) -> Reconciler:
        """A controller's loop, which works while its `run` is awaited. It ignores other shards' keys.

        - `keys` are all reconciled at the start, and whenever a cluster can be written to again.
        - `workers` is how many keys are reconciled at once in each cluster.
        - `name` tells a service's reconcilers apart, in retries, logs and metrics.
        - `clusters` are the clusters whose keys count. By default they are the connected clusters.
        - `needs` gives, for a cluster, the caches that `can_write` checks.
        - `while_stale` gets the keys of a cluster that cannot be written to.
        - `takes_retry` says whether a key is this shard's, in a service that is sharded by cluster.
        - `now` is the clock of the times that `reconcile` returns.
        """
        assert self._retries, f"{self.service.name} does not declare that it reconciles"
        reconciler = Reconciler(
            name,
            reconcile,
            keys=keys,
            workers=workers,
            clusters=clusters or (lambda: self.clusters),
            can_write=lambda cluster: self.can_write(cluster, needs(cluster)),
            owns=self.owns if self.replica else lambda _: True,  # A term's keys all come from its own caches.
            retries=self._retries,
            takes_retry=takes_retry,
            while_stale=while_stale,
            now=now,
        )
        self.count_queue(lambda: reconciler.queued)
        self.caches.changed.connect(reconciler.review)
        self.clusters.health_changed.connect(lambda _: reconciler.review())
        return reconciler

    def every(
        self,
        seconds: float,
        work: Callable[[], Awaitable[object]],
        *,
        name: str,
        needs: Callable[[str], Iterable[CacheIn] | None] = lambda _: None,
    ) -> Reconciler:
        """A reconciler that repeats `work`, and retries it when it fails. Its only key is `HUB_KEY`."""

        async def reconcile(_: Key) -> float:
            await work()
            return time.time() + seconds

        return self.reconciler(
            reconcile, name=name, keys=lambda: [HUB_KEY], clusters=lambda: [HUB], needs=needs
        )

    def count_queue(self, length: Callable[[], int]) -> None:
        """Adds a queue to the waiting work that the status and the metrics report."""
        self._queues.append(length)

    def collect(self, collector: Collector) -> None:
        """Adds the collector's metrics to /metrics."""
        self._collectors.append(collector)
        collectors.register(collector)

    def drop_collectors(self) -> None:
        for collector in self._collectors:
            collectors.unregister(collector)

    def _takes_retry(self, key: Key) -> bool:
        # Of the shards by cluster, only the unnamed shard works on anything other than members.
        is_named = isinstance(self.settings, ClusterShardSettings) and self.settings.sharding_name
        return not is_named and self.owns(key.namespace)

    async def lead(self, work: Callable[[], Coroutine[Any, Any, object]]) -> NoReturn:
        """Runs `work` during each term of leadership, and cancels it when the term ends."""
        assert self.replica, f"{self.service.name} does not declare that it is elected"
        await self.replica.lead(work)

    async def keep_running(
        self, part: str, work: Callable[[Callable[[], object]], Awaitable[object]]
    ) -> NoReturn:
        """Run `work` again whenever NATS fails it. The service is unready until it calls its argument."""
        gate = self.readiness.gate(part)
        try:
            while True:
                try:
                    await work(gate.open)
                except BusError as error:
                    before = gate.waiting_for
                    gate.close(error)
                    if gate.waiting_for != before:
                        log.info("waiting", what=gate.waiting_for)
                    await asyncio.sleep(RETRY_SECONDS)
        finally:
            gate.open()

    def own_stream(self, spec: StreamSpec) -> None:
        """Keep a stream in existence that needs no refilling."""

        async def keep(ready: Callable[[], object]) -> NoReturn:
            await ensure_stream(self.bus, spec)
            ready()
            while True:
                await asyncio.wait([self.bus.interrupted], timeout=until_tick(STREAM_CHECK_SECONDS))
                info = await stream_info(self.bus, spec.name)
                if spec.refuses_when_full or (spec.first_bytes and spec.first_bytes < spec.max_bytes):
                    await keep_limits(self.bus, spec, info)

        self.spawn(self.keep_running(f"stream {spec.name}", keep))

    def status(self) -> ServiceStatus:
        waiting_for = self.readiness.waiting_for()
        # A member's silence must not take a service out of rotation.
        waiting_for += [
            f"a fresh cache of {cache.resource}: {cache.problem(HUB) or 'it is behind the stream'}"
            for cache in self.caches.required_in(HUB)
            if not cache.fresh(HUB)
        ]
        if self.replica and self.replica.problem:
            waiting_for.append(self.replica.problem)
        if not self.bus.connected and self.readiness.requires_nats:
            waiting_for = [f"NATS at {self.bus.address}: {self.bus.last_error or 'connecting'}"]
        return ServiceStatus(
            service=self.service.name,
            instance=self.settings.instance,
            version=self._version,
            waiting_for=waiting_for,
            leader=self.replica.leading if self.replica else None,
            shard=(self.replica.shard if self.replica else self._shard) or None,
            caches=self.caches.statuses(),
            queued=sum(count() for count in self._queues),
            retry_backlog=self._retries.failing if self._retries else 0,
            signing_keys=self._key_fingerprints,
            failing_writes=self.bus.failing_writes.errors(),
            networks=self.network_statuses(),
        )

    async def status_with_retries(self) -> ServiceStatus:
        status = self.status()
        if self._retries:
            status.retry_backlog, status.retries = await self._retries.backlog()
        return status
