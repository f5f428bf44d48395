"""What a pool's past says that a snapshot of its sandboxes does not. Pure."""

from sandfleet.pool_scaler.backoff import Backoff
from sandfleet.pool_scaler.plan import PoolSandboxes, waits_for_capacity
from sandfleet.pool_scaler.trust import Trust
from sandfleet.resources.sandboxes.sandbox import Sandbox


class History:
    """A new leader starts with none, and so trusts a revision only on the word of an available sandbox."""

    def __init__(self, trust_seconds: float) -> None:
        self.trust = Trust("", trust_seconds)
        self.backoff = Backoff()
        self.fallback_backoff = Backoff()
        """The last good revision can fail too, as when its image has been deleted."""
        self.admitted_at: dict[str, float] = {}
        """By UID, when a starting sandbox's wait for a node or for quota ended."""

    @property
    def trusts_revision(self) -> bool:
        """Whether old stock may be given up for it."""
        return self.trust.holds and not self.backoff.failures

    def review(self, sandboxes: PoolSandboxes, revision: str, now: float, good: str | None = None) -> None:
        """`good` is the last good revision, if that is another."""
        if revision != self.trust.revision:
            self.trust = Trust(revision, self.trust.seconds)
        self.trust.review(sandboxes, now, replaces_another=good is not None)
        self.fallback_backoff = (
            self.fallback_backoff.after(sandboxes, good, now, self.trust.seconds) if good else Backoff()
        )
        self.backoff = self.backoff.after(sandboxes, revision, now, self.trust.lasting_seconds)
        unready = {sandbox.uid for sandbox in (*sandboxes.starting, *sandboxes.dead)}
        self.admitted_at = {uid: at for uid, at in self.admitted_at.items() if uid in unready}

    def note_change(self, old: Sandbox | None, new: Sandbox | None, now: float) -> None:
        """A sandbox can get ready and be claimed between two reviews."""
        self.trust.note_change(old, new, now)
        if new is None:
            return
        if self.backoff.is_ended_by(new, now, self.trust.lasting_seconds):
            self.backoff = Backoff()
        if old and waits_for_capacity(old) and not waits_for_capacity(new):
            self.admitted_at[new.uid] = now
