"""Notes what happens to the sandboxes of batches, and how they end."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from sandfleet.bus import Bus
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.reports.facts import Incident, Kind, Sighting, loss_of, shortened
from sandfleet.claimer.reports.gateways import GatewayWatch
from sandfleet.claimer.reports.inquiries import Inquiries
from sandfleet.claimer.reports.journal import Journal
from sandfleet.claimer.reports.outages import OutageWatch
from sandfleet.claimer.reports.peaks import PeakReader
from sandfleet.claimer.reports.scope import batch_of
from sandfleet.claimer.reports.verdicts import OVERDUE, POSTPONED
from sandfleet.claimer.state.clusters import ClusterSelection
from sandfleet.claimer.state.sandbox_index import SandboxIndex
from sandfleet.kube import HUB, KubeError
from sandfleet.messages import subjects
from sandfleet.messages.base import parse_time
from sandfleet.messages.replies import SandboxInfo, State
from sandfleet.runtime.tasks import Spawn

# A member that is silent for less has harmed no run, unless that run ended meanwhile.
SILENCE_SECONDS = 5
# Without an outage, a deadline is postponed as soon as it is due.
OVERDUE_SECONDS = 2
INQUIRIES_AT_ONCE = 8
INQUIRY_SECONDS = 3
STORE_SECONDS = 0.5
# After this many agents in a row have been silent on a node, its others are not waited for.
SILENT_AGENTS = 3
SILENT_NODE_SECONDS = 10


@dataclass(eq=False)
class IncidentRecorder:
    bus: Bus
    journal: Journal
    index: SandboxIndex
    clusters: ClusterSelection
    inquiries: Inquiries
    peaks: PeakReader
    outages: OutageWatch
    spawn: Spawn
    now: Callable[[], float]

    def __post_init__(self) -> None:
        self.gateways = GatewayWatch(self.bus, self.index, self.note_now, self.peaks.follows_any, self.now)
        self._inquiring = asyncio.Semaphore(INQUIRIES_AT_ONCE)
        self._awaiting_inquiry: set[str] = set()
        self._silent_members: set[str] = set()
        self._silent_nodes: dict[tuple[str, str | None], tuple[int, float]] = {}

    def on_sandbox_change(self, old: CachedSandbox | None, new: CachedSandbox | None) -> None:
        if not (new and new.batch and batch_of(new)) or new.deleting:
            return
        old, now = old if old and old.uid == new.uid and old.handed_out else None, self.now()
        state, has_changed = new.state(now), old is None or old.state(now) is not new.state(now)
        if new.loss and not (old and old.loss == new.loss):
            self._note(new, loss_of(new.id, new.loss.what, new.loss.reason, new.loss.at))
            if new.loss.reason in ("out_of_memory", "restarted"):
                self._inquire(new)
        if new.postponed and not (old and old.postponed == new.postponed):
            self._note_postponement(old, new)
        if state is State.RUNNING:
            self.peaks.follow(new)
        elif state is State.ENDED and has_changed:
            self._note_ending(new, new.ending(now, "deleted"), f"{Kind.ENDING}-{new.id}-pod")
        has_restarted = new.restarted_at and new.restarted_at != (old and old.restarted_at)
        is_in_trouble = state is State.UNREACHABLE or new.reason == "OOMKilled"
        if has_restarted or (is_in_trouble and (has_changed or (old and old.reason != new.reason))):
            self._inquire(new)

    def on_gone(self, last: CachedSandbox, ended: SandboxInfo) -> None:
        """`last` is the sandbox as it was just before."""
        self._note_last_state(last)
        if ended.reason == "expired" and not last.postponed:  # A postponement has its own verdict.
            self._note_doubt(last, has_expired=True)
        self._note_ending(last, ended, f"{Kind.ENDING}-{last.id}")

    async def before_release(self, sandbox: CachedSandbox) -> None:
        """A harness releases a broken sandbox sooner than Kubernetes shows it, and that ends all evidence."""
        if not batch_of(sandbox):
            return
        state = sandbox.state(self.now())
        self._note_last_state(sandbox)
        if sandbox.key.cluster != HUB and self.clusters.is_unreachable(sandbox.key.cluster):
            self._note_silence(sandbox)
        elif state in (State.RUNNING, State.UNREACHABLE) or sandbox.reason == "OOMKilled":
            with contextlib.suppress(KubeError, TimeoutError):
                async with asyncio.timeout(INQUIRY_SECONDS):
                    await self._examine(sandbox, is_running=state is State.RUNNING)
        if not self.journal.is_failing:  # Or a release of many would wait for each.
            await self.outages.catch_up(sandbox.home_namespace)
        if state is not State.ENDED:
            self._note_doubt(sandbox, has_expired=False)
        if not self.journal.is_failing:
            await self.journal.flush(STORE_SECONDS)

    def on_clusters_change(self) -> None:
        for member in self.clusters.connected():
            if member != HUB and member not in self._silent_members and self.clusters.is_unreachable(member):
                self._silent_members.add(member)
                self.spawn(self._watch_silence(member))

    async def _examine(self, sandbox: CachedSandbox, *, is_running: bool) -> None:
        has_agent = is_running and sandbox.agent_plan is not None
        silence = await self._ask_agent(sandbox) if has_agent else None
        if has_agent and await self.gateways.is_missing():
            self.note_now(sandbox, "outage", "no gateway was running when it was released")
        if silence and await self.inquiries.still_needs_its_pod(sandbox):
            self.note_now(sandbox, "unreachable", f"its agent did not answer when it was released: {silence}")
        if silence or not has_agent or sandbox.restarted_at:
            await self._look_at_pod(sandbox)

    async def _ask_agent(self, sandbox: CachedSandbox) -> str | None:
        node, began = (sandbox.key.cluster, sandbox.node), time.monotonic()
        self._silent_nodes = {key: each for key, each in self._silent_nodes.items() if each[1] > began}
        if self._silent_nodes.get(node, (0, 0))[0] >= SILENT_AGENTS:
            return f"the last {SILENT_AGENTS} on its node did not, so it was not waited for"
        silence = await self.peaks.read(sandbox)
        if silence and time.monotonic() - began > 1:  # A refusal shows that the node is there.
            self._silent_nodes[node] = (
                self._silent_nodes.get(node, (0, 0))[0] + 1,
                began + SILENT_NODE_SECONDS,
            )
        else:
            self._silent_nodes.pop(node, None)
        return silence

    def _inquire(self, sandbox: CachedSandbox) -> None:
        async def inquire() -> None:
            async with self._inquiring:
                self._awaiting_inquiry.remove(sandbox.id)
                with contextlib.suppress(KubeError, TimeoutError):
                    async with asyncio.timeout(INQUIRY_SECONDS):
                        await self._look_at_pod(sandbox)

        if sandbox.id not in self._awaiting_inquiry:
            self._awaiting_inquiry.add(sandbox.id)
            self.spawn(inquire())

    async def _look_at_pod(self, sandbox: CachedSandbox) -> None:
        await self.inquiries.look_at_pod(sandbox, partial(self._note, sandbox))

    async def _watch_silence(self, member: str) -> None:
        await asyncio.sleep(SILENCE_SECONDS)
        self._silent_members.remove(member)
        if member in self.clusters.connected() and self.clusters.is_unreachable(member):
            for sandbox in self.index.cache.values():
                if sandbox.batch and sandbox.key.cluster == member:
                    self._note_silence(sandbox)

    def _note_silence(self, sandbox: CachedSandbox) -> None:
        if sandbox.state(self.now()) not in (State.PAUSED, State.ENDED):
            self.note_now(sandbox, "outage", f"its cluster {sandbox.key.cluster} did not answer")

    def _note_last_state(self, sandbox: CachedSandbox) -> None:
        if sandbox.paused and sandbox.resume_failure:
            self.note_now(sandbox, "resume_failed", sandbox.resume_failure)
        elif sandbox.state(self.now()) is State.UNREACHABLE and not sandbox.outdated:
            why = sandbox.message or sandbox.reason
            self.note_now(sandbox, "unreachable", f"it was not ready at its end: {why}")
        elif sandbox.state(self.now()) is State.STARTING and (sandbox.is_resuming or sandbox.active_pause):
            # A harness gives up on a slow resume long before that resume fails.
            self.note_now(sandbox, "unreachable", "it was still being resumed at its end")

    def _note_doubt(self, sandbox: CachedSandbox, *, has_expired: bool) -> None:
        if doubt := self.outages.doubt(sandbox, has_expired=has_expired):
            self.note_now(sandbox, "interrupted", doubt)

    def _note_postponement(self, old: CachedSandbox | None, new: CachedSandbox) -> None:
        is_overdue = old and old.shutdown_at and self.now() - old.shutdown_at > OVERDUE_SECONDS
        if until := parse_time(new.postponed.partition(" ")[2]):
            what = OVERDUE if is_overdue else POSTPONED
            self._note(new, Incident(sandbox=new.id, what=what, at=until), replace=True)

    def _note_ending(self, last: CachedSandbox, ended: SandboxInfo, part: str) -> None:
        if batch := batch_of(last):
            self.journal.note(batch, ended.claim, part, Sighting.of(ended), ended.namespace, replace=True)

    def note_now(self, sandbox: CachedSandbox, what: str, message: str) -> None:
        self._note(
            sandbox, Incident(sandbox=sandbox.id, what=what, at=self.now(), message=shortened(message))
        )

    def _note(self, sandbox: CachedSandbox, incident: Incident, *, replace: bool = False) -> None:
        if (batch := batch_of(sandbox)) and sandbox.claim:
            what = subjects.token(incident.what) + ("-restart" if incident.is_restart else "")
            part = f"{Kind.INCIDENT}-{sandbox.id}-{what}"
            self.journal.note(batch, sandbox.claim, part, incident, sandbox.home_namespace, replace=replace)
