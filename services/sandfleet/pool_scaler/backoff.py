"""Slows the refilling of a pool whose members keep failing."""

from dataclasses import dataclass

MAX_PAUSE_SECONDS = 300
# Once a member has been ready this long, or has been claimed, its template is taken to work.
PROVEN_SECONDS = 10


@dataclass
class Backoff:
    revision: str = ""
    failures: int = 0
    until: float = 0
    cause: str = ""

    def note_failure(self, revision: str, cause: str, now: float) -> None:
        """Members that fail within one pause count as one failure."""
        self.revision, self.cause = revision, cause
        if now >= self.until:
            self.until = now + min(2 ** min(self.failures, 20), MAX_PAUSE_SECONDS)
            self.failures += 1

    def allowed(self, wanted: int, starting: int, now: float) -> int:
        """After a second failure, members are tried one at a time."""
        if now < self.until:
            return 0
        return wanted if self.failures < 2 else min(wanted, 0 if starting else 1)
