"""Tells of an autoscaler's work: in its status, in both kinds of event, and in metrics."""

from dataclasses import dataclass

from prometheus_client import Counter, Gauge

from sandfleet.kube import Json, Key, clock
from sandfleet.pool_autoscaler.autoscalers import Autoscaler
from sandfleet.pool_autoscaler.model.decision import Decision, Reason
from sandfleet.pool_autoscaler.sizes import Sizes
from sandfleet.pool_autoscaler.status import Verdicts, status_of
from sandfleet.resources import conditions
from sandfleet.resources.names import POOL_AUTOSCALERS
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.signals import Signal
from sandfleet.runtime.telemetry.event_stream import Events
from sandfleet.runtime.telemetry.kube_events import Recorder, Subject

STATUS_PAUSE_SECONDS = 2
# The reasons of conditions that are worth a warning, and the reason of that Kubernetes Event.
_WARNINGS = {
    "FailedGetTarget": "FailedGetScale",
    "ConflictingAutoscaler": "ConflictingAutoscaler",
    "InvalidCronPolicy": "FailedComputeReplicas",
    "FailedScale": "FailedScale",
    "ScaleBlocked": "ScaleBlocked",
    Reason.BUDGET: "ScaleBlocked",
}

RESIZES = Counter("sandfleet_autoscaler_resizes", "Changes of a pool's size, by reason.", ["reason"])
WANTED = Gauge(
    "sandfleet_autoscaler_wanted_replicas",
    "The size that a pool's policies want, before its owner's budget. Absent at 0.",
    ["namespace", "pool"],
)
for _reason in Reason:
    RESIZES.labels(_reason)  # A rate misses the step with which a series begins.


@dataclass(eq=False)
class Reporter:
    cache: Cache[Autoscaler]
    events: Events
    recorder: Recorder

    def __post_init__(self) -> None:
        self._written_at: dict[Key, float] = {}
        self.has_resized: Signal[[Key, int, int, Decision]] = Signal()
        """With the pool, and its size before and after."""

    def end_term(self) -> None:
        WANTED.clear()

    def forget(self, autoscaler: Autoscaler) -> None:
        self._written_at.pop(autoscaler.key, None)

    def wanted(self, pool: Key, size: int) -> None:
        WANTED.labels(pool.namespace, pool.name).set(size)
        if not size:
            WANTED.remove(pool.namespace, pool.name)

    def resized(
        self, autoscaler: Autoscaler, owner: str | None, before: Sizes, after: Sizes, decision: Decision
    ) -> None:
        was, now = sum(before.values()), sum(after.values())
        places = ", ".join(f"{cluster}={size}" for cluster, size in after.items())
        message = f"from {was} to {now}{f' ({places})' if len(after) > 1 else ''}: {decision.why}"
        RESIZES.labels(decision.reason).inc()
        self.has_resized.emit(autoscaler.pool_key, was, now, decision)
        self.recorder.record(_subject(autoscaler), "ScaledDown" if now < was else "ScaledUp", message)
        self._emit(autoscaler, "pool_resized", decision.reason, message, owner)

    async def write_status(
        self, autoscaler: Autoscaler, verdicts: Verdicts, fields: Json, *, at_once: bool = False
    ) -> float | None:
        """Returns when to try again, if it is too soon or the object has changed."""
        now, old = clock.now(), autoscaler.status
        status = status_of(autoscaler, verdicts, now) | fields
        if old | status == old:
            return None
        may_at = self._written_at.get(autoscaler.key, 0) + STATUS_PAUSE_SECONDS
        if now < may_at and not at_once and old.get("observedGeneration") == autoscaler.generation:
            return may_at
        if not await self.cache.write_status(autoscaler, status):
            return now
        self._written_at[autoscaler.key] = now
        known = {conditions.find(old, type_).get("reason") for type_ in Verdicts._fields}
        for _, reason, message in dict.fromkeys(verdicts):
            if reason in _WARNINGS and reason not in known:
                self.recorder.record(_subject(autoscaler), _WARNINGS[reason], message, warning=True)
                self._emit(autoscaler, "scaling_blocked", reason, message, None)
        return None

    def _emit(self, autoscaler: Autoscaler, kind: str, reason: str, message: str, owner: str | None) -> None:
        _, namespace, pool = autoscaler.pool_key
        about = f"PoolAutoscaler/{autoscaler.key.name}"
        self.events.emit(
            kind, message, namespace=namespace, pool=pool, object=about, reason=reason, owner=owner
        )


def _subject(autoscaler: Autoscaler) -> Subject:
    return Subject(POOL_AUTOSCALERS, "PoolAutoscaler", autoscaler.key, autoscaler.uid)
