"""Notes what is done to sandboxes, and stores the audit events that follow from that."""

from collections.abc import Callable
from dataclasses import dataclass

from sandfleet.claimer.model import audit_entries as entries
from sandfleet.claimer.model.audit_trail import Trail, acts_in, read_trail, trail_of, unnoted_acts, with_trail
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.model.snapshot import CachedSnapshot
from sandfleet.kube import Json
from sandfleet.messages.actors import OWNER, Actor
from sandfleet.messages.event_types import Act
from sandfleet.messages.replies import Feature, SandboxInfo
from sandfleet.resources.keys.signing import Keyring
from sandfleet.runtime.audit.log import AuditLog, Entry


@dataclass(frozen=True)
class SandboxAudit:
    log: AuditLog
    keys: Keyring
    find: Callable[[str], CachedSandbox | None]
    """In the cache, by id."""
    kept_seconds: float
    now: Callable[[], float]

    def add(self, entry: Entry) -> None:
        """One that is past the retention is not brought back."""
        if entry.at > self.now() - self.kept_seconds:
            self.log.add(entry)

    def noting_claim(self, lock_patch: Json, lock: str, uid: str, actor: Actor) -> Json:
        """A lock without a trail is the owner's own."""
        if actor == OWNER:
            return lock_patch
        return with_trail(lock_patch, Trail(claimed_by=actor), self.keys, lock.partition(".")[0], uid)

    def noting(self, patch: Json, sandbox: CachedSandbox, actor: Actor) -> Json:
        """The patch, with a note of what it does and of what others have done since the last note."""
        if sandbox.holder is None or sandbox.in_setup:
            return patch
        trail, now = trail_of(sandbox, self.keys), self.now()
        if not (new := unnoted_acts(sandbox, trail, now) + acts_in(patch, sandbox, actor, now)):
            return patch
        pairs = zip(trail.acts, self._entries(sandbox, trail), strict=True)
        unstored = [act for act, entry in pairs if not self.log.has_stored(entry.subject)]
        paused = patch.get("spec", {}).get("paused", sandbox.pause_asked)
        trail = trail.keeping([*unstored, *new], paused=paused, timed_pause=sandbox.timed_pause)
        return with_trail(patch, trail, self.keys, sandbox.holder.lock.key_id, sandbox.uid)

    def has_unnoted_act(self, sandbox: CachedSandbox) -> bool:
        if sandbox.holder is None or sandbox.in_setup or sandbox.deleting:
            return False
        if not (sandbox.pause_asked or sandbox.audit_trail or sandbox.kept_until):
            return False
        return trail_of(sandbox, self.keys).paused != sandbox.pause_asked

    def claimed(self, sandbox: SandboxInfo, asker: Actor = OWNER) -> None:
        """The lock decides who claimed, since somebody else may be repeating the request."""
        if locked := self.find(sandbox.id):
            trail = locked.audit_trail and read_trail(locked.audit_trail, self.keys, locked.uid)
            asker = trail.claimed_by if trail else OWNER
        self.add(entries.claim_entry(sandbox, asker, self.now()))

    def ended(self, ended: SandboxInfo) -> None:
        if ended.reason != "abandoned":  # It was never handed out.
            self.add(entries.end_entry(ended, self.now()))

    def snapshot_requested(self, snapshot: CachedSnapshot, actor: Actor) -> None:
        source, now = self.find(snapshot.source_id or ""), self.now()
        where = entries.about(source.summary(now)) if source else {"features": [Feature.AGENT.value]}
        where |= {
            "namespace": snapshot.key.namespace,
            "owner": snapshot.holder,
            "sandbox": snapshot.source_id,
        }
        message = f"asked for the snapshot {snapshot.id}"
        self.add(Entry(snapshot.id, Act.SNAPSHOT_REQUESTED, actor, snapshot.asked_at, message, where))

    def on_sandbox_change(self, old: CachedSandbox | None, new: CachedSandbox | None) -> None:
        if new and new.audit_trail and not (old and old.audit_trail == new.audit_trail):
            self.store_trail(new)

    def store_trail(self, sandbox: CachedSandbox) -> None:
        if trail := read_trail(sandbox.audit_trail, self.keys, sandbox.uid):
            for entry in self._entries(sandbox, trail):
                self.add(entry)

    async def wait_for_trail(self, sandbox: CachedSandbox) -> None:
        """Before its deletion, after which nothing could make its last acts' events again."""
        trail = sandbox.audit_trail and read_trail(sandbox.audit_trail, self.keys, sandbox.uid)
        if trail and any(self.log.is_waiting(entry.subject) for entry in self._entries(sandbox, trail)):
            await self.log.catch_up()

    def _entries(self, sandbox: CachedSandbox, trail: Trail) -> list[Entry]:
        where = entries.about(sandbox.summary(self.now())) if trail.acts else {}
        return [entries.act_entry(act, sandbox.key.name, where) for act in trail.acts]
