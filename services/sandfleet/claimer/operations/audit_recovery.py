"""Stores the audit events of sandboxes that no request's own claimer has stored."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

import structlog
from pydantic import ValidationError

from sandfleet.bus import Bus, BusError
from sandfleet.bus.streams import last_message, stored_subjects
from sandfleet.claimer.audit.sandboxes import SandboxAudit
from sandfleet.claimer.model.audit_entries import CLAIM, END, end_entry, unexplained_end_entry
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.model.snapshot import CachedSnapshot
from sandfleet.claimer.state.clusters import CLUSTER_REMOVED
from sandfleet.claimer.state.sandbox_finder import SandboxFinder
from sandfleet.claimer.state.sandbox_writer import SandboxWriter
from sandfleet.kube import HUB, Key, KubeError
from sandfleet.kube.resource import FINAL_PHASES
from sandfleet.messages.actors import KUBECTL, UNKNOWN
from sandfleet.messages.errors import SandfleetError
from sandfleet.messages.event_types import Act
from sandfleet.messages.replies import SandboxInfo
from sandfleet.messages.streams import Event
from sandfleet.messages.subjects import AUDIT, AUDIT_STREAM
from sandfleet.runtime.audit.log import audit_subject
from sandfleet.runtime.tasks import for_each

# Time for the claimer that did it to store the event, and for the note of an ending.
HEAD_START_SECONDS = 1
# A claimer's own write for such a pause usually comes sooner, and carries the note.
PAUSE_SECONDS = 0.25
RETRY_SECONDS = 5
# How many times as long as a sweep took the next one waits.
SWEEP_REST = 20
TICK_SECONDS = 0.25
AT_ONCE = 16

Check = Callable[[], Awaitable[object]]

log = structlog.get_logger()


@dataclass(eq=False)
class AuditRecovery:
    """It checks on what it sees happen, and compares the stream with the cache for what it has not seen."""

    bus: Bus
    audit: SandboxAudit
    finder: SandboxFinder
    writer: SandboxWriter
    serves: Callable[[str], bool]
    """Whether the sandboxes of a namespace are this shard's."""
    is_loaded: Callable[[str], bool]
    now: Callable[[], float]

    def __post_init__(self) -> None:
        self._checks: dict[str, tuple[float, Check]] = {}
        self._has_checks = asyncio.Event()
        self._may_sweep_at = 0.0
        self._loaded: set[str] = set()

    def sweep_soon(self) -> None:
        self._later("sweep", self._sweep, max(self._may_sweep_at - time.monotonic(), 0))

    def on_caches_change(self, clusters: Iterable[str]) -> None:
        before, self._loaded = self._loaded, set(filter(self.is_loaded, clusters))
        if self._loaded - before:
            self.sweep_soon()

    def on_sandbox_change(self, old: CachedSandbox | None, new: CachedSandbox | None) -> None:
        if new and self.audit.has_unnoted_act(new):
            self._later(f"pause {new.id}", partial(self._note_pause, new.key), PAUSE_SECONDS)
        if old and old.holder and not old.in_setup and not (new and new.uid == old.uid and not _is_over(new)):
            self._later(f"end {old.id}", partial(self._check_end, old, self.now()), HEAD_START_SECONDS)

    def on_snapshot_change(self, old: CachedSnapshot | None, new: CachedSnapshot | None) -> None:
        if new and new.is_listed and not (old and old.is_listed):

            async def check() -> None:
                self.audit.snapshot_requested(new, UNKNOWN if new.asked_by else KUBECTL)

            self._later(f"snapshot {new.uid}", check, HEAD_START_SECONDS)

    async def run(self) -> NoReturn:
        while True:
            await self._has_checks.wait()
            await asyncio.sleep(TICK_SECONDS)
            now = time.monotonic()
            await for_each(
                [name for name, (at, _) in self._checks.items() if at <= now], self._try, at_once=AT_ONCE
            )
            if not self._checks:
                self._has_checks.clear()

    def _later(self, name: str, check: Check, seconds: float) -> None:
        self._checks.setdefault(name, (time.monotonic() + seconds, check))
        self._has_checks.set()

    async def _try(self, name: str) -> None:
        _, check = self._checks.pop(name)
        try:
            await check()
        except (BusError, KubeError, SandfleetError) as error:
            log.debug("an audit event is postponed", what=name, why=str(error))
            self._later(name, check, RETRY_SECONDS)

    async def _note_pause(self, key: Key) -> None:
        """After a conflict, the change that caused it brings the sandbox here again."""
        sandbox = self.writer.cache.get(key)
        if sandbox and self.audit.has_unnoted_act(sandbox):
            await self.writer.write(key, sandbox.version, {})

    async def _check_end(self, known: CachedSandbox, noticed_at: float) -> None:
        subject = audit_subject(known.owner, known.home_namespace, known.id, END)
        if self.audit.log.has_stored(subject) or not self.serves(known.home_namespace):
            return
        if await last_message(self.bus, AUDIT_STREAM, subject):
            return
        found = await self._find(known.owner, known.id, known.key.cluster)
        if not isinstance(found, CachedSandbox):
            self._ended(found or known.ending(noticed_at, "deleted"))

    async def _find(
        self, owner: str | None, sandbox_id: str, cluster: str
    ) -> CachedSandbox | SandboxInfo | None:
        """The sandbox if it goes on, else how it ended, if that is known."""
        if self.finder.clusters.has_left(cluster):
            if ended := await self.finder.ending(owner, sandbox_id):
                return ended
        elif not self.is_loaded(cluster):
            raise BusError(f"the caches of {cluster} are not loaded")
        found = await self.finder.find(owner, sandbox_id, also_unverified=True)
        if isinstance(found, CachedSandbox) and _is_over(found):
            return await self.finder.ending(owner, sandbox_id) or found.ending(self.now(), "deleted")
        return found

    def _ended(self, ended: SandboxInfo) -> None:
        if ended.reason == CLUSTER_REMOVED:  # It may come back, and end for good.
            self.audit.add(end_entry(ended, self.now())._replace(name=CLUSTER_REMOVED))
        else:
            self.audit.ended(ended)

    async def _sweep(self) -> None:
        if not self.is_loaded(HUB):
            return  # Its loading brings another.
        began_at, index = time.monotonic(), self.finder.index
        claims = await self._subjects_by_sandbox(CLAIM)
        oldest = self.now() - self.audit.kept_seconds
        for sandbox in index.cache.values():
            if sandbox.holder and not sandbox.in_setup:
                if sandbox.id not in claims and (sandbox.claimed_at or 0) > oldest:
                    self._later(
                        f"claim {sandbox.id}", partial(self._check_claim, sandbox), HEAD_START_SECONDS
                    )
                if _is_over(sandbox):
                    self.on_sandbox_change(sandbox, sandbox)
                self.audit.store_trail(sandbox)
        for sandbox_id in claims.keys() - await self._subjects_by_sandbox(END):
            subject = claims[sandbox_id]
            if not index.by_id.count(sandbox_id) and self.serves(subject.split(".")[3]):
                self._later(f"end {sandbox_id}", partial(self._check_unseen_end, subject), HEAD_START_SECONDS)
        self._may_sweep_at = began_at + (time.monotonic() - began_at) * SWEEP_REST

    async def _subjects_by_sandbox(self, name: str) -> dict[str, str]:
        found = stored_subjects(self.bus, AUDIT_STREAM, f"{AUDIT}.*.*.*.{name}")
        return {subject.split(".")[4]: subject async for subject in found}

    async def _check_claim(self, sandbox: CachedSandbox) -> None:
        """A lock that its claim has abandoned is no claim."""
        assert sandbox.holder
        record = (await self.finder.load_claim(sandbox.holder.claim))[0].record
        if record and record.sandbox and record.sandbox.id == sandbox.id:
            self.audit.claimed(record.sandbox)

    async def _check_unseen_end(self, claim_subject: str) -> None:
        stored = await last_message(self.bus, AUDIT_STREAM, claim_subject)
        try:
            claim = Event.model_validate_json(stored.body if stored else b"")
        except ValidationError:
            return
        data = claim.data
        if claim.kind != Act.CLAIMED or not (data.sandbox and data.cluster):
            return
        found = await self._find(data.owner, data.sandbox, data.cluster)
        if isinstance(found, SandboxInfo):
            self._ended(found)
        elif found is None and not self.finder.clusters.has_left(data.cluster):
            about = data.model_dump(exclude={"message", "actor"})
            self.audit.add(unexplained_end_entry(about, self.now()))


def _is_over(sandbox: CachedSandbox) -> bool:
    return sandbox.deleting or sandbox.phase in FINAL_PHASES
