"""All that one run of a claim knows, and so all that `next_step` goes by."""

from dataclasses import dataclass, field
from typing import NamedTuple

from sandfleet.claimer.model.locks import LockHistory
from sandfleet.claimer.model.record import NO_RECORD, Entry, Record
from sandfleet.claimer.model.request import ResolvedOptions, SubmittedClaim
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.model.snapshot import CachedSnapshot
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.resources.sandboxes.pool import Pool


class Candidate(NamedTuple):
    """An unlocked sandbox that a source offers."""

    sandbox: CachedSandbox
    lock_type: str


class EmptyPool(NamedTuple):
    """The warm stock's answer when it has nothing."""

    was_late: bool
    """Whether the deadline had passed before the stock was asked."""
    can_create: bool
    """False while every usable cluster's cache is stale, and so may hide stock."""
    problem: str | None = None


class AgentFailure(NamedTuple):
    """A failed try at setting up a sandbox's agent."""

    message: str
    retry_at: float | None
    """None if trying again cannot help."""


@dataclass(slots=True)
class Observations:
    """What the steps have found out since the record was read. Reading it again starts these afresh."""

    refusal: SandfleetError | None = None
    """Why the claim cannot go on: a release, a failed check, or an error of a step."""
    kubernetes_failed: bool = False
    pool: Pool | None = None
    """The hub's pool."""
    options: ResolvedOptions | None = None
    is_checked: bool = False
    empty_pool: EmptyPool | None = None
    candidate: Candidate | None = None
    sandbox: CachedSandbox | None = None
    """The sandbox that is known to carry the intent's lock."""
    agent_failure: AgentFailure | None = None
    is_set_up: bool = False
    snapshot: CachedSnapshot | None = None
    is_image_matched: bool = False
    is_restored: bool = False
    is_restore_confirmed: bool = False
    are_rules_confirmed: bool = False


@dataclass(eq=False, slots=True)
class ClaimState:
    """Only `entry` outlives the claimer. Any claimer can carry on from that and from the Sandbox."""

    claim: SubmittedClaim
    entry: Entry[Record] = field(default_factory=Entry)
    just_read: bool = False
    """No step has been taken since the record was read."""
    locks: LockHistory = field(default_factory=LockHistory)
    seen: Observations = field(default_factory=Observations)
    own_lock: str | None = None
    """That of the last intent which this run has stored."""
    is_queued_to_create: bool = False
    last_kubernetes_error: str = ""

    @property
    def record(self) -> Record:
        return self.entry.record or NO_RECORD

    @property
    def options(self) -> ResolvedOptions:
        assert self.seen.options, "the steps FindPool and Lock resolve the options"
        return self.seen.options

    def timeout(self) -> SandfleetError:
        cause = self.last_kubernetes_error and f": {self.last_kubernetes_error}"
        return SandfleetError(Code.TIMEOUT, f"no sandbox could be locked in time{cause}")
