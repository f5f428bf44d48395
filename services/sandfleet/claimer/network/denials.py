"""Reads what firewalls have denied, and tells the owners."""

import asyncio
import contextlib
import random
import resource
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from sandfleet.claimer.model.sandbox import CachedSandbox, FirewallPod
from sandfleet.claimer.network.denial_reports import ReportLimit, read_denials
from sandfleet.claimer.scheduling.rate_limit import FairRateLimiter
from sandfleet.egress.caller import FirewallError
from sandfleet.kube import KubeError
from sandfleet.messages.network_verbs import DenialsReply
from sandfleet.resources.keys.agent_keys import AgentKeys
from sandfleet.runtime.sandboxes.pod_dialer import PodDialer
from sandfleet.runtime.signals import Signal
from sandfleet.runtime.tasks import Spawn, race, wait_for_event
from sandfleet.runtime.telemetry.event_stream import Events

# A firewall keeps its denials until they are read. So the first poll can stay out of the claim's way.
PAUSE_SECONDS = 1
POLL_SECONDS = 240
# When another claimer polls the firewall, or when that does not answer.
RETRY_SECONDS = 30
# Each poll holds a connection. Sandboxes beyond the limit are asked at each retry, without a wait.
MAX_POLLS = 10_000
# Otherwise sandboxes that are denied all the time could each cost a call a second. Owners take turns.
POLLS_PER_SECOND = 100
LAST_ANSWER_SECONDS = 1


class _Followed(NamedTuple):
    pod: FirewallPod
    about: dict[str, str | None]
    ended: asyncio.Event
    limit: ReportLimit


@dataclass(eq=False)
class Denials:
    """A firewall lets one claimer at a time wait for its denials, and gives each denial to one."""

    keys: AgentKeys
    dialer: PodDialer
    events: Events
    spawn: Spawn
    now: Callable[[], float]

    def __post_init__(self) -> None:
        self.reported: Signal[[str]] = Signal()
        """With the owner."""
        self._followed: dict[str, _Followed] = {}
        self._polls = asyncio.Semaphore(min(MAX_POLLS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2))
        self._rate = FairRateLimiter(POLLS_PER_SECOND)
        self._quick_reads = asyncio.Semaphore(64)

    async def read(self, pod: FirewallPod, *, unreported: bool, seconds: float = 0) -> DenialsReply | None:
        """None if another claimer waits for the unreported ones."""
        async with self.dialer.firewall(*pod) as firewall:
            signer = await self.keys.signer()
            answer = await firewall.denials(signer, {"unreported": unreported, "waitSeconds": seconds})
        return None if answer is None else read_denials(answer, self.now())

    def on_sandbox_change(self, old: CachedSandbox | None, new: CachedSandbox | None) -> None:
        pod = new.firewall_pod if new and new.holder and new.handed_out else None
        if old and (followed := self._followed.get(old.id)) and followed.pod != pod:
            self._followed.pop(old.id).ended.set()
        if new and pod and new.id not in self._followed:
            self._followed[new.id] = _Followed(pod, new.about(), asyncio.Event(), ReportLimit())
            self.spawn(self._follow(self._followed[new.id]))

    async def _follow(self, followed: _Followed) -> None:
        pause: float = PAUSE_SECONDS
        while not await wait_for_event(followed.ended, pause) and await self._has_turn(followed):
            pause = await self._poll(followed) or RETRY_SECONDS * random.uniform(0.5, 1.5)
        await self._read_at_once(followed)  # A firewall outlives the containers that it confines.

    async def _has_turn(self, followed: _Followed) -> bool:
        """False if the sandbox has ended first."""
        granted = asyncio.Event()
        with self._rate.queueing(followed.about["owner"] or "", granted.set):
            if not granted.is_set():
                await race(granted.wait(), followed.ended.wait())
        return not followed.ended.is_set()

    async def _poll(self, followed: _Followed) -> float | None:
        """Returns how soon to poll again, if this claimer has had an answer."""
        if self._polls.locked():
            await self._read_at_once(followed)
            return None
        pauses: list[float | None] = []

        async def poll() -> None:
            pauses.append(await self._report(followed, POLL_SECONDS))

        async def until_too_late() -> None:
            await followed.ended.wait()
            await asyncio.sleep(LAST_ANSWER_SECONDS)

        async with self._polls:
            await race(poll(), until_too_late())
        return pauses[0] if pauses else None

    async def _read_at_once(self, followed: _Followed) -> None:
        async with self._quick_reads:
            await self._report(followed, 0)

    async def _report(self, followed: _Followed, seconds: float) -> float | None:
        with contextlib.suppress(FirewallError, KubeError):
            if reply := await self.read(followed.pod, unreported=True, seconds=seconds):
                for message, reason, destination in followed.limit.admit(reply, self.now()):
                    self.events.emit(
                        "egress_denied", message, reason=reason, destination=destination, **followed.about
                    )
                    self.reported.emit(followed.about["owner"] or "")
                return max(followed.limit.closed_for(self.now()), PAUSE_SECONDS)
        return None
