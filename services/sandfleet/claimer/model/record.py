"""What claimers have decided about a claim, and the transitions by which that changes."""

import math
from collections.abc import Mapping
from typing import Generic, NamedTuple, Self, TypeVar

from pydantic import ConfigDict

from sandfleet.kube import HUB, Key
from sandfleet.messages.base import Model
from sandfleet.messages.errors import Code, ErrorInfo, SandfleetError
from sandfleet.messages.replies import ClaimMetrics, Kept, SandboxInfo, Size, Step

KEPT_SECONDS = 24 * 3600
# A request that was stored this long after a release of its id or batch may have been sent before it.
RELEASE_OVERLAP_SECONDS = 0.25

CANCELLED = SandfleetError(Code.CANCELLED, "the claim was released before it got a sandbox").info

M = TypeVar("M", bound=Model)


class ClaimKey(NamedTuple):
    owner: str
    id: str


class StoredModel(Model):
    """Keeps the fields that a newer release has added, so that they survive a rewrite by this one."""

    model_config = ConfigDict(frozen=True, extra="allow")


class _StoredSize(Size, StoredModel):
    pass


class _StoredKept(Kept, StoredModel):
    pass


class _StoredSandbox(SandboxInfo, StoredModel):
    kept: _StoredKept | None = None
    size: _StoredSize | None = None


class _StoredError(ErrorInfo, StoredModel):
    pass


class _StoredMetrics(ClaimMetrics, StoredModel):
    pass


class Intent(StoredModel):
    """One guarded write. Whoever finds an intent repeats that write instead of choosing another sandbox."""

    cluster: str
    namespace: str
    name: str
    uid: str
    version: int
    lock: str
    lock_type: str
    ready_by: float | None = None
    """Set if the sandbox needs setup before it can be handed out."""

    @property
    def key(self) -> Key:
        return Key(self.cluster, self.namespace, self.name)


class Record(StoredModel):
    """A claim's record, which is pending until it has a `sandbox` or an `error`. It never holds a token."""

    digest: str | None = None
    """None if only a release has been seen for this id."""
    namespace: str | None = None
    pool: str | None = None
    deadline: float = 0
    step: str | None = None
    """What a pending claim is doing."""
    failures: tuple[str, ...] = ()
    """Why each sandbox that the claim has spent did not get ready."""
    admitted: bool = False
    """Some claimer has had room for the claim to wait."""
    cold_name: str | None = None
    """The name chosen for a sandbox that is created for this claim."""
    cold_place: tuple[str, str] | None = None
    """That sandbox's cluster and namespace, if it is not beside the hub's pool."""
    built_from: str | None = None
    """The template and the build that `pool` stands for, wherever its tag has moved since."""
    snapshot: str | None = None
    """The id of the snapshot to restore, whatever has become of its name since."""
    snapshot_image: str | None = None
    """The image that the intent's sandbox must be given for that."""
    has_tag_moved: bool | None = None
    """A sandbox with the snapshot's tag turned out to run another digest."""
    restored_boot: str | None = None
    """The start of that sandbox's agent in which the snapshot was restored whole."""
    intent: Intent | None = None
    sandbox: _StoredSandbox | None = None
    error: _StoredError | None = None
    metrics: _StoredMetrics | None = None
    is_recovered: bool | None = None
    """The outcome was inferred from a lock, whose claimer may have died before the agent's init."""
    release_requested: bool = False
    """A release came while nothing was pending. It cancels a request that was still in the queue."""
    abandoned: tuple[str, ...] = ()
    """Locks that this claim may have written but will never hand out. Only `LockHistory` sets this."""

    @property
    def pending(self) -> bool:
        return self.digest is not None and self.sandbox is None and self.error is None

    @property
    def cancelled(self) -> bool:
        return self.error is not None and self.error.code == Code.CANCELLED

    @property
    def cold_key(self) -> Key | None:
        if not self.cold_name:
            return None
        return Key(*self.cold_place or (HUB, self.namespace or ""), self.cold_name)

    @property
    def member_in_use(self) -> str | None:
        """The member cluster in which a pending claim locks or creates a sandbox."""
        place = self.intent or self.cold_key
        return place.cluster if place and place.cluster != HUB and self.pending else None

    def begun(self, digest: str, namespace: str | None, pool: str | None, deadline: float) -> Self:
        """A first try, or a new one after a failure."""
        reset = {} if self is NO_RECORD else _BLANK
        return self._with(reset, digest=digest, namespace=namespace, pool=pool, deadline=deadline)

    def of_template(self, pool: str | None, built_from: str | None) -> Self:
        return self._with(pool=pool, built_from=built_from)

    def restoring(self, snapshot: str, namespace: str | None, pool: str | None) -> Self:
        return self._with(snapshot=snapshot, namespace=namespace, pool=pool, snapshot_image=None)

    def needing_image(self, image: str | None) -> Self:
        return self._with(snapshot_image=image)

    def knowing_tag_moved(self) -> Self:
        return self._with(has_tag_moved=True)

    def restored(self, boot: str) -> Self:
        return self._with(restored_boot=boot)

    def waiting(self, step: Step) -> Self:
        return self._with(step=step, intent=None, admitted=True)

    def creating(self, key: Key) -> Self:
        place = None if key[:2] == (HUB, self.namespace) else key[:2]
        return self._with(step=Step.CREATING, cold_name=key.name, cold_place=place, admitted=True)

    def locking(self, intent: Intent) -> Self:
        admitted = self.admitted or intent.ready_by is not None
        return self._with(step=Step.LOCKING, intent=intent, admitted=admitted, restored_boot=None)

    def setting_up(self) -> Self:
        return self._with(step=Step.WAITING_READY, admitted=True)

    def keeping_failed(self, failure: str) -> Self:
        """The sandbox failed its setup, but the claim asked to be given it anyway."""
        return self._with(failures=(failure,))

    def abandoning(self, failure: str | None = None) -> Self:
        """Gives up the chosen sandbox. With a `failure`, that sandbox counts as spent."""
        failures = (*self.failures, failure) if failure else self.failures
        return self._with(step=None, intent=None, cold_name=None, cold_place=None, failures=failures)

    def served(self, sandbox: SandboxInfo, error: ErrorInfo | None = None) -> Self:
        """With an `error` for a sandbox that failed its setup and is kept."""
        stored, why = _StoredSandbox(**vars(sandbox)), error and _StoredError(**vars(error))
        return self._with(_SETTLED, sandbox=stored, error=why, cold_name=None, cold_place=None)

    def failed(self, error: ErrorInfo) -> Self:
        return self._with(_SETTLED, error=_StoredError(**vars(error)), intent=None)

    def measured(self, metrics: ClaimMetrics) -> Self:
        return self._with(metrics=_StoredMetrics(**vars(metrics)))

    def recovered(self) -> Self:
        return self._with(is_recovered=True, metrics=_StoredMetrics())

    def released_early(self) -> Self:
        return self._with(release_requested=True)

    def with_abandoned(self, locks: tuple[str, ...]) -> Self:
        return self if locks == self.abandoned else self._with(abandoned=locks)

    def _with(self, reset: Mapping[str, object] = {}, **changes: object) -> Self:
        return self.model_copy(update={**reset, **changes})


NO_RECORD = Record()
_BLANK = {field: value for field, value in vars(NO_RECORD).items() if field != "abandoned"}
_SETTLED = {field: _BLANK[field] for field in ("deadline", "step", "admitted", "release_requested")}


class Entry(NamedTuple, Generic[M]):
    """A value in the records' stream, with all that a compare-and-set of it needs."""

    subject: str = ""
    generation: int = 0
    """Counts this replica's reconnections to the stream."""
    record: M | None = None
    sequence: int = 0
    stored_at: float = math.inf
    """By NATS's clock, if the value was read from there."""
    was_pending: bool = False
    """Whether NATS holds a pending record, which `record` may already have replaced in memory."""
