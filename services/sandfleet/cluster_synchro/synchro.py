"""One cluster: its connection, its health and what is synced of it."""

from dataclasses import replace

from sandfleet.bus import BusError
from sandfleet.cluster_synchro.draining import Draining
from sandfleet.cluster_synchro.health import Health
from sandfleet.cluster_synchro.negotiation import Unmet, Wanted, negotiate
from sandfleet.cluster_synchro.status import (
    HEALTHY,
    NOT_MONITORED,
    RUNNING,
    SHUT_DOWN,
    Findings,
    ResourceState,
    Verdict,
)
from sandfleet.cluster_synchro.storage import Storage
from sandfleet.inventory.model import InventoryError, ResourceType
from sandfleet.kube import Json, Kube
from sandfleet.kube.inline import Connection
from sandfleet.resources import conditions
from sandfleet.runtime.clusters.connections import Clusters
from sandfleet.runtime.telemetry.event_stream import Events

# One failed probe may be chance.
FAILURES_TO_PAUSE = 2


class Synchro:
    def __init__(
        self,
        clusters: Clusters,
        events: Events,
        probe_seconds: float,
        name: str,
        uid: str,
        storage: Storage,
        status: Json,
    ) -> None:
        """`status` is what an earlier leader found."""
        self.uid = uid
        self.storage = storage
        self.findings = Findings(apiserver=status.get("apiserver"), version=status.get("version"))
        self.draining = Draining()
        self.connection: Connection | None = None
        self.retry: str | None = None
        """Why the last round should be tried again soon."""
        self._clusters = clusters
        self._events = events
        self._probe_seconds = probe_seconds
        self._name = name
        self._was_reached = conditions.find(status, "SynchroRunning").get("reason") in ("Running", "Shutdown")
        self._own_kube: Kube | None = None
        self._health: Health | None = None
        self._emitted: list[tuple[bool | None, str]] = []
        self._emitted_unmet: list[Unmet] = []

    @property
    def due_at(self) -> float | None:
        return self._health.due_at if self._health else None

    @property
    def healthy_kube(self) -> Kube | None:
        return self._own_kube if self.findings.healthy.holds else None

    def use(self, kube: Kube) -> None:
        self._health = Health(kube, self._probe_seconds)

    async def connect(self, connection: Connection) -> None:
        """Raises `CredentialsError`. The rows stay, and the watcher's new list corrects them."""
        if connection == self.connection:
            return
        credentials, is_change = connection.credentials(), self.connection is not None
        await self._disconnect()
        if is_change:
            self._was_reached = False
            self._emit("cluster_reconnected", "its credentials or address changed, so it is connected afresh")
        self.connection, self.findings.apiserver = connection, credentials.server
        self._own_kube = await self._clusters.connect(self._name, connection)
        self.use(self._own_kube)

    async def refuse(self, why: str) -> None:
        """Credentials that have been replaced, even by bad ones, are no longer ours to use."""
        await self.close()
        self._was_reached, invalid = False, Verdict(False, "InvalidConfig", why)
        self.findings.validated = self.findings.running = invalid
        self.findings.healthy, self.findings.connection_revision, self.retry = NOT_MONITORED, None, None
        try:
            await self.storage.load()
            await self.storage.record_problem(f"its PediaCluster is invalid: {why}")
        except (InventoryError, BusError) as error:
            self.retry = str(error)
        self._conclude()

    async def sync(self, wanted: Wanted) -> None:
        health, found = self._health, self.findings
        assert health
        if not self._was_reached:
            health.due_at = 0  # The retries set the pace.
        await health.probe_if_due(wanted)
        fault = health.fault
        self._was_reached |= fault is None
        found.version = health.version or found.version
        found.healthy = Verdict(False, *fault) if fault else HEALTHY
        found.running, self.retry = RUNNING, None
        if fault and not self._was_reached:
            found.running, self.retry = Verdict(False, "InitialFailed", fault.message), fault.message
        try:
            await self.storage.load()
            await self.storage.record_problem(fault and f"{fault.reason}: {fault.message}")
            plan = negotiate(wanted, health.discovery, self.storage.known)
            found.unmet, found.ignored = plan.unmet, tuple(dict.fromkeys([*found.ignored, *plan.ignored]))
            if plan.has_doubts:
                health.discoverer.invalidate()
            await self.storage.follow(plan.types)
        except (InventoryError, BusError) as error:
            reason = "StorageFailed" if isinstance(error, InventoryError) else "CleanResourceFailed"
            found.running, self.retry = Verdict(False, reason, str(error)), str(error)
        self._conclude()

    async def close(self) -> None:
        await self.storage.stop()
        await self._disconnect()

    def shut_down(self) -> Findings:
        stopped = [
            replace(state, status="Stop", reason=None, message=None) for state in self.findings.resources
        ]
        running = SHUT_DOWN if self._was_reached else self.findings.running
        return replace(self.findings, running=running, healthy=NOT_MONITORED, resources=stopped)

    def states(self) -> list[ResourceState]:
        return [self._state_of(type_) for type_ in self.storage.known.values()]

    def _state_of(self, type_: ResourceType) -> ResourceState:
        sync, health = self.storage.syncs.get(type_.resource), self._health
        initial = type_.resource not in self.storage.complete
        if sync is None or health is None:
            return ResourceState(type_, "Stop", self.findings.running.reason, initial=initial)
        lag = max(sync.lag_seconds, health.probe.silent_seconds)
        if health.probe.failures >= FAILURES_TO_PAUSE:
            return ResourceState(type_, "Stop", "Pause", "the cluster is not healthy", initial, lag)
        if sync.fault:
            return ResourceState(type_, "Error", sync.fault.reason, sync.fault.message, initial, lag)
        status = "Syncing" if sync.is_synced or initial else "Pending"
        return ResourceState(type_, status, initial=initial, lag_seconds=lag)

    async def _disconnect(self) -> None:
        if self._own_kube:
            await self._clusters.disconnect(self._name)
        self.connection = self._own_kube = self._health = None

    def _conclude(self) -> None:
        found = self.findings
        found.resources = self.states()
        state = [verdict[:2] for verdict in found.verdicts.values()]
        if state != self._emitted:
            failing = list(dict.fromkeys(v for v in found.verdicts.values() if v.holds is False))
            if failing:
                why = "; ".join(dict.fromkeys(verdict.message for verdict in failing))
                self._emit("cluster_not_ready", f"is not ready: {why}", failing[0].reason)
            else:
                self._emit("cluster_ready", f"is ready, at {found.version}")
        for unmet in found.unmet:
            if unmet not in self._emitted_unmet:
                self._emit("sync_failed", unmet.message, unmet.reason)
        self._emitted, self._emitted_unmet = state, found.unmet

    def _emit(self, kind: str, message: str, reason: str | None = None) -> None:
        self._events.emit(kind, message, cluster=self._name, reason=reason)
