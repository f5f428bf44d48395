"""Keeps the times at which owners' calls could reach no claimer or no e2b-api, which nobody saw fail."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

from sandfleet.bus import Bus, BusError, NoResponders, SequenceConflict
from sandfleet.bus.streams import last_message
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.reports.facts import WHOLE, BatchKey
from sandfleet.claimer.reports.service_times import CLAIMER, E2B_API, OUTAGE_SECONDS, ServiceTimes
from sandfleet.claimer.state.sandbox_index import SandboxIndex
from sandfleet.messages import subjects
from sandfleet.runtime.tasks import for_each

CHECK_SECONDS = 1
ANSWER_SECONDS = 0.5
NAMESPACES_AT_ONCE = 32
# After NATS was away, e2b-api gets this long to come back to it. It holds its calls meanwhile.
RECONNECT_SECONDS = 5


@dataclass(eq=False)
class OutageWatch:
    """The times are stored for each namespace with a batch's sandbox, so they outlast replicas and shards."""

    bus: Bus
    index: SandboxIndex
    is_serving: Callable[[], bool]
    now: Callable[[], float]

    def __post_init__(self) -> None:
        self._held = self.index.cache.index(lambda s: s.home_namespace if s.batch and s.holder else None)
        self._times: dict[str, ServiceTimes] = {}
        self._cut_off_at = 0.0

    def on_sandbox_change(self, _: CachedSandbox | None, new: CachedSandbox | None) -> None:
        if new and new.batch and new.holder and new.home_namespace not in self._times:
            self._times[new.home_namespace] = ServiceTimes()

    def doubt(self, sandbox: CachedSandbox, *, has_expired: bool) -> str | None:
        """The outage that may be why the sandbox ends now, in words."""
        times = self._times.get(sandbox.home_namespace)
        if times is None or sandbox.claimed_at is None:
            return None
        is_e2b = (sandbox.claim or "").startswith(subjects.E2B_CLAIM_PREFIX)
        unheard_since = (sandbox.timed_at or sandbox.claimed_at) if has_expired else None
        return times.doubt(sandbox.claimed_at, self.now(), is_e2b=is_e2b, unheard_since=unheard_since)

    async def catch_up(self, namespace: str) -> None:
        """Just after an outage, a release may come before the first check."""
        times = self._times.get(namespace)
        if times is None or self.now() - times.served_at.get(CLAIMER, 0) >= OUTAGE_SECONDS:
            with contextlib.suppress(BusError, TimeoutError):
                async with asyncio.timeout(ANSWER_SECONDS):
                    await self._read(namespace)

    async def run(self) -> NoReturn:
        interrupted = self.bus.interrupted
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            if interrupted.done() or not self.bus.connected:
                interrupted, self._cut_off_at = self.bus.interrupted, self.now()
            if self._times and self.is_serving():
                with contextlib.suppress(BusError):
                    check = partial(self._check, has_e2b_api=await self._has_e2b_api())
                    await for_each(list(self._times), check, at_once=NAMESPACES_AT_ONCE)

    async def _has_e2b_api(self) -> bool | None:
        """None if it is slow to answer, or may only be reconnecting."""
        try:
            await self.bus.request(subjects.ANY_E2B_REPLICA, timeout=ANSWER_SECONDS)
        except BusError as error:
            is_gone = isinstance(error, NoResponders) and self.now() - self._cut_off_at > RECONNECT_SECONDS
            return False if is_gone else None
        return True

    async def _check(self, namespace: str, *, has_e2b_api: bool | None) -> None:
        times, sequence = await self._read(namespace)
        is_there = has_e2b_api or (has_e2b_api is None and E2B_API in times.served_at)
        times.note(self.now(), has_e2b_api=is_there)
        with contextlib.suppress(SequenceConflict):  # Another replica has just done it.
            await self.bus.publish_acked(_subject(namespace), times.encode(), after=sequence)
        if not self._held.count(namespace):
            self._times.pop(namespace, None)

    async def _read(self, namespace: str) -> tuple[ServiceTimes, int]:
        stored = await last_message(self.bus, subjects.REPORTS_STREAM, _subject(namespace))
        if stored:
            self._times[namespace] = ServiceTimes.model_validate_json(stored.body)
        return self._times.setdefault(namespace, ServiceTimes()), stored.sequence if stored else 0


def _subject(namespace: str) -> str:
    return BatchKey(subjects.NOBODY, subjects.token(namespace)).subject(WHOLE, "served")
