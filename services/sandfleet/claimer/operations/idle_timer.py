"""Pauses the sandboxes that have asked for that once they are idle."""

from collections.abc import Callable
from dataclasses import dataclass

import structlog
from prometheus_client import Counter

from sandfleet.bus import Bus, BusError
from sandfleet.claimer.model.idling import may_pause_when_idle
from sandfleet.claimer.model.pause import begin_patch
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.state.owners import Owners
from sandfleet.claimer.state.sandbox_writer import SandboxWriter
from sandfleet.envd.caller import AgentError
from sandfleet.kube import Key
from sandfleet.messages import subjects
from sandfleet.messages.actors import IDLE_TIMER
from sandfleet.messages.internal import UptimeQuestion
from sandfleet.resources.keys.signing import Keyring
from sandfleet.resources.sandboxes.pauses import new_pause_id
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.sandboxes.availability import LONGEST_GAP_SECONDS, Serving
from sandfleet.runtime.sandboxes.pod_dialer import PodDialer
from sandfleet.runtime.signals import Signal
from sandfleet.runtime.telemetry.event_stream import Events

# After an outage, callers have this long to come back, or the sandbox's idle time if that is shorter.
OUTAGE_GRACE_SECONDS = 300
RECHECK_SECONDS = 15
SOONEST_CHECK_SECONDS = 0.25
GATEWAY_ANSWER_SECONDS = 1

CHECKS = Counter("sandfleet_idle_checks", "Looks at a sandbox that pauses when idle, by result.", ["result"])
for _result in ("used", "paused", "postponed", "unanswered"):
    CHECKS.labels(_result)  # A rate misses the step with which a series begins.

log = structlog.get_logger()


@dataclass(eq=False)
class IdleTimer:
    """The agent keeps the time, since all traffic passes it. It is asked when that time could next be up."""

    bus: Bus
    cache: Cache[CachedSandbox]
    tokens: Keyring
    dialer: PodDialer
    owners: Owners
    writer: SandboxWriter
    events: Events
    now: Callable[[], float]

    def __post_init__(self) -> None:
        self.due: Signal[[Key]] = Signal()
        self._serving: Serving | None = None

    def keys(self) -> list[Key]:
        return [sandbox.key for sandbox in self.cache.values() if may_pause_when_idle(sandbox, self.now())]

    def on_sandbox_change(self, _: CachedSandbox | None, new: CachedSandbox | None) -> None:
        if new and new.idle_seconds:
            self.due.emit(new.key)

    def on_serving(self, report: Serving) -> None:
        self._serving = report

    async def reconcile(self, key: Key) -> float | None:
        sandbox = self.cache.get(key)
        if not (sandbox and may_pause_when_idle(sandbox, self.now())):
            return None
        result, seconds = await self._check(sandbox)
        CHECKS.labels(result).inc()
        return self.now() + max(seconds, SOONEST_CHECK_SECONDS)

    async def _check(self, sandbox: CachedSandbox) -> tuple[str, float]:
        """What came of it, and how soon to look again."""
        assert sandbox.holder
        soon = min(sandbox.idle_seconds, RECHECK_SECONDS)
        try:
            async with self.dialer.agent(sandbox) as agent:
                idle = await agent.idle_seconds(self.tokens.token(sandbox.id, sandbox.holder.lock.key_id))
        except AgentError as error:
            log.info("an agent does not say whether it is idle", sandbox=sandbox.id, error=str(error))
            return "unanswered", soon
        if idle < sandbox.idle_seconds:
            return "used", sandbox.idle_seconds - idle
        if not await self._could_be_reached(sandbox):
            return "postponed", soon
        policy, seconds = self.owners.policy(sandbox.holder.claim.owner), sandbox.idle_seconds
        patch = begin_patch(sandbox, policy, new_pause_id(), self.now(), idle_seconds=seconds)
        if not await self.writer.write(sandbox.key, sandbox.version, patch, IDLE_TIMER):
            return "postponed", soon
        message = f"{sandbox.key.name} has been idle for {seconds} s, and is to pause"
        self.events.emit("sandbox_idle", message, **sandbox.about())
        return "paused", soon

    async def _could_be_reached(self, sandbox: CachedSandbox) -> bool:
        seconds, now, report = min(sandbox.idle_seconds, OUTAGE_GRACE_SECONDS), self.now(), self._serving
        if report is None or now - report.until > LONGEST_GAP_SECONDS:
            return False
        if now - report.since.get(sandbox.key.cluster, now) < seconds:
            return False
        try:
            question = UptimeQuestion(seconds=seconds).encode()
            await self.bus.request(subjects.GATEWAY_UPTIME, question, timeout=GATEWAY_ANSWER_SECONDS)
        except BusError:
            return False
        return True
