"""Takes each SandboxClaim from its creation to its completion, and deletes it after its TTL."""

import asyncio
from collections.abc import Callable

import structlog

from sandfleet.bus import BusError
from sandfleet.claimer.allocation.active_claims import ActiveClaims
from sandfleet.claimer.frontends.sandbox_claims import status
from sandfleet.claimer.frontends.sandbox_claims.lease import Lease
from sandfleet.claimer.frontends.sandbox_claims.replicas import Replicas
from sandfleet.claimer.frontends.sandbox_claims.spec import ClaimSpec, owner_for, ttl_of
from sandfleet.claimer.operations.release import Releases
from sandfleet.claimer.parts import Parts
from sandfleet.claimer.state.record_store import CANCELLED
from sandfleet.kube import HUB, Json, KubeError, clock
from sandfleet.messages.base import parse_time
from sandfleet.messages.errors import ErrorInfo, SandfleetError
from sandfleet.resources import conditions, names
from sandfleet.resources.declared import Declared
from sandfleet.resources.sandboxes.readiness import why_not_ready
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.tasks import race, wait_for_event
from sandfleet.runtime.telemetry.kube_events import Subject

REPORT_SECONDS = 0.5
RETRY_SECONDS = 1
# The wall clock may be set meanwhile.
LONGEST_SLEEP_SECONDS = 3600

log = structlog.get_logger()


class SandboxClaims:
    """A task for each object, because a claim waits for minutes where a reconcile must not."""

    def __init__(
        self, parts: Parts, running: ActiveClaims, releases: Releases, cache: Cache[Declared]
    ) -> None:
        self._parts = parts
        self._runtime = parts.runtime
        self._running = running
        self._releases = releases
        self._changed: dict[str, asyncio.Event] = {}  # by UID
        self._cache = cache

    def on_change(self, old: Declared | None, new: Declared | None) -> None:
        for claim in filter(None, (old, new)):
            if claim.uid in self._changed:
                self._changed[claim.uid].set()
        if new and new.uid not in self._changed:
            self._changed[new.uid] = asyncio.Event()
            self._runtime.spawn(self._tend(new, self._changed[new.uid]))

    def _current(self, known: Declared) -> Declared | None:
        claim = self._cache.get(known.key)
        return claim if claim and claim.uid == known.uid and not claim.deleting else None

    async def _tend(self, known: Declared, changed: asyncio.Event) -> None:
        settings = self._runtime.settings
        lease = Lease(self._parts.records, known.uid, settings.instance, settings.redelivery_seconds)
        while claim := self._current(known):
            changed.clear()
            pause: float = RETRY_SECONDS
            try:
                if not self._runtime.can_write(HUB):
                    pass
                elif claim.status.get("phase") == status.COMPLETED:
                    pause = await self._expire(claim)
                elif await lease.take():
                    await race(lease.keep(), self._serve(claim))
                else:
                    pause = lease.check_seconds
            except Exception as error:  # Unexpected ones too: one bad object must not stop the others.
                expected = isinstance(error, KubeError | BusError)
                log.warning(
                    "SandboxClaim failed", key=str(claim.key), error=str(error), exc_info=not expected
                )
            await wait_for_event(changed, pause)
        del self._changed[known.uid]

    async def _serve(self, known: Declared) -> None:
        whole = await self._cache.get_live_json(known.key)  # Its last holder may have completed it.
        # The start time is stored first, so that every claimer has the same deadline.
        claim = await self._report(
            known, lambda c: status.claiming(c, c.status.get("claimedReplicas", 0), clock.now())
        )
        if claim is None or whole is None:
            return
        try:
            job = ClaimSpec.read(claim, parse_time(claim.status["claimStartTime"]) or 0, whole["spec"])
        except SandfleetError as error:
            await self._complete(claim, claim.status["claimedReplicas"], error.info)
            return
        replicas = Replicas(job, self._running, self._parts.holdings, self._parts.nats_clock)
        await race(replicas.run(), self._follow(claim, replicas))
        await self._complete(claim, replicas.claimed, replicas.failure)

    async def _follow(self, claim: Declared, replicas: Replicas) -> None:
        """Reports progress. If the object is deleted, what still waits is cancelled, and the rest is kept."""
        while True:
            await asyncio.sleep(REPORT_SECONDS)
            if not await self._report(
                claim, lambda c: status.claiming(c, replicas.claimed, clock.now(), self._hold_up(c, replicas))
            ):
                replicas.failure = CANCELLED
                for key in list(replicas.under_way):
                    await self._releases.cancel_if_pending(key)

    def _hold_up(self, claim: Declared, replicas: Replicas) -> str | None:
        locked = (
            sandbox for key in sorted(replicas.under_way) for sandbox in self._parts.holdings.by_claim[key]
        )
        if troubled := next((sandbox for sandbox in locked if sandbox.message), None):
            return why_not_ready(troubled)
        return self._parts.pools.problem(claim.key._replace(name=claim.spec["templateName"]))

    async def _complete(self, known: Declared, claimed: int, failure: ErrorInfo | None) -> None:
        if claim := await self._report(known, lambda c: status.completed(c, claimed, failure, clock.now())):
            reason, message = conditions.find(claim.status, "Completed")["reason"], claim.status["message"]
            subject = Subject(names.SANDBOX_CLAIMS, "SandboxClaim", claim.key, claim.uid)
            self._runtime.recorder.record(
                subject, "ClaimCompleted", message, warning=reason != status.ALL_CLAIMED
            )
            self._emit(claim, "sandbox_claim_completed", message, reason)

    async def _report(self, known: Declared, status_of: Callable[[Declared], Json]) -> Declared | None:
        """None if it is gone, or was completed before."""
        while (claim := self._current(known)) and claim.status.get("phase") != status.COMPLETED:
            wanted = status_of(claim)
            if wanted == claim.status:
                return claim
            if written := await self._cache.write(claim, {"status": wanted}, subresource="status"):
                return written
        return None

    async def _expire(self, claim: Declared) -> float:
        """Returns the seconds until it is due."""
        ttl = ttl_of(claim.spec)
        if ttl is None:
            return LONGEST_SLEEP_SECONDS
        # The time is rounded down, and `kubectl wait` needs a moment to see the condition.
        left = (parse_time(claim.status.get("completionTime")) or 0) + 1 + ttl - clock.now()
        if left <= 0 and await self._cache.remove(claim):
            self._emit(claim, "sandbox_claim_expired", "was deleted after its TTL; its sandboxes stay", None)
        return min(max(left, 0), LONGEST_SLEEP_SECONDS)

    def _emit(self, claim: Declared, kind: str, what: str, reason: str | None) -> None:
        (cluster, namespace, name), pool = claim.key, claim.spec.get("templateName", "")[:253]
        where = {"cluster": cluster, "namespace": namespace, "pool": pool, "owner": owner_for(namespace)}
        self._runtime.events.emit(kind, f"SandboxClaim {name} {what}", reason=reason, **where)
