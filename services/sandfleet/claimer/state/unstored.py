"""What releases could not store in NATS, as when its disk is full. Every claimer remembers it instead."""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable
from typing import Literal

import structlog

from sandfleet.bus import Bus, BusError, SequenceConflict
from sandfleet.claimer.model.record import KEPT_SECONDS, RELEASE_OVERLAP_SECONDS
from sandfleet.claimer.state.nats_clock import NatsClock
from sandfleet.claimer.state.peers import Peers, UnstoredEnding, UnstoredRelease
from sandfleet.claimer.state.record_store import NoRoomForRecord
from sandfleet.kube import Conflict, Json, Kube, KubeError, NotFound, Rejected
from sandfleet.kube.resource import CONFIG_MAPS
from sandfleet.messages.replies import SandboxInfo
from sandfleet.runtime.sandboxes.endings import find_ending, note_ending

# With its disk full, NATS does not answer a write at all.
WRITE_SECONDS = 2
# After one ending was not stored, so that a release of many does not wait for each.
SKIP_SECONDS = 10
MAX_ENDINGS = 50_000
MAX_OWNERS = 1000
MAX_RELEASES_PER_OWNER = 1000
RELEASES_CONFIG_MAP = "sandfleet-unstored-releases"

Target = Literal["claim", "batch"]

log = structlog.get_logger()


async def is_stored(write: Awaitable[object]) -> bool:
    """False if NATS refuses it, or is slow, in which case it may still land. Raises `SequenceConflict`."""
    try:
        async with asyncio.timeout(WRITE_SECONDS):
            await write
    except SequenceConflict:
        raise
    except (BusError, NoRoomForRecord, TimeoutError):
        return False
    return True


class Endings:
    """Why sandboxes ended. `EndingRecorder` stores those that are only remembered, once it can."""

    def __init__(self, bus: Bus, peers: Peers) -> None:
        self._bus = bus
        self._peers = peers
        self._skip_until = -math.inf
        self.unstored: dict[str, SandboxInfo] = {}
        self.being_deleted: set[str] = set()
        """By this claimer, which has just stored why."""

    async def note(self, ended: SandboxInfo) -> bool:
        """Whether this word on the sandbox stands."""
        if time.monotonic() > self._skip_until:
            try:
                async with asyncio.timeout(WRITE_SECONDS):
                    return await note_ending(self._bus, ended)
            except (BusError, TimeoutError):
                self._skip_until = time.monotonic() + SKIP_SECONDS
        await self._peers.tell_all(UnstoredEnding(sandbox_id=ended.id, ended=ended))
        return True

    async def withdraw(self, sandbox_id: str) -> None:
        if sandbox_id in self.unstored:
            await self._peers.tell_all(UnstoredEnding(sandbox_id=sandbox_id, ended=None))

    async def find(self, sandbox_id: str) -> SandboxInfo | None:
        return await find_ending(self._bus, sandbox_id) or self.unstored.get(sandbox_id)

    def remember(self, news: UnstoredEnding) -> None:
        if news.ended is None:
            self.unstored.pop(news.sandbox_id, None)
            return
        self.unstored.setdefault(news.sandbox_id, news.ended)
        if len(self.unstored) > MAX_ENDINGS:
            del self.unstored[next(iter(self.unstored))]


class UnstoredReleases:
    """Of claims that wait, and of batches. Each claim that one covers then cancels itself.

    A ConfigMap has them too, since their claims stay in the queue and may outlive every claimer.
    """

    def __init__(self, hub: Kube, namespace: str, peers: Peers, nats_clock: NatsClock) -> None:
        self._hub = hub
        self._place = namespace, RELEASES_CONFIG_MAP
        self._peers = peers
        self._nats_clock = nats_clock
        self._times: dict[str, dict[tuple[str, str | None], float]] = {}
        """By owner, oldest first."""

    async def add(self, owner: str, target: Target, name: str) -> None:
        now, known = self._nats_clock.now(), self._times.get(owner, {})
        data: Json = {f"{owner}.{target}.{name}": str(now)}
        if len(known) >= MAX_RELEASES_PER_OWNER and (target, name) not in known:
            oldest_target, oldest_name = next(iter(known))  # Or one owner could fill the ConfigMap.
            data[f"{owner}.{oldest_target}.{oldest_name}"] = None
        await self._peers.tell_all(UnstoredRelease(owner=owner, target=target, name=name, released_at=now))
        try:
            async with asyncio.timeout(WRITE_SECONDS):
                try:
                    await self._write(data)
                except Rejected:  # It is full, perhaps of releases that have expired.
                    await self.load()
                    await self._write(data)
        except (KubeError, TimeoutError) as error:
            log.warning("a release is kept in memory only", owner=owner, why=str(error))

    async def load(self) -> None:
        """It also drops those that are as old as a record gets."""
        found = await self._hub.get(CONFIG_MAPS, *self._place) or {}
        old: Json = {}
        kept: list[UnstoredRelease] = []
        for key, text in found.get("data", {}).items():
            with contextlib.suppress(ValueError):
                owner, target, name = key.split(".")
                if float(text) < self._nats_clock.now() - KEPT_SECONDS:
                    old[key] = None
                elif not self.covers(owner, target, name, float(text)):
                    kept.append(
                        UnstoredRelease(owner=owner, target=target, name=name, released_at=float(text))
                    )
        for release in sorted(kept, key=lambda release: release.released_at):
            self.remember(release)
        if old:
            with contextlib.suppress(KubeError):
                await self._write(old)

    async def _write(self, data: Json) -> None:
        hub, (namespace, name) = self._hub, self._place
        try:
            await hub.patch(CONFIG_MAPS, namespace, name, {"data": data})
        except NotFound:
            with contextlib.suppress(Conflict):
                await hub.create(CONFIG_MAPS, {"metadata": {"namespace": namespace, "name": name}})
            await hub.patch(CONFIG_MAPS, namespace, name, {"data": data})

    def covers(self, owner: str, target: str, name: str | None, submitted_at: float) -> bool:
        released_at = self._times.get(owner, {}).get((target, name), -math.inf)
        return submitted_at <= released_at + RELEASE_OVERLAP_SECONDS

    def remember(self, news: UnstoredRelease) -> None:
        times = self._times[news.owner] = self._times.pop(news.owner, {})
        times.pop((news.target, news.name), None)
        times[news.target, news.name] = news.released_at
        if len(times) > MAX_RELEASES_PER_OWNER:
            del times[next(iter(times))]
        if len(self._times) > MAX_OWNERS:
            del self._times[next(iter(self._times))]
