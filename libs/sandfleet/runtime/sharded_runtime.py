"""Shards for a service that elects no leader, whose replicas are all active."""

import asyncio
import gc
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

import structlog

from sandfleet.bus import Bus
from sandfleet.kube import HUB
from sandfleet.messages.internal import ServiceStatus
from sandfleet.messages.shards import Order, Report, ShardSpec
from sandfleet.resources.sharding.slices import IDLE, namespaces_of
from sandfleet.runtime.clusters.connections import Clusters
from sandfleet.runtime.election.shard_reporter import ShardReporter
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.service import Service
from sandfleet.runtime.settings import ShardSettings
from sandfleet.runtime.stopping import Stopping

LOAD_SECONDS = 60
CHECK_SECONDS = 0.1
# For the other replicas, which load their new shards at the same time.
OVERLAP_SECONDS = 1.5
# For the requests that the old term has taken.
DRAIN_SECONDS = 0.5

log = structlog.get_logger()


@dataclass(frozen=True)
class _Term:
    runtime: Runtime[ShardSettings]
    task: asyncio.Task[None]


class ShardedRuntime(Runtime[ShardSettings]):
    """Runs the service afresh for each spec that the sharder sends, in a `Runtime` of its own: a *term*.

    So no cache ever changes its namespaces, and no listener takes a move for a deletion. The old term works
    on until the new one is ready. That needs a service whose replicas may work on the same objects at once.
    """

    def __init__(
        self,
        service: Service,
        settings: ShardSettings,
        bus: Bus,
        clusters: Clusters,
        tasks: asyncio.TaskGroup,
        stopping: Stopping,
    ) -> None:
        super().__init__(service, settings, bus, clusters, tasks, stopping)
        self._reporter = ShardReporter(bus, self._report, self._obey)
        self._incarnation = secrets.token_hex(8)
        self._order: Order | None = None
        self._expected: ShardSpec | None = None
        self._current: ShardSpec | None = None
        self._changed = asyncio.Event()
        self._term: _Term | None = None

    async def run(self) -> NoReturn:
        self._started.open()
        self.spawn(self._keep_reporting())
        while True:
            await self._changed.wait()
            self._changed.clear()
            if (spec := self._expected) and spec != self._current:
                await self._move_to(spec)
                self._current = spec
                log.info("loaded a spec", shard=spec.shard, namespaces=str(namespaces_of(spec).of_namespaces))
                self._reporter.changed()

    def status(self) -> ServiceStatus:
        if self._term:
            return self._term.runtime.status()
        status, order = super().status(), self._order
        if self._current is None:
            status.waiting_for.append(f"its shard: {(order and order.reason) or self._reporter.problem}")
        return status

    async def status_with_retries(self) -> ServiceStatus:
        return await self._term.runtime.status_with_retries() if self._term else self.status()

    async def _move_to(self, spec: ShardSpec) -> None:
        old, new = self._term, None if spec.hash == IDLE.hash else self._begin_term(spec)
        self._term = old or new
        give_up_at = time.monotonic() + LOAD_SECONDS

        async def wait_until(is_met: Callable[[], bool]) -> None:
            while not is_met() and time.monotonic() < give_up_at:
                await asyncio.sleep(CHECK_SECONDS)

        if new:
            if old:
                await wait_until(partial(_is_ready, new.runtime))
            new.runtime.in_service.set()
            await wait_until(partial(_is_loaded, new.runtime))
        if old:
            await asyncio.sleep(OVERLAP_SECONDS)
            self._term = new
            old.runtime.retiring.set()
            await asyncio.sleep(DRAIN_SECONDS)
            old.task.cancel()
            await asyncio.wait([old.task])
            del old
            gc.collect()  # Its parts refer to each other, and full collections are rare.

    def _begin_term(self, spec: ShardSpec) -> _Term:
        tasks = asyncio.TaskGroup()
        agent, probes_idle = f"sandfleet-{self.service.name}", self.service.probes_idle_hosts
        clusters = Clusters(self.kube(HUB), agent, tasks, probes_idle=probes_idle)
        runtime = Runtime(self.service, self.settings, self.bus, clusters, tasks, self.stopping, spec)

        async def serve() -> None:
            try:
                async with tasks:
                    await runtime.run()
            finally:
                runtime.drop_collectors()
                await asyncio.gather(*(clusters.kube(name).close() for name in clusters if name != HUB))

        return _Term(runtime, self.spawn(serve()))

    async def _keep_reporting(self) -> None:
        try:
            await self._reporter.run()
        finally:
            await self._reporter.leave()

    def _report(self) -> Report:
        return Report(
            namespace=self.settings.system_namespace,
            member=f"{self.service.name}-{self.settings.shard_ordinal}",
            incarnation=self._incarnation,
            config=self.settings.sharding_config,
            ordinal=self.settings.shard_ordinal,
            service=self.service.name,
            expected_hash=self._expected and self._expected.hash,
            current=self._current,
            all_active=True,
        )

    def _obey(self, order: Order) -> None:
        self._order = order
        if order.spec and order.spec != self._expected:
            self._expected = order.spec
            self._changed.set()


def _is_ready(runtime: Runtime[ShardSettings]) -> bool:
    return not runtime.readiness.waiting_for() and runtime.loaded(HUB)


def _is_loaded(runtime: Runtime[ShardSettings]) -> bool:
    """Also in the members that answer."""
    reachable = filter(runtime.clusters.is_reachable, runtime.clusters)
    return _is_ready(runtime) and all(map(runtime.loaded, reachable))
