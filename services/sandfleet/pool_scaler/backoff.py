"""Slows the refilling of a pool whose new sandboxes keep failing. Pure."""

from dataclasses import dataclass

from sandfleet.messages.replies import State
from sandfleet.pool_scaler.plan import PoolSandboxes
from sandfleet.resources.sandboxes.preparation import PREPARATION_FAILED
from sandfleet.resources.sandboxes.readiness import why_not_ready
from sandfleet.resources.sandboxes.sandbox import Sandbox
from sandfleet.runtime.backoff import backoff_seconds

MAX_PAUSE_SECONDS = 300
# A sandbox that ends later than this had started well, and says nothing against its template.
YOUNG_SECONDS = 60
FORGOTTEN_SECONDS = 900


@dataclass(frozen=True)
class Backoff:
    revision: str = ""
    failures: int = 0
    since: float = 0
    until: float = 0
    cause: str = ""

    def after(self, sandboxes: PoolSandboxes, revision: str, now: float, lasting_seconds: float) -> "Backoff":
        """Sandboxes that fail within one pause count as one failure."""
        if self.failures and (
            revision != self.revision
            or now > self.until + FORGOTTEN_SECONDS
            or any(self.is_ended_by(sandbox, now, lasting_seconds) for sandbox in sandboxes.available)
        ):
            return Backoff().after(sandboxes, revision, now, lasting_seconds)
        failed = next(
            (dead for dead in sandboxes.dead if dead.revision == revision and _failed_to_start(dead, now)),
            None,
        )
        if failed is None or now < self.until:
            return self
        until = now + backoff_seconds(self.failures, first=1, longest=MAX_PAUSE_SECONDS)
        return Backoff(revision, self.failures + 1, self.since or now, until, cause_of_death(failed, now))

    def is_ended_by(self, sandbox: Sandbox, now: float, lasting_seconds: float) -> bool:
        """It takes a sandbox made since the failures began, which was claimed ready or has stayed ready."""
        has_lasted = (sandbox.ready_changed_at or now) <= now - lasting_seconds
        is_later = sandbox.revision == self.revision and sandbox.created_at >= int(self.since)
        return is_later and sandbox.ready and (sandbox.locked or has_lasted)

    def allowed(self, wanted: int, starting: int, now: float) -> int:
        """After a second failure, sandboxes are tried one at a time."""
        if now < self.until:
            return 0
        return wanted if self.failures < 2 else min(wanted, 0 if starting else 1)


def cause_of_death(dead: Sandbox, now: float) -> str:
    if dead.state(now) is State.PAUSED:
        return f"{dead.key.name} was paused"
    if dead.state(now) is State.STARTING:
        return f"{dead.key.name} was not ready in time: {why_not_ready(dead)}"
    return f"{dead.key.name}: {dead.message or ('shutdownTime passed' if dead.expired(now) else dead.phase)}"


def _failed_to_start(dead: Sandbox, now: float) -> bool:
    state = dead.state(now)
    never_served = dead.reason == PREPARATION_FAILED or now - dead.created_at < YOUNG_SECONDS
    return state is State.STARTING or (state is State.ENDED and never_served)
