"""An elected service's place among shards: which namespaces it owns, and which Lease it competes for."""

import asyncio
import contextlib
import secrets
from collections.abc import Callable, Coroutine
from functools import lru_cache
from typing import Any, NoReturn

import structlog

from sandfleet.bus import Bus
from sandfleet.kube import Denied, Kube, KubeError
from sandfleet.kube.resource import CONFIG_MAPS
from sandfleet.messages.shards import REPORT_SECONDS, Order, Report, ShardSpec, shard_lock
from sandfleet.resources.sharding import ledger
from sandfleet.resources.sharding.slices import IDLE, WHOLE, Slice, namespaces_of
from sandfleet.runtime.election.leadership import Leadership, new_identity
from sandfleet.runtime.election.shard_reporter import ShardReporter
from sandfleet.runtime.service import Service
from sandfleet.runtime.settings import ClusterShardSettings, KubeSettings, ShardSettings
from sandfleet.runtime.signals import Signal
from sandfleet.runtime.tasks import race

# For writes that were cancelled on their way to land, before another shard lists what they touch.
DRAIN_SECONDS = 0.25
REMEMBERED_NAMESPACES = 16_384

Work = Callable[[], Coroutine[Any, Any, object]]

log = structlog.get_logger()


class ShardReplica:
    """This replica's shard and Lease. A new spec ends the term, so no work on the old slice outlives it."""

    def __init__(self, service: Service, settings: KubeSettings, hub: Kube, bus: Bus) -> None:
        self._service = service
        self._settings = settings
        self._hub = hub
        self._bus = bus
        self.slice_changed: Signal[[]] = Signal()
        self._identity = new_identity(settings.instance)
        self._incarnation = secrets.token_hex(8)
        self._config = settings.sharding_config if isinstance(settings, ShardSettings) else None
        self._reporter = ShardReporter(bus, self._report, self._obey) if self._config else None
        self._changed = asyncio.Event()
        self._expected: ShardSpec | None = None if self._config else WHOLE
        self._spec: ShardSpec | None = None
        self._leadership: Leadership | None = None
        self._order: Order | None = None
        self.slice = Slice()
        self.owns: Callable[[str], bool] = lambda _: False
        self._load()

    @property
    def leading(self) -> bool:
        return self._leadership is not None and self._leadership.held

    @property
    def is_idle(self) -> bool:
        return self._leadership is None

    @property
    def is_whole(self) -> bool:
        return not self.is_idle and not self.slice.of_namespaces.terms

    @property
    def shard(self) -> str:
        """Empty for the only one."""
        if isinstance(self._settings, ClusterShardSettings):
            return self._settings.sharding_name
        return self._spec.shard if self._spec else ""

    @property
    def problem(self) -> str | None:
        """One that the sharder holds back is ready, or it would stall a rolling update."""
        if self._reporter and (not self._order or self._order.refused):
            return f"its shard: {self._order.reason if self._order else self._reporter.problem}"
        return self._leadership.problem if self._leadership else None

    async def lead(self, work: Work) -> NoReturn:
        if not self._reporter:
            await self._serve(work)
        reporting = asyncio.create_task(self._reporter.run())
        try:
            await race(self._serve(work), asyncio.wait([reporting]))
            await reporting
        finally:
            reporting.cancel()
            await asyncio.wait([reporting])
            await asyncio.sleep(DRAIN_SECONDS)
            await self._reporter.leave()

    async def _serve(self, work: Work) -> NoReturn:
        while True:
            if self._leadership:
                await race(self._leadership.lead(work), self._changed.wait(), self._step_down_if_cut_off())
                await asyncio.sleep(DRAIN_SECONDS)
            await self._changed.wait()
            self._changed.clear()
            self._load()
            self.slice_changed.emit()
            log.info("loaded a spec", shard=self.shard, namespaces=str(self.slice.of_namespaces))
            if self._reporter:
                self._reporter.changed()

    async def _step_down_if_cut_off(self) -> None:
        """Without NATS it can neither work nor let go, and its Lease would hold up its shard for ever."""
        while True:
            await asyncio.sleep(REPORT_SECONDS)
            if self._config and self.leading and not self._bus.connected:
                with contextlib.suppress(KubeError, ValueError):
                    entry = (await self._read_ledger()).entries.get(self._incarnation)
                    if entry and entry.revoked:
                        log.warning("stepping down", why="it has lost NATS, and the sharder has not")
                        self._changed.set()

    async def _read_ledger(self) -> ledger.Ledger:
        return ledger.Ledger.of(
            await self._hub.get(CONFIG_MAPS, self._settings.system_namespace, ledger.NAME)
        )

    def _load(self) -> None:
        self._spec = spec = self._expected
        self.slice = namespaces_of(spec or IDLE)
        self.owns = lru_cache(REMEMBERED_NAMESPACES)(self.slice.holds)
        self._leadership = None
        if spec and spec.hash != IDLE.hash:
            settings, lock = self._settings, self._service.lock
            self._leadership = Leadership(
                self._hub,
                settings.system_namespace,
                shard_lock(lock, self.shard) if self.shard else lock,
                settings.instance,
                settings.lease_seconds,
                identity=self._identity,
                veto=self._veto if isinstance(settings, ShardSettings) else None,
            )

    def _report(self) -> Report:
        assert isinstance(self._settings, ShardSettings)
        return Report(
            namespace=self._settings.system_namespace,
            member=f"{self._service.name}-{self._settings.shard_ordinal}",
            incarnation=self._incarnation,
            config=self._config,
            ordinal=self._settings.shard_ordinal,
            service=self._service.name,
            expected_hash=self._expected and self._expected.hash,
            current=self._spec,
            identity=self._identity,
        )

    def _obey(self, order: Order) -> None:
        if order.reason and order != self._order:
            log.info("has no shard yet", why=order.reason)
        self._order = order
        if order.spec and order.spec != self._expected:
            self._expected = order.spec
            self._changed.set()

    async def _veto(self) -> str | None:
        """The sharder writes the ledger and reads the Lease, and we do the reverse, so one sees the other."""
        namespace = self._settings.system_namespace
        try:
            stored = await self._read_ledger()
        except (Denied, ValueError) as error:
            # Rights that were granted without sharding in mind must not stop an unsharded service.
            cause = error if isinstance(error, Denied) else "it is damaged"
            return f"the ConfigMap {namespace}/{ledger.NAME}: {cause}" if self._config else None
        if not self._config:
            is_barred = self._service.name in stored.sharded_services
            return (
                "--sharding-config, since other replicas of this service are sharded" if is_barred else None
            )
        entry = stored.entries.get(self._incarnation)
        return (
            None
            if entry and self._spec and entry.may_lead_with(self._spec)
            else "the sharder to confirm its spec"
        )
