"""The claims that run on this claimer, and the news that wakes them."""

from collections.abc import Callable, Iterator
from typing import NoReturn

import structlog

from sandfleet.claimer.allocation.lock_collector import LockCollector
from sandfleet.claimer.allocation.runner import Claim, NoRoomForCopy
from sandfleet.claimer.metrics import CLAIMS
from sandfleet.claimer.model.request import SubmittedClaim
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.parts import Parts
from sandfleet.claimer.state.record_store import ClaimKey, NoRoomForRecord
from sandfleet.kube import Key
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.replies import ClaimResult

log = structlog.get_logger()


class ActiveClaims:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._claims: dict[ClaimKey, set[Claim]] = {}
        self.janitor = LockCollector(parts, self._claims.__contains__)
        parts.holdings.cache.on_change(self._on_sandbox_change)
        parts.peers.on("cancelled", lambda owner, claim: self._wake(ClaimKey(owner, claim)))
        parts.peers.on("batch_released", self._wake_batch)

    async def outcome(self, order: SubmittedClaim) -> ClaimResult | None:
        """None if there is no room here for a claim that another claimer has admitted."""
        claim, key, result = Claim(self._parts, order), order.key, None
        self._claims.setdefault(key, set()).add(claim)
        try:
            result = await claim.run()
        except NoRoomForCopy:
            pass
        except NoRoomForRecord as error:
            refusal = SandfleetError(Code.OVERLOADED, str(error)).info
            result = ClaimResult(id=key.id, status="failed", error=refusal)
            CLAIMS.labels(refusal.code).inc()
            claim.progress.emit("claim_failed", refusal.message, reason=refusal.code)
        except Exception as error:
            # Ending the process would hand the same request to the next claimer, and end that too.
            log.exception("claim failed unexpectedly", owner=key.owner, claim=key.id)
            failure = SandfleetError(Code.UNAVAILABLE, f"internal error: {type(error).__name__}")
            result = ClaimResult(id=key.id, status="failed", error=failure.info)
        finally:
            self._claims[key].remove(claim)
            if not self._claims[key]:
                del self._claims[key]
        self.janitor.review(key, result.sandbox.id if result and result.sandbox else None)
        return result

    def is_waiting(self, key: ClaimKey) -> bool:
        return any(claim.progress.seated for claim in self._claims.get(key, ()))

    def waiting(self) -> Iterator[SubmittedClaim]:
        return (claim.order for claim in self._all() if claim.progress.seated)

    async def keep_records(self, ready: Callable[[], object]) -> NoReturn:
        def opened() -> None:
            ready()
            for key in self._claims:  # Each writes its record again, if that was lost.
                self._wake(key)

        async def learn() -> None:
            await self._parts.holdings.learn_locks()
            await self._parts.unstored_releases.load()

        await self._parts.records.keep(learn, opened)

    def _all(self) -> Iterator[Claim]:
        return (claim for copies in self._claims.values() for claim in copies)

    def _wake(self, key: ClaimKey) -> None:
        for claim in self._claims.get(key, ()):
            claim.progress.wake.set()

    def wake_in(self, pool: Key | None) -> None:
        """Each then chooses its clusters again."""
        for claim in self._all():
            if pool in (None, claim.order.pool_key):
                claim.progress.wake.set()

    def _wake_batch(self, owner: str, batch: str) -> None:
        for claim in self._all():
            if (claim.order.owner, claim.order.request.batch) == (owner, batch):
                claim.progress.wake.set()

    def _on_sandbox_change(self, old: CachedSandbox | None, new: CachedSandbox | None) -> None:
        # It may be in setup here, or another claimer may have served a copy of a claim that waits here.
        for sandbox in (old, new):
            if sandbox and sandbox.holder:
                self._wake(sandbox.holder.claim)
