"""The steps that `next_step` chooses from, and that `ClaimRunner` takes."""

from dataclasses import dataclass
from enum import StrEnum

from sandfleet.claimer.model.claim_state import Candidate
from sandfleet.claimer.model.record import Intent, Record
from sandfleet.claimer.model.sandbox import CachedSandbox


class Source(StrEnum):
    """The name of a `SandboxSource`."""

    WARM = "warm"
    NEW = "new"


@dataclass(slots=True)
class Answer:
    """Ends the run with this record's outcome."""

    record: Record


@dataclass(slots=True)
class HandBack:
    """Ends the run with no outcome: this claimer is full, and another has admitted the claim."""


@dataclass(slots=True)
class Repair:
    """Stores what NATS has lost of the record."""

    record: Record


@dataclass(slots=True)
class Begin:
    """Starts a pending record in memory. The first step that needs to will store it."""


@dataclass(slots=True)
class FindTemplate:
    """Resolves the template that the claim names to a build, and so to a pool."""


@dataclass(slots=True)
class FindSnapshot:
    """Finds and holds the snapshot that the claim names, which may also decide its pool."""


@dataclass(slots=True)
class MatchImage:
    """Checks that the candidate has the snapshot's image, or may be given it."""

    candidate: Candidate


@dataclass(slots=True)
class Restore:
    """Has the snapshot keeper restore the snapshot into a running sandbox, unless the record shows that."""

    sandbox: CachedSandbox
    ready_by: float


@dataclass(slots=True)
class ConfirmRules:
    """Has the sandbox's network rules in force before its result is given, or gives the sandbox up."""

    sandbox: CachedSandbox


@dataclass(slots=True)
class ConfirmRestore:
    """Gives up a sandbox whose container has restarted between its restore and its hand-over."""

    sandbox: CachedSandbox


@dataclass(slots=True)
class FindPool:
    """Finds the pool, if the owner may claim in its namespace, and resolves the options."""


@dataclass(slots=True)
class Check:
    """Checks the claim's image, agent and volumes against the pool, and the owner's quota."""


@dataclass(slots=True)
class Acquire:
    """Asks a source for a candidate."""

    source: Source


@dataclass(slots=True)
class AwaitFreshCache:
    """Waits beside a pool that looks empty, since a stale cache may hide stock."""

    until: float


@dataclass(slots=True)
class StoreIntent:
    """Signs a lock for the candidate, and stores the intent to write it."""

    candidate: Candidate
    ready_by: float | None
    probes_agent: bool = False
    """Its setup is only an init. If its agent answers meanwhile, the lock will also be the hand-over."""


@dataclass(slots=True)
class Lock:
    """Finds out whether the intent's lock is on its sandbox, and writes the lock if not.

    Without `may_write`, a lock that is not there ends the claim with `timeout`.
    """

    intent: Intent
    may_write: bool


@dataclass(slots=True)
class SetUp:
    """Sets up a running sandbox's agent, if it has one, and then ends the setup with a second write."""

    sandbox: CachedSandbox
    ready_by: float


@dataclass(slots=True)
class Initialise:
    """Stores the variables, pushes the rules and sends the init of a sandbox that is handed over."""

    sandbox: CachedSandbox
    ready_by: float


@dataclass(slots=True)
class AnnounceSetup:
    """Stores and announces that the claim waits for its locked sandbox."""

    sandbox: CachedSandbox
    lock_type: str


@dataclass(slots=True)
class AwaitReady:
    """Waits for the locked sandbox to change."""

    until: float


@dataclass(slots=True)
class KeepFailed:
    """Ends the setup of a sandbox that failed it, for reserveFailedSandbox."""

    sandbox: CachedSandbox


@dataclass(slots=True)
class Abandon:
    """Gives up a sandbox that failed its setup, and deletes it."""

    failure: str
    sandbox_id: str | None = None


@dataclass(slots=True)
class LeaveMember:
    """Abandons the claim's lock in a member cluster that does not answer."""

    member: str


@dataclass(slots=True)
class Retry:
    """Pauses after an error of Kubernetes."""


@dataclass(slots=True)
class HandOut:
    """Checks that the sandbox is still wanted, and stores it as the outcome."""

    sandbox: CachedSandbox


@dataclass(slots=True)
class Fail:
    """Stores an error as the outcome."""

    record: Record


@dataclass(slots=True)
class IfUnchanged:
    """Takes `then` only if the API server still has the sandbox as the cache shows it."""

    sandbox: CachedSandbox
    then: KeepFailed | Abandon | Fail


_Starting = Repair | Begin | FindTemplate | FindPool | Check
_Acquiring = Acquire | AwaitFreshCache | StoreIntent | Lock | LeaveMember | Retry
_SettingUp = SetUp | Initialise | AnnounceSetup | AwaitReady | IfUnchanged | KeepFailed | Abandon
Restoring = FindSnapshot | MatchImage | Restore | ConfirmRestore
Work = _Starting | _Acquiring | _SettingUp | Restoring | ConfirmRules | HandOut | Fail
"""Every step that does not end the run."""
