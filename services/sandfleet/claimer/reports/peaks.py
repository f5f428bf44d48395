"""Asks the agents of batches' sandboxes for the most that they have used."""

import asyncio
import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.reports.facts import Kind, Use
from sandfleet.claimer.reports.journal import Journal
from sandfleet.claimer.reports.scope import batch_of
from sandfleet.claimer.state.sandbox_index import SandboxIndex
from sandfleet.envd.caller import AgentError, AgentRefused
from sandfleet.messages.replies import State
from sandfleet.resources.keys.signing import Keyring
from sandfleet.runtime.sandboxes.pod_dialer import PodDialer
from sandfleet.runtime.tasks import Spawn, wait_for_event

FIRST_SECONDS = 5
LONGEST_SECONDS = 60
READS_PER_SECOND = 10
ANSWER_SECONDS = 2
BEFORE_EXPIRY_SECONDS = 1


@dataclass(eq=False)
class PeakReader:
    """A release asks one last time. The other reads are for a sandbox that ends without notice."""

    journal: Journal
    index: SandboxIndex
    tokens: Keyring
    dialer: PodDialer
    spawn: Spawn
    now: Callable[[], float]

    def __post_init__(self) -> None:
        self._due: list[tuple[float, str, float]] = []
        """A heap of the time, the sandbox's id, and the time since its last read."""
        self._followed: set[str] = set()
        self._is_sooner = asyncio.Event()

    def follow(self, sandbox: CachedSandbox) -> None:
        if sandbox.agent_plan and sandbox.id not in self._followed:
            self._followed.add(sandbox.id)
            self._schedule(sandbox, FIRST_SECONDS)

    def follows_any(self) -> bool:
        return bool(self._followed)

    async def read(self, sandbox: CachedSandbox) -> str | None:
        """Returns why the agent did not answer, if it did not."""
        batch = batch_of(sandbox)
        assert batch
        assert sandbox.holder
        try:
            async with asyncio.timeout(ANSWER_SECONDS), self.dialer.agent(sandbox) as agent:
                peak = await agent.peak(self.tokens.token(sandbox.id, sandbox.holder.lock.key_id))
        except AgentRefused:  # It answers, as one from an earlier release does.
            return None
        except (AgentError, TimeoutError) as error:
            return str(error) or f"no answer came in {ANSWER_SECONDS} s"
        use = Use(
            sandbox=sandbox.id,
            at=self.now(),
            memory_bytes=peak["memoryBytes"],
            cpus=peak["cpus"],
            cpu_seconds=peak["cpuSeconds"],
        )
        part = f"{Kind.USE}-{sandbox.id}-{(sandbox.pod_uid or '')[:8].encode().hex()}-{sandbox.restarts}"
        self.journal.note(batch, sandbox.holder.claim.id, part, use, sandbox.home_namespace, replace=True)
        return None

    async def run(self) -> NoReturn:
        while True:
            self._is_sooner.clear()
            if not self._due:
                await self._is_sooner.wait()
            elif (seconds := self._due[0][0] - self.now()) > 0:
                await wait_for_event(self._is_sooner, seconds)
            elif self._read_next():
                await asyncio.sleep(1 / READS_PER_SECOND)

    def _read_next(self) -> bool:
        _, sandbox_id, waited = heapq.heappop(self._due)
        sandbox = self.index.by_id.first(sandbox_id)
        if not (sandbox and batch_of(sandbox) and sandbox.state(self.now()) is State.RUNNING):
            self._followed.discard(sandbox_id)
            return False
        self._schedule(sandbox, min(2 * waited, LONGEST_SECONDS))
        self.spawn(self.read(sandbox))
        return True

    def _schedule(self, sandbox: CachedSandbox, seconds: float) -> None:
        now = self.now()
        last = min(sandbox.shutdown_at or math.inf, sandbox.pause_at or math.inf) - BEFORE_EXPIRY_SECONDS
        heapq.heappush(self._due, (min(now + seconds, last if last > now else math.inf), sandbox.id, seconds))
        if self._due[0][1] == sandbox.id:
            self._is_sooner.set()
