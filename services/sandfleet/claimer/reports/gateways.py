"""Notes the breaks between a batch's owner and its sandboxes, which may be over long before the release."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass

from nats.aio.msg import Msg
from pydantic import ValidationError

from sandfleet.bus import Bus, BusError, NoResponders
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.reports.scope import batch_of
from sandfleet.claimer.state.sandbox_index import SandboxIndex
from sandfleet.messages import subjects
from sandfleet.messages.internal import FailedRequest, UptimeQuestion
from sandfleet.messages.replies import State

ANSWER_SECONDS = 0.25
CHECK_SECONDS = 1
# Checks in a row that find no gateway. After the first few, it may only be reconnecting to NATS.
CHECKS_FOR_DOUBT, CHECKS_FOR_OUTAGE = 2, 6
# After NATS was away, the gateways get this many checks to come back to it. They served meanwhile.
CHECKS_TO_RECONNECT = 10
# Until a gateway has answered, one check in this many asks although no batch needs it.
CHECKS_PER_SEARCH = 30


@dataclass(eq=False)
class GatewayWatch:
    bus: Bus
    index: SandboxIndex
    note: Callable[[CachedSandbox, str, str], None]
    """Takes an incident's reason and its message."""
    has_agents: Callable[[], bool]
    """Whether any sandbox of a batch may be running the agent."""
    now: Callable[[], float]

    def __post_init__(self) -> None:
        self._misses = 0
        self._has_seen_one = False
        self._noted: set[tuple[str, str]] = set()

    async def is_missing(self) -> bool:
        """One that is slow to answer is there. None is missing from an installation that never had one."""
        question = UptimeQuestion(seconds=0).encode()
        try:
            await self.bus.request(subjects.GATEWAY_UPTIME, question, timeout=ANSWER_SECONDS)
        except BusError as error:
            return self._has_seen_one and isinstance(error, NoResponders)
        self._has_seen_one = True
        return False

    async def run(self) -> None:
        async with self.bus.listening(subjects.FAILED_REQUESTS, self._receive):
            for check in itertools.count():
                interrupted = self.bus.interrupted
                await asyncio.sleep(CHECK_SECONDS)
                is_due = self.has_agents() or not (self._has_seen_one or check % CHECKS_PER_SEARCH)
                is_missing = is_due and await self.is_missing()
                self.on_check(is_missing=is_missing, was_cut_off=interrupted.done() or not self.bus.connected)

    def on_check(self, *, is_missing: bool, was_cut_off: bool) -> None:
        if was_cut_off or not is_missing:
            self._misses = -CHECKS_TO_RECONNECT if was_cut_off else min(self._misses + 1, 0)
            self._noted.clear()
            return
        self._misses += 1
        if self._misses < CHECKS_FOR_DOUBT:
            return
        what, now = "outage" if self._misses >= CHECKS_FOR_OUTAGE else "unreachable", self.now()
        for sandbox in self.index.cache.values():
            is_affected = sandbox.batch and sandbox.agent_plan and sandbox.state(now) is State.RUNNING
            if is_affected and batch_of(sandbox) and (sandbox.id, what) not in self._noted:
                self._noted.add((sandbox.id, what))
                self.note(sandbox, what, "no gateway was running for a time while it ran")

    def on_failure(self, failure: FailedRequest) -> None:
        """A pause, a resume or an update that its owner asked for explains a failure."""
        sandbox = self.index.by_id.first(failure.sandbox)
        if not (sandbox and sandbox.batch) or sandbox.deleting or sandbox.outdated:
            return
        if sandbox.state(self.now()) in (State.RUNNING, State.UNREACHABLE):
            what = "outage" if failure.lacks_route else "unreachable"
            self.note(sandbox, what, f"a gateway failed its owner's request: {failure.problem}")

    def _receive(self, message: Msg) -> None:
        with contextlib.suppress(ValidationError):
            self.on_failure(FailedRequest.model_validate_json(message.data))
