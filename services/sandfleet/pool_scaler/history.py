"""What a pool's past says that a snapshot of its members does not. Pure."""

from dataclasses import dataclass, field

from sandfleet.pool_scaler.backoff import Backoff
from sandfleet.pool_scaler.plan import Members, waits_for_capacity
from sandfleet.resources.sandbox import Sandbox


@dataclass
class History:
    """A new leader starts with none, and so trusts a revision only on the word of an available member."""

    revision: str = ""
    has_been_ready: bool = False
    backoff: Backoff = field(default_factory=Backoff)
    admitted_at: dict[str, float] = field(default_factory=dict)
    """By UID, when a starting member's wait for a node or for quota ended."""

    @property
    def trusts_revision(self) -> bool:
        """Whether old stock may be given up for it."""
        return self.has_been_ready and not self.backoff.failures

    def review(self, members: Members, revision: str, now: float) -> None:
        if revision != self.revision:
            self.revision, self.has_been_ready = revision, False
        self.has_been_ready |= any(member.revision == revision for member in members.available)
        self.backoff = self.backoff.after(members, revision, now)
        unready = {member.uid for member in (*members.starting, *members.dead)}
        self.admitted_at = {uid: at for uid, at in self.admitted_at.items() if uid in unready}

    def note_change(self, old: Sandbox | None, new: Sandbox, now: float) -> None:
        """A member can get ready and be claimed between two reviews."""
        self.has_been_ready |= new.ready and new.revision == self.revision
        if self.backoff.is_ended_by(new, now):
            self.backoff = Backoff()
        if old and waits_for_capacity(old) and not waits_for_capacity(new):
            self.admitted_at[new.uid] = now
