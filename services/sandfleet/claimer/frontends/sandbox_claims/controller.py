"""Takes each SandboxClaim from its creation to its completion, and deletes it after its TTL."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

import structlog

from sandfleet.bus import BusError
from sandfleet.claimer.allocation.active_claims import ActiveClaims
from sandfleet.claimer.frontends.sandbox_claims import status
from sandfleet.claimer.frontends.sandbox_claims.lease import Lease
from sandfleet.claimer.frontends.sandbox_claims.replicas import Replicas
from sandfleet.claimer.frontends.sandbox_claims.spec import ClaimSpec, owner_for, ttl_of
from sandfleet.claimer.model.record import CANCELLED
from sandfleet.claimer.operations.release import Releases
from sandfleet.claimer.settings import ClaimerSettings
from sandfleet.claimer.state.nats_clock import NatsClock
from sandfleet.claimer.state.pools import Pools
from sandfleet.claimer.state.record_store import RecordStore
from sandfleet.claimer.state.sandbox_index import SandboxIndex
from sandfleet.kube import Json, Key, KubeError
from sandfleet.messages.base import parse_time
from sandfleet.messages.errors import Code, ErrorInfo, SandfleetError
from sandfleet.messages.reports import BatchStoppedRequest
from sandfleet.resources import conditions, names
from sandfleet.resources.declared import Declared
from sandfleet.resources.sandboxes.readiness import why_not_ready
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.signals import Signal
from sandfleet.runtime.tasks import race
from sandfleet.runtime.telemetry.event_stream import Events
from sandfleet.runtime.telemetry.kube_events import Recorder, Subject

REPORT_SECONDS = 0.5
RETRY_SECONDS = 1

log = structlog.get_logger()


@dataclass(eq=False)
class SandboxClaims:
    """The controller of SandboxClaims. Every claimer runs one, and a lease gives each object to one."""

    settings: ClaimerSettings
    events: Events
    recorder: Recorder
    cache: Cache[Declared]
    claims: ActiveClaims
    releases: Releases
    records: RecordStore
    index: SandboxIndex
    pools: Pools
    nats_clock: NatsClock
    now: Callable[[], float]

    def __post_init__(self) -> None:
        self._leases: dict[str, Lease] = {}  # by UID
        self.due: Signal[[Key]] = Signal()
        self.stopped: Signal[[str, str, BatchStoppedRequest]] = Signal()
        """With the owner, and what the ids of the replicas' claims begin with."""

    def on_change(self, old: Declared | None, new: Declared | None) -> None:
        if old and not self._current(old):
            self._leases.pop(old.uid, None)
        if new:
            self.due.emit(new.key)

    def _current(self, known: Declared) -> Declared | None:
        claim = self.cache.get(known.key)
        return claim if claim and claim.uid == known.uid and not claim.deleting else None

    async def reconcile(self, key: Key) -> float | None:
        claim, settings = self.cache.get(key), self.settings
        if claim is None or claim.deleting:
            return None
        if claim.status.get("phase") == status.COMPLETED:
            return await self._expire(claim)
        new = Lease(self.records, claim.uid, settings.instance, settings.redelivery_seconds)
        lease = self._leases.setdefault(claim.uid, new)
        try:
            if not await lease.take():
                return self.now() + lease.check_seconds
            await race(lease.keep(), self._serve(claim))
        except (KubeError, BusError) as error:
            # The retry queue might hand the key to another claimer, which would have to wait out the lease.
            log.warning("SandboxClaim failed", key=str(key), error=str(error))
        return self.now() + RETRY_SECONDS

    async def _serve(self, known: Declared) -> None:
        whole = await self.cache.get_live_json(known.key)  # Its last holder may have completed it.
        # The start time is stored first, so that every claimer has the same deadline.
        claim = await self._report(
            known, lambda c: status.claiming(c, c.status.get("claimedReplicas", 0), self.now())
        )
        if claim is None or whole is None:
            return
        try:
            spec = ClaimSpec.read(claim, parse_time(claim.status["claimStartTime"]) or 0, whole["spec"])
        except SandfleetError as error:
            await self._complete(claim, claim.status["claimedReplicas"], error.info)
            return
        replicas = Replicas(spec, self.claims, self.index, self.nats_clock, self.now)
        await race(replicas.run(), self._follow(claim, replicas))
        if (batch := spec.request.batch) and replicas.claimed < spec.replicas:
            cause = replicas.failure or SandfleetError(Code.TIMEOUT, "its claimTimeout passed").info
            stop = BatchStoppedRequest.at(cause, batch, spec.replicas, claim.key.namespace)
            self.stopped.emit(owner_for(claim.key.namespace), claim.uid, stop)
        await self._complete(claim, replicas.claimed, replicas.failure)

    async def _follow(self, claim: Declared, replicas: Replicas) -> None:
        """Reports progress. If the object is deleted, what still waits is cancelled, and the rest is kept."""
        while True:
            await asyncio.sleep(REPORT_SECONDS)
            if not await self._report(
                claim, lambda c: status.claiming(c, replicas.claimed, self.now(), self._hold_up(c, replicas))
            ):
                replicas.failure = CANCELLED
                for key in list(replicas.under_way):
                    await self.releases.cancel_if_pending(key)

    def _hold_up(self, claim: Declared, replicas: Replicas) -> str | None:
        locked = (sandbox for key in sorted(replicas.under_way) for sandbox in self.index.by_claim[key])
        if troubled := next((sandbox for sandbox in locked if sandbox.message), None):
            return why_not_ready(troubled)
        key = claim.key._replace(name=claim.spec.get("templateName", ""))
        return self.pools.problem(key) if self.pools.visible(key, owner_for(key.namespace)) else None

    async def _complete(self, known: Declared, claimed: int, failure: ErrorInfo | None) -> None:
        if claim := await self._report(known, lambda c: status.completed(c, claimed, failure, self.now())):
            reason, message = conditions.find(claim.status, "Completed")["reason"], claim.status["message"]
            subject = Subject(names.SANDBOX_CLAIMS, "SandboxClaim", claim.key, claim.uid)
            self.recorder.record(subject, "ClaimCompleted", message, warning=reason != status.ALL_CLAIMED)
            self._emit(claim, "sandbox_claim_completed", message, reason)

    async def _report(self, known: Declared, status_of: Callable[[Declared], Json]) -> Declared | None:
        """None if it is gone, or was completed before."""
        while (claim := self._current(known)) and claim.status.get("phase") != status.COMPLETED:
            wanted = status_of(claim)
            if wanted == claim.status:
                return claim
            if written := await self.cache.write(claim, {"status": wanted}, subresource="status"):
                return written
        return None

    async def _expire(self, claim: Declared) -> float | None:
        """Returns when the object is due for deletion."""
        if (ttl := ttl_of(claim.spec)) is None:
            return None
        # The time is rounded down, and `kubectl wait` needs a moment to see the condition.
        due = (parse_time(claim.status.get("completionTime")) or 0) + 1 + ttl
        if due <= self.now() and await self.cache.remove(claim):
            self._emit(claim, "sandbox_claim_expired", "was deleted after its TTL; its sandboxes stay", None)
        return due

    def _emit(self, claim: Declared, kind: str, what: str, reason: str | None) -> None:
        (cluster, namespace, name), pool = claim.key, claim.spec.get("templateName", "")[:253]
        where = {"cluster": cluster, "namespace": namespace, "pool": pool, "owner": owner_for(namespace)}
        self.events.emit(kind, f"SandboxClaim {name} {what}", reason=reason, **where)
