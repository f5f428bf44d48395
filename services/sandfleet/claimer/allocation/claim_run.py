"""One run of one claim on this claimer: its state, and the waits and writes that every step shares."""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import replace

from sandfleet.claimer.allocation.stopwatch import Stopwatch
from sandfleet.claimer.allocation.waiting import Holdings, Wakeup
from sandfleet.claimer.metrics import timed
from sandfleet.claimer.model.claim_state import ClaimState, Observations
from sandfleet.claimer.model.record import Record
from sandfleet.claimer.model.request import Inheritance, SubmittedClaim
from sandfleet.claimer.model.snapshot import CachedSnapshot
from sandfleet.claimer.scheduling.rate_limit import Grant
from sandfleet.claimer.scheduling.wait_limits import WaitLimits
from sandfleet.claimer.state.record_store import RecordStore
from sandfleet.envd.caller import AgentConnection
from sandfleet.kube import Key
from sandfleet.messages.replies import Step
from sandfleet.resources.sandboxes.network_rules import read_rules
from sandfleet.runtime.telemetry.event_stream import Events

# Long enough for a burst to pass, in which a third write of each record would only lengthen the wait.
UNRECORDED_SECONDS = 5


class ClaimRun(ClaimState):
    """Any number of runs may exist for one claim, here and on other claimers. The record decides."""

    def __init__(
        self,
        claim: SubmittedClaim,
        records: RecordStore,
        limits: WaitLimits,
        events: Events,
        now: Callable[[], float],
    ) -> None:
        super().__init__(claim)
        self.submitted = claim
        """`claim` is this, with what the record has decided about its snapshot."""
        self._own_rules = claim.request.network
        self.has_inherited = False
        self.held_snapshot: CachedSnapshot | None = None
        self._records = records
        self._limits = limits
        self._events = events
        self.now = now
        self.stopwatch = Stopwatch()
        self.must_read = True
        self.wake = Wakeup()
        """Set on any news that may concern the claim, to end its wait."""
        self.has_wait_slot = False
        self.held = Holdings()
        """What is given back when the run ends."""
        self.reservation = Holdings()
        """Keeps the candidate from this claimer's other claims, until its lock is decided."""
        self.create_grant: Grant | None = None
        self.created: tuple[Key, ...] = ()
        self.agent_tries = 0
        self.probed: AgentConnection | None = None
        """To the agent of this run's intent, which has answered and waits for its init."""
        self.connections: AsyncExitStack | None = None
        self.is_cold = False
        """It has found no stock, and has been counted for that."""

    async def read(self) -> None:
        """The first read assumes that there is no record, which saves the warm claim a round trip."""
        self.wake.clear()
        await self.disconnect()
        self.entry = await (self._records.load if self.entry.subject else self._records.blank)(self.claim.key)
        self.claim = self.submitted.as_decided(self.record)
        self.must_read, self.just_read = False, True

    async def disconnect(self) -> None:
        connections, self.connections, self.probed = self.connections, None, None
        if connections:
            await connections.aclose()

    def read_again(self) -> None:
        """Drops all that was observed, so that the next step follows from the stored record alone."""
        self.reservation.close()
        self.must_read, self.seen = True, Observations()

    def begin(self, deadline: float) -> None:
        request = self.claim.request
        self.revise(self.record.begun(self.claim.digest, request.namespace, request.pool or None, deadline))

    def revise(self, record: Record) -> None:
        """Changes the record in memory. The next step that needs to will store it."""
        self.entry = self.entry._replace(record=record)
        self.claim = self.submitted.as_decided(record)

    def inherit(self, snapshot: CachedSnapshot) -> None:
        """A claim that gives no network rules gets those of its snapshot."""
        rules = self._own_rules or (read_rules(snapshot.network) if snapshot.network else None)
        request = self.submitted.request.model_copy(update={"network": rules})
        source = None if self._own_rules else Inheritance(snapshot.source_id or "", snapshot.network or "")
        self.submitted, self.has_inherited = (
            replace(self.submitted, request=request, inheritance=source),
            True,
        )
        self.claim = self.submitted.as_decided(self.record)

    async def save(self, record: Record) -> None:
        """Raises `SequenceConflict` if another run has changed the record."""
        self.entry = await self._records.save(self.entry, record, self.locks)

    def reserve_wait_slot(self) -> None:
        """Raises `overloaded` if too many claims wait already."""
        if not self.has_wait_slot:
            self.held.enter_context(self._limits.slot(self.claim.owner, self.claim.size))
            self.has_wait_slot = True

    async def wait_for_stock(self, step: Step, until: float, *, announce: bool = True) -> None:
        """A claim that waits has a record, so that any claimer can cancel it or spot a conflict."""
        self.reserve_wait_slot()
        if (before := self.record.step) != step:
            await self.save(self.record.waiting(step))
            if announce and before != Step.LOCKING:
                what = "stock" if step is Step.WAITING_FOR_STOCK else "stock, or its turn to create one,"
                self.emit("claim_waiting", f"waits for {what} in pool {self.record.pool}", reason=step)
        with timed(self.stopwatch.metrics, "wait_seconds"):
            await self.wait(until)

    async def wait_for_turn(self) -> None:
        """At first, a claim whose sandbox is there needs no record: it is as if still queued."""
        self.reserve_wait_slot()
        submitted_at = self.record.deadline - self.claim.request.timeout_seconds
        if self.now() < (until := min(submitted_at + UNRECORDED_SECONDS, self.record.deadline)):
            with timed(self.stopwatch.metrics, "wait_seconds"):
                await self.wait(until)

    def wait(self, until: float) -> Awaitable[None]:
        return self.wake.wait(max(until - self.now(), 0.001))

    def emit(self, kind: str, message: str, **about: str | None) -> None:
        hub, namespace, pool = self.claim.pool_key
        (owner, claim), intent = self.claim.key, self.record.intent
        where = {"cluster": intent.cluster if intent else hub, "namespace": namespace, "pool": pool}
        self._events.emit(kind, message, owner=owner, claim=claim, **where, **about)
