"""The parts that differ in a shard, and the rights that they need."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

from nats.aio.msg import Msg

from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.network.policies.reporter import PolicyReporter
from sandfleet.claimer.settings import ClaimerSettings
from sandfleet.claimer.sharding import locator
from sandfleet.claimer.sharding.foreign_locks import ForeignLocks, ShardRecords
from sandfleet.claimer.sharding.gateways import GatewayRequests
from sandfleet.claimer.sharding.locator import WHO_HAS, Locator, WhoHas
from sandfleet.claimer.sharding.model.coverage import may_hold_mirror
from sandfleet.claimer.sharding.peers import ShardPeers
from sandfleet.claimer.sharding.policies import IS_OBEYED, IsObeyed, PolicyFindings
from sandfleet.claimer.sharding.questions import Questions
from sandfleet.claimer.sharding.quota import COUNT, Count, ShardQuota
from sandfleet.claimer.sharding.router import Router
from sandfleet.claimer.sharding.shards import SUBJECTS, Shards
from sandfleet.claimer.state.clusters import ClusterSelection
from sandfleet.claimer.state.owners import Owners
from sandfleet.claimer.state.peers import Peers
from sandfleet.claimer.state.quota import Quota
from sandfleet.claimer.state.record_store import RecordStore
from sandfleet.claimer.state.relist import Relister
from sandfleet.claimer.state.sandbox_finder import SandboxFinder
from sandfleet.claimer.state.snapshots import Snapshots
from sandfleet.kube import HUB, Json, Resource, clock
from sandfleet.resources.sandboxes.pool import Pool
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.tasks import race

PUBLISHES = (f"{SUBJECTS}.>", *locator.PUBLISHES)
SUBSCRIBES = (f"{SUBJECTS}.>",)

T = TypeVar("T", CachedSandbox, Pool)


class Sharding:
    """A claimer that has every namespace gets the plain parts, and only answers the shards that ask it."""

    def __init__(self, runtime: Runtime[ClaimerSettings]) -> None:
        self._runtime = runtime
        self._is_whole = runtime.owns_everything
        self.shards = Shards(runtime.bus, runtime.namespaces)
        self.router: Router | None = None

    def peers(self) -> Peers:
        bus = self._runtime.bus
        return Peers(bus) if self._is_whole else ShardPeers(bus, self.shards.own)

    def cache(self, resource: Resource, read: Callable[[str, Json], T]) -> Cache[T]:
        """In a member, an object goes by the hub's namespace that claims name."""
        runtime = self._runtime
        return runtime.cache(
            resource,
            read,
            serve_stale_members=True,
            owns_in_member=partial(may_hold_mirror, self.shards.own),
            keeps=None if self._is_whole else lambda item: runtime.owns(item.home_namespace),
        )

    def records(
        self, sandboxes: Cache[CachedSandbox], clusters: ClusterSelection, relister: Relister
    ) -> tuple[RecordStore, Callable[[], Coroutine[Any, Any, None]]]:
        """With what lists the locks again after NATS has been away."""
        runtime = self._runtime
        basics = runtime.bus, runtime.settings, partial(runtime.loaded, HUB)
        if self._is_whole:
            return RecordStore(*basics), relister.relist_claimed
        foreign = ForeignLocks(sandboxes, clusters, runtime.owns)
        runtime.spawn(foreign.run())
        return ShardRecords(*basics, foreign, clock.now), foreign.relist_claimed

    def connect(
        self, finder: SandboxFinder, owners: Owners, snapshots: Snapshots, policies: PolicyReporter
    ) -> Quota:
        """Makes `router`, answers the other shards' questions, and returns the quota."""
        runtime, shards = self._runtime, self.shards
        locating, findings = Locator(runtime.bus, shards, finder, snapshots), PolicyFindings(shards, policies)
        quota = ShardQuota(finder.records, finder.index, clock.now, shards, owners, finder.clusters)
        questions = Questions(runtime.bus, runtime.spawn, shards, finder.clusters)
        questions.answer(WHO_HAS, WhoHas, locating.who_has)
        questions.answer(COUNT, Count, quota.count_own)
        questions.answer(IS_OBEYED, IsObeyed, findings.of_own_shard)
        self.take_requests(shards.run)
        if self._is_whole:
            return Quota(finder.records, finder.index, clock.now)
        self.router, policies.find = Router(shards, locating), findings.of_all_shards
        return quota

    def serve_gateways(self, subject: str, answer: Callable[[Msg], None]) -> None:
        runtime = self._runtime
        requests = GatewayRequests(runtime.bus, runtime.spawn, self.shards, self.router, subject, answer)
        self.take_requests(requests.run)

    def take_requests(self, listen: Callable[[], Coroutine[Any, Any, object]]) -> None:
        """A first term leaves requests to other replicas until its caches are loaded, or are overdue."""
        runtime = self._runtime

        async def while_in_service() -> None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(runtime.settings.stale_seconds):
                    await runtime.wait_until(partial(runtime.loaded, HUB))
            await runtime.in_service.wait()
            await race(listen(), runtime.retiring.wait())

        runtime.spawn(while_in_service() if runtime.settings.sharding_config else listen())
