"""The rule about locks, which keeps a claim to one sandbox (G2)."""

from sandfleet.claimer.model.record import Intent, Record
from sandfleet.claimer.model.sandbox import CachedSandbox

MAX_ABANDONED = 32


class LockHistory:
    """Accounts for every lock of one claim. A lock is always one of these:

    - The **intent**: stored in the record before it is written. No other lock is ever handed out.
    - **Tried**: this run has sent the write, which may land at any time, even after the claimer has died.
    - **Lost**: the sandbox has left the intent's version without the lock, so the write can never land.
    - **Abandoned**: neither the intent nor lost. The record lists the lock, and a sandbox that shows it is
      deleted. No other lock is ever deleted, since NATS may have lost word that it was handed out.

    `RecordStore.save` passes every record through `account`, so no transition can forget a lock.
    """

    def __init__(self) -> None:
        self._tried: list[str] = []
        self._lost: tuple[str, ...] = ()

    def note_tried(self, intent: Intent) -> None:
        """Call this before the write is sent."""
        if intent.lock not in self._tried:
            self._tried.append(intent.lock)

    def note_lost(self, intent: Intent) -> None:
        self._lost += (intent.lock,)

    def is_lost(self, intent: Intent) -> bool:
        return intent.lock in self._lost

    def account(self, before: Record | None, after: Record) -> Record:
        """`after`, with every lock abandoned that is neither its intent nor lost."""
        kept = after.intent.lock if after.intent else None
        known = dict.fromkeys((*self.known_to(before), *after.abandoned, *self._tried))
        abandoned = [lock for lock in known if lock != kept and lock not in self._lost]
        return after.with_abandoned(tuple(abandoned[-MAX_ABANDONED:]))

    def is_missing_from(self, record: Record) -> bool:
        """Whether the record lacks a tried lock: NATS lost the record, and another claimer made a new one."""
        return bool(set(self._tried).difference(self.known_to(record), self._lost))

    @staticmethod
    def known_to(record: Record | None) -> tuple[str, ...]:
        if record is None:
            return ()
        return (*record.abandoned, record.intent.lock) if record.intent else record.abandoned

    @staticmethod
    def is_abandoned(sandbox: CachedSandbox, record: Record | None) -> bool:
        return bool(record and sandbox.holder and sandbox.holder.lock.text in record.abandoned)
