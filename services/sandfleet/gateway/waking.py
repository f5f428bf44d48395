"""Holds the requests for a paused sandbox while a claimer resumes it."""

import asyncio
import time
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from prometheus_client import Counter, Gauge, Histogram

from sandfleet.bus import Bus, BusError
from sandfleet.gateway.address import Refusal
from sandfleet.messages import subjects
from sandfleet.messages.errors import Code, ErrorInfo, SandfleetError
from sandfleet.messages.internal import WAKE_ROUND_SECONDS, Route, WakeNeed, WakeReply
from sandfleet.messages.replies import State
from sandfleet.runtime.backoff import backoff_seconds
from sandfleet.runtime.tasks import Spawn

ANSWER_SECONDS = WAKE_ROUND_SECONDS + 2
SHORTEST_ROUND_SECONDS = 0.5
FIRST_REST_SECONDS = 2
LONGEST_REST_SECONDS = 60
REMEMBERED_FAILURES = 10_000

HELD = Gauge("sandfleet_gateway_held_requests", "Requests that wait for their sandbox to be resumed.")
WAKES = Counter("sandfleet_gateway_wakes", "Waits for a sandbox to be resumed, by result.", ["result"])
DURATION = Histogram(
    "sandfleet_gateway_wake_seconds",
    "From a sandbox's first held request until it runs.",
    buckets=(0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120),
)
for _result in ("running", "failed", "abandoned"):
    WAKES.labels(_result)  # A rate misses the step with which a series begins.


class NotWoken(Exception):
    """The sandbox could not be resumed."""

    def __init__(self, error: ErrorInfo) -> None:
        super().__init__(error.message)
        self.code = error.code


class StillWaking(Exception):
    """The time is up. The message says what the resume waits for."""


class _Failure(NamedTuple):
    error: ErrorInfo
    in_a_row: int
    rest_until: float


@dataclass(eq=False)
class _Wake:
    need: WakeNeed
    outcome: asyncio.Future[ErrorInfo | None] = field(default_factory=asyncio.Future)
    waiters: int = 0
    waits_for: str = "no claimer has answered"


class Waker:
    """All who wait for one sandbox share one question, which is repeated for as long as any of them waits.

    So a claimer that dies costs one round. After a failure, callers get that failure for a while.
    """

    def __init__(self, bus: Bus, spawn: Spawn, max_held: int) -> None:
        self._bus = bus
        self._spawn = spawn
        self._max_held = max_held
        self._held = 0
        self._under_way: dict[str, _Wake] = {}
        self._failures: OrderedDict[str, _Failure] = OrderedDict()
        HELD.set_function(lambda: self._held)

    async def wake(self, route: Route, seconds: float, *, is_sent: bool = False) -> None:
        """Returns once the sandbox runs. `is_sent` says that a request is in its Pod already."""
        is_resuming, failure = route.state == State.STARTING, self._failures.get(route.id)
        if failure and time.monotonic() < failure.rest_until and not is_resuming:
            raise NotWoken(failure.error)
        if self._held >= self._max_held:
            raise Refusal(503, f"the gateway holds {self._held} requests for paused sandboxes already")
        if not (wake := self._under_way.get(route.id)):
            need = WakeNeed(sandbox=route.id, has_begun=is_resuming)
            wake = self._under_way[route.id] = _Wake(need)
            self._spawn(self._run(wake))
        wake.need.token_generation = route.token_generation or ""
        wake.need.is_sent |= is_sent
        wake.waiters += 1
        self._held += 1
        try:
            await asyncio.wait([wake.outcome], timeout=seconds)
        finally:
            wake.waiters -= 1
            self._held -= 1
        if not wake.outcome.done():
            raise StillWaking(wake.waits_for)
        if error := wake.outcome.result():
            raise NotWoken(error)

    def give_up(self, sandbox: str) -> None:
        """For one that has ended, of which a claimer may know no more."""
        if (wake := self._under_way.get(sandbox)) and not wake.outcome.done():
            wake.outcome.set_result(SandfleetError(Code.WRONG_STATE, "it has ended").info)

    def forget_failures(self, sandbox: str) -> None:
        self._failures.pop(sandbox, None)

    async def _run(self, wake: _Wake) -> None:
        sandbox, began_at = wake.need.sandbox, time.monotonic()
        try:
            reply = await self._keep_asking(wake)
        finally:
            del self._under_way[sandbox]
        if reply is None or wake.outcome.done():
            WAKES.labels("abandoned").inc()
            return
        if reply.error:
            self._note_failure(sandbox, reply.error)
        else:
            DURATION.observe(time.monotonic() - began_at)
        WAKES.labels("failed" if reply.error else "running").inc()
        wake.outcome.set_result(reply.error)

    async def _keep_asking(self, wake: _Wake) -> WakeReply | None:
        """None once nobody waits. A resume that has begun goes on all the same."""
        while wake.waiters:
            asked_at = time.monotonic()
            try:
                answer = await self._bus.request(subjects.WAKE, wake.need.encode(), timeout=ANSWER_SECONDS)
            except BusError:
                wake.waits_for = "no claimer has answered"
            else:
                reply = WakeReply.model_validate_json(answer)
                if reply.waits_for is None:
                    return reply
                wake.waits_for = reply.waits_for
                wake.need.has_begun |= reply.has_begun
            await asyncio.sleep(asked_at + SHORTEST_ROUND_SECONDS - time.monotonic())
        return None

    def _note_failure(self, sandbox: str, error: ErrorInfo) -> None:
        earlier = self._failures.pop(sandbox).in_a_row if sandbox in self._failures else 0
        rest = backoff_seconds(earlier, first=FIRST_REST_SECONDS, longest=LONGEST_REST_SECONDS)
        self._failures[sandbox] = _Failure(error, earlier + 1, time.monotonic() + rest)
        if len(self._failures) > REMEMBERED_FAILURES:
            self._failures.popitem(last=False)
