"""Pauses or deletes a Sandbox whose time has come, unless an outage kept its owner from extending it."""

import contextlib
from collections.abc import Callable

from nats.aio.msg import Msg

from sandfleet.bus import Bus, BusError
from sandfleet.kube import Json, Key, Kube, KubeError, NotFound, clock
from sandfleet.kube.client import MERGE_PATCH
from sandfleet.kube.resource import FINAL_PHASES
from sandfleet.messages.base import format_precise_time, format_time
from sandfleet.pod_keeper.outages import Outages, postponements
from sandfleet.pod_keeper.status import KeptSandbox
from sandfleet.resources import names
from sandfleet.resources.sandboxes.pauses import annotating, back_to_paused
from sandfleet.resources.sandboxes.readiness import why_not_ready
from sandfleet.resources.sandboxes.sandbox import NOT_STARTED
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.controller.reconciler import earliest
from sandfleet.runtime.sandboxes import availability
from sandfleet.runtime.sandboxes.endings import note_ending
from sandfleet.runtime.signals import Signal

# A rule that refuses every write to a Sandbox must not keep it for ever.
MAX_REFUSAL_SECONDS = 24 * 3600

Emit = Callable[[KeptSandbox, str, str, str | None], None]


def next_deadline(sandbox: KeptSandbox) -> float | None:
    if sandbox.phase in FINAL_PHASES:
        return sandbox.shutdown_at
    return earliest(sandbox.pause_at, None if sandbox.awaits_retention else sandbox.shutdown_at)


def postponement(sandbox: KeptSandbox, until: float) -> Json:
    """The patch that moves a Sandbox's deadlines to `until`."""
    times = {"pauseTime": sandbox.pause_at, "shutdownTime": sandbox.shutdown_at}
    spec = {field: format_time(until) for field, at in times.items() if at is not None and at < until}
    count = postponements(sandbox, next_deadline(sandbox) or 0) + 1
    annotations = {names.POSTPONED_ANNOTATION: f"{count} {format_time(until)}"}
    if "shutdownTime" in spec and sandbox.kept_until == sandbox.shutdown_at:
        # Or a resume would take this for an end that its owner has chosen.
        annotations[names.KEPT_UNTIL_ANNOTATION] = format_time(until)
    return {"spec": spec, "metadata": {"annotations": annotations}}


class Deadlines:
    def __init__(
        self,
        bus: Bus,
        kube: Callable[[str], Kube],
        sandboxes: Cache[KeptSandbox],
        grace_seconds: float,
        emit: Emit,
    ) -> None:
        self._bus = bus
        self._kube = kube
        self._sandboxes = sandboxes
        self._emit = emit
        self._outages = Outages(grace_seconds)
        self._overdue: set[Key] = set()
        self._refused: set[Key] = set()
        """Those that took no write when they were due."""
        self.due: Signal[[Key]] = Signal()

    def begin_term(self) -> None:
        self._outages.leading_since = clock.now()

    async def note_report(self, message: Msg) -> None:
        """Takes a service's report that it serves, and queues the deadlines that waited for one."""
        self._outages.note(availability.Serving.model_validate_json(message.data))
        await self._bus.publish_best_effort(message.reply, b"")
        while self._overdue:
            self.due.emit(self._overdue.pop())

    async def enforce(self, sandbox: KeptSandbox, deadline: float) -> bool:
        """For a deadline that has passed. False if it must wait: the next report queues its key again."""
        now = clock.now()
        is_extendable = sandbox.handed_out and sandbox.phase not in FINAL_PHASES
        fair = self._outages.fair_deadline(sandbox, deadline, now) if is_extendable else deadline
        if fair is None:
            self._overdue.add(sandbox.key)
            return False
        if is_extendable and fair <= now < deadline + MAX_REFUSAL_SECONDS:
            await self._check_writable(sandbox.key)
            if sandbox.key in self._refused:
                fair = self._outages.after_outage(sandbox, deadline, now)
        if fair > now:
            await self._postpone(sandbox, fair)
        elif not sandbox.expired(now) or (is_extendable and deadline == sandbox.pause_at):
            # Cleared, or it would pause again the moment that it is resumed.
            mark = annotating({names.TIMED_PAUSE_ANNOTATION: format_precise_time(now)})
            await self._sandboxes.write(sandbox, mark | {"spec": {"paused": True, "pauseTime": None}})
        elif is_extendable and sandbox.is_resuming:
            why = f"its lifetime was over before it had started: {why_not_ready(sandbox)}"
            if await self._sandboxes.write(sandbox, back_to_paused(NOT_STARTED, why)):
                self._emit(sandbox, "resume_failed", f"stays paused: {why}", NOT_STARTED)
        else:
            await self._expire(sandbox)
        return True

    def on_change(self, old: KeptSandbox | None, new: KeptSandbox | None) -> None:
        if old and not (new and next_deadline(new) == next_deadline(old)):
            self._refused.discard(old.key)

    async def _check_writable(self, key: Key) -> None:
        """Admission may refuse every extend, and still let the delete pass."""
        patch = {"metadata": {"annotations": {names.TIMED_AT_ANNOTATION: format_time(clock.now())}}}
        path, query = names.SANDBOXES.path(key.namespace, key.name), {"dryRun": "All"}
        try:
            with contextlib.suppress(NotFound):
                await self._kube(key.cluster).call(
                    "PATCH", path, patch, query=query, content_type=MERGE_PATCH
                )
        except KubeError:
            self._refused.add(key)
            raise

    async def _postpone(self, sandbox: KeptSandbox, until: float) -> None:
        if await self._sandboxes.write(sandbox, postponement(sandbox, until)):
            what = f"is kept until {format_time(until)}, so that it can be extended after an outage"
            self._emit(sandbox, "deadline_postponed", what, None)

    async def _expire(self, sandbox: KeptSandbox) -> None:
        if await self._sandboxes.remove(sandbox):
            self._emit(sandbox, "sandbox_expired", "was deleted at its shutdownTime", "expired")
            if sandbox.owner:
                with contextlib.suppress(BusError):  # The claimers note it too, if any is running.
                    await note_ending(self._bus, sandbox.ending(clock.now(), "expired"))
