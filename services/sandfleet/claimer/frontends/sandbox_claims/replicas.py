"""Claims the replicas of one SandboxClaim."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from sandfleet.claimer.allocation.active_claims import ActiveClaims
from sandfleet.claimer.frontends.sandbox_claims.spec import ClaimSpec, replica_key
from sandfleet.claimer.model.record import ClaimKey
from sandfleet.claimer.state.nats_clock import NatsClock
from sandfleet.claimer.state.sandbox_index import SandboxIndex
from sandfleet.messages.errors import Code, ErrorInfo
from sandfleet.runtime.tasks import for_each

AT_ONCE = 64
NO_ROOM_SECONDS = 1


@dataclass(eq=False)
class Replicas:
    """A claimer that takes over runs them all again, and each that was served answers from its record."""

    spec: ClaimSpec
    claims: ActiveClaims
    index: SandboxIndex
    nats_clock: NatsClock
    now: Callable[[], float]

    def __post_init__(self) -> None:
        self._served = 0
        self.failure: ErrorInfo | None = None
        """The first. No more are begun after it."""
        self.under_way: set[ClaimKey] = set()

    @property
    def claimed(self) -> int:
        return max(self._served, int(self.spec.claim.status.get("claimedReplicas", 0)))

    async def run(self) -> None:
        # Alone, so that a bad image or volume spends two sandboxes and not two for each replica.
        alone = 1 if self.spec.request.may_spend_sandboxes else 0
        await for_each(range(alone), self._claim, at_once=1)
        await for_each(range(alone, self.spec.replicas), self._claim, at_once=AT_ONCE)

    async def _claim(self, index: int) -> None:
        spec, key = self.spec, replica_key(self.spec.claim, index)
        # The first always has its try, since the start time is rounded down to a second.
        has_begun = self.index.by_claim.count(key) > 0 or (index == 0 and not self.failure)
        while has_begun or (self.failure is None and self.now() < spec.deadline):
            has_begun = False
            self.under_way.add(key)
            result = await self.claims.outcome(spec.replica(index, self.now(), self.nats_clock.now()))
            self.under_way.remove(key)
            if result and not result.error:
                self._served += 1
                return
            if result and result.error and result.error.code != Code.OVERLOADED:
                self.failure = self.failure or result.error
                return
            await asyncio.sleep(NO_ROOM_SECONDS)
