"""Whether the sandboxes of one revision stay up. Pure."""

from dataclasses import dataclass, field

from sandfleet.pool_scaler.backoff import FORGOTTEN_SECONDS, YOUNG_SECONDS
from sandfleet.pool_scaler.plan import PoolSandboxes
from sandfleet.resources.sandboxes.network_holds import NETWORK_HOLDS
from sandfleet.resources.sandboxes.sandbox import START_FAILED, Sandbox

CRASH_REASONS = (START_FAILED, "Exited", "OOMKilled")


@dataclass
class Trust:
    """A run is the time for which a sandbox stays ready. One instant of Ready says nothing, because a
    container with no readiness probe is ready between any two crashes."""

    revision: str
    seconds: float
    crashing_since: dict[str, float] = field(default_factory=dict)
    """By UID, the first crash of each sandbox that has had no lasting run since."""
    _proven: bool = False
    _rolling: bool = False
    _cause: str = ""
    _crashed_at: float = 0
    _longest_failed_run: float = 0
    _ready_at: dict[str, float] = field(default_factory=dict)
    """By our own clock where we saw it happen: a condition's time is cut to whole seconds."""
    _claimed: dict[str, Sandbox] = field(default_factory=dict)
    """Claims prefer the new revision, so in a busy pool they hold all the evidence."""
    _credit: float = 0
    """The sum of the runs that a claim cut short, without overlaps."""
    _credited_at: float = 0

    @property
    def holds(self) -> bool:
        return self._proven and not self.crashing_since

    @property
    def crash(self) -> str:
        """The latest, for as long as it counts against the revision."""
        return self._cause if self.crashing_since or (self._rolling and not self._proven) else ""

    @property
    def lasting_seconds(self) -> float:
        """Or a template that crashes a little after `seconds` would be proven anew by each restart."""
        return self.seconds + self._longest_failed_run

    def follows(self, sandbox: Sandbox) -> bool:
        return sandbox.uid in self._claimed

    def review(self, sandboxes: PoolSandboxes, now: float, *, replaces_another: bool) -> None:
        self._rolling = replaces_another or bool(sandboxes.old_stock(self.revision))
        present = {sandbox.uid for sandbox in (*sandboxes.available, *sandboxes.starting, *sandboxes.dead)}
        self.crashing_since = {uid: at for uid, at in self.crashing_since.items() if uid in present}
        for sandbox in sandboxes.starting:
            if sandbox.revision == self.revision and sandbox.reason in CRASH_REASONS:
                self._note_crash(sandbox, now)
        for sandbox in self._running(sandboxes):
            if self._lasts_at(sandbox, now) <= now:
                self._proven = True
                self.crashing_since.pop(sandbox.uid, None)
        if self.holds:
            self._longest_failed_run = 0
        if self._proven or not self._rolling:
            # From here on, what happens to a claimed sandbox is more likely its owner's doing.
            for uid in self._claimed:
                self._ready_at.pop(uid, None)
            self._claimed.clear()

    def next_change_at(self, sandboxes: PoolSandboxes, now: float) -> float | None:
        """When time alone makes a run that matters a lasting one."""
        any_matters = self._rolling and not self._proven
        awaited = [
            each for each in self._running(sandboxes) if any_matters or each.uid in self.crashing_since
        ]
        return min((self._lasts_at(sandbox, now) for sandbox in awaited), default=None)

    def note_change(self, old: Sandbox | None, new: Sandbox | None, now: float) -> None:
        """A whole run can begin and end between two reviews."""
        known = old or new
        if known is None or known.revision != self.revision:
            return
        run = now - self._ready_since(old, now) if old and old.ready else None
        was_followed = self._claimed.pop(known.uid, None) is not None
        if old and old.locked and not was_followed:
            return
        has_given_pod = bool(new and known.warm_pool_id and not new.warm_pool_id and not new.locked)
        if new is None or has_given_pod or not self._still_speaks_for_revision(known, new, now):
            self._ready_at.pop(known.uid, None)
            if run is not None and (has_given_pod or (new or known).locked):
                self._credit_run(run, now)
            return
        is_same_run = run is not None and new.ready and new.ready_changed_at == known.ready_changed_at
        has_crashed = not new.ready and new.reason in CRASH_REASONS
        has_ended_run = not is_same_run and new.reason not in NETWORK_HOLDS
        if run is not None and has_ended_run and run < max(YOUNG_SECONDS, self.seconds):
            self._longest_failed_run, has_crashed = max(self._longest_failed_run, run), True
        if has_crashed:
            self._note_crash(new, now)
        elif new.locked:
            self._claimed[new.uid] = new
        if not new.ready or (has_crashed and new.locked):
            self._ready_at.pop(new.uid, None)
        elif old and not is_same_run:
            self._ready_at[new.uid] = now

    @staticmethod
    def _still_speaks_for_revision(old: Sandbox, new: Sandbox, now: float) -> bool:
        is_stopped = new.deleting or new.paused or new.expired(now)
        return not (is_stopped or new.outdated) and (new.uid, new.images) == (old.uid, old.images)

    def _note_crash(self, sandbox: Sandbox, now: float) -> None:
        # Every tenant sees the cause, and a claimed sandbox's message may quote its owner's output.
        why = sandbox.message and (
            f"{sandbox.reason}, after its claim" if sandbox.locked else sandbox.message
        )
        if why or not self.crash:
            self._cause = f"{sandbox.key.name}: {why or 'it did not stay ready'}"
        self._proven, self._credit, self._crashed_at = False, 0, now
        if not sandbox.locked:
            self.crashing_since.setdefault(sandbox.uid, now)

    def _credit_run(self, run: float, now: float) -> None:
        """Where every sandbox is released early, no single run is ever long enough."""
        if run <= self._longest_failed_run and now < self._crashed_at + FORGOTTEN_SECONDS:
            return  # It may have been about to crash too.
        self._credit += min(run, now - self._credited_at)
        self._credited_at = now
        self._proven |= self._credit >= self.lasting_seconds

    def _running(self, sandboxes: PoolSandboxes) -> list[Sandbox]:
        candidates = (*sandboxes.available, *self._claimed.values())
        return [each for each in candidates if each.ready and each.revision == self.revision]

    def _ready_since(self, sandbox: Sandbox, now: float) -> float:
        return self._ready_at.get(sandbox.uid, sandbox.ready_changed_at or now)

    def _lasts_at(self, sandbox: Sandbox, now: float) -> float:
        return self._ready_since(sandbox, now) + self.lasting_seconds
