"""Fills one pending Checkpoint from the agent of its source."""

import asyncio
import contextlib
import time
import weakref
from collections.abc import AsyncGenerator, AsyncIterable
from dataclasses import dataclass, field
from typing import NamedTuple

from sandfleet.kube import Json, KubeError
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.replies import PauseMode
from sandfleet.resources.keys.agent_keys import AgentKeys
from sandfleet.resources.sandboxes.checkpoint import Checkpoint, Phase
from sandfleet.runtime.sandboxes.pod_dialer import PodDialer
from sandfleet.runtime.tasks import race
from sandfleet.runtime.turns import Turns
from sandfleet.snapshot_keeper.contents import Contents, Manifest, in_parts, new_attempt
from sandfleet.snapshot_keeper.failures import as_failure
from sandfleet.snapshot_keeper.metrics import DURATION
from sandfleet.snapshot_keeper.outcomes import Outcomes
from sandfleet.snapshot_keeper.quota import Quota
from sandfleet.snapshot_keeper.sandboxes import Running, Sandboxes
from sandfleet.snapshot_keeper.settings import SnapshotKeeperSettings
from sandfleet.snapshot_keeper.store import Store, StoreError

PROGRESS_SECONDS = 1

Locks = weakref.WeakValueDictionary[str, asyncio.Lock]


class Saved(NamedTuple):
    manifest: Manifest
    processes: Json
    """What the Checkpoint's status is to say of them."""


@dataclass(eq=False)
class Saver:
    """Whatever a save leaves behind when it is cancelled or killed, `Keeper` finds by the Checkpoint."""

    settings: SnapshotKeeperSettings
    store: Store
    hub_mark: str
    sandboxes: Sandboxes
    keys: AgentKeys
    dialer: PodDialer
    quota: Quota
    turns: Turns
    outcomes: Outcomes
    _bytes_so_far: dict[str, int] = field(default_factory=dict)
    _locks: Locks = field(default_factory=weakref.WeakValueDictionary)

    async def save(self, pending: Checkpoint) -> None:
        """Raises `KubeError` if the outcome could not be written."""
        async with contextlib.AsyncExitStack() as place:
            try:
                source = await self.sandboxes.source_of(pending)
                self.quota.check_room(source.owner, pending)
                # An agent does one save at a time.
                await place.enter_async_context(self._lock(f"sandbox/{source.sandbox.id}"))
                waited_from = time.monotonic()
                await place.enter_async_context(self.turns.turn(source.owner))
                if time.monotonic() - waited_from > PROGRESS_SECONDS:
                    source = await self.sandboxes.source_of(pending)
                creating = await self._begin(pending, source)
            except Exception as error:
                await self.outcomes.fail(pending, as_failure(error))
                return
            if creating:
                await self._fill(creating, source)

    async def _begin(self, pending: Checkpoint, source: Running) -> Checkpoint | None:
        """The status names the attempt before the store gets a byte of it."""
        async with self._lock(f"owner/{source.owner}"):  # So that two saves cannot take the last room.
            self.quota.check_room(source.owner, pending)
            status = {
                "phase": Phase.CREATING,
                "checkpointId": pending.id,
                "owner": source.owner,
                "sandboxId": source.sandbox.id,
                "cluster": source.sandbox.key.cluster,
                "pool": source.sandbox.pool,
                "image": source.image,
                "imageID": source.image_id,
                # A paused sandbox has its own rules, and those of a build are not its template's.
                "network": None if pending.pause_of or pending.layer else source.network,
                "attempt": new_attempt(self.hub_mark),
                "sizeBytes": 0,
            }
            return await self.outcomes.update(pending, status)

    async def _fill(self, creating: Checkpoint, source: Running) -> None:
        contents, started = Contents.of(self.store, creating), time.monotonic()
        assert contents
        self._bytes_so_far[creating.uid] = 0
        try:
            try:
                manifest, processes = await self._copy_with_progress(creating, source, contents)
            except Exception as error:
                self._bytes_so_far[creating.uid] = 0
                is_ours = await self.outcomes.fail(creating, as_failure(error))
            else:
                is_ours = await self.outcomes.succeed(creating, manifest, processes)
                DURATION.labels("save").observe(time.monotonic() - started)
        finally:
            del self._bytes_so_far[creating.uid]
        if not is_ours:
            await self._remove_if_given_up(creating, contents)

    async def _copy_with_progress(self, creating: Checkpoint, source: Running, contents: Contents) -> Saved:
        copied: list[Saved] = []

        async def copy() -> None:
            copied.append(await self._copy(creating, source, contents))

        await race(copy(), self._show_progress(creating))
        return copied[0]

    async def _copy(self, creating: Checkpoint, source: Running, contents: Contents) -> Saved:
        signer, seconds = await self.keys.signer(), self.settings.save_seconds
        for_pause = creating.pause_of is not None  # Its volumes stay with it.
        pause = source.sandbox.pause if for_pause else None
        wants_dump = source.sandbox.has_criu and pause is not None and pause.mode is PauseMode.MEMORY
        # The memory may be what did not fit, and must not keep the files from being saved.
        dumps = wants_dump and pause is not None and not pause.failures
        try:
            async with (
                asyncio.timeout(seconds),
                self.dialer.agent(source.sandbox) as agent,
                contextlib.aclosing(
                    agent.save(signer, volumes=not for_pause, for_pause=for_pause, processes=dumps)
                ) as pieces,
                contextlib.aclosing(self._allowed_parts(creating.uid, source.owner, pieces)) as parts,
            ):
                manifest = await contents.write(parts)
                why_not = agent.why_no_processes if dumps else "an earlier save, with its memory, failed"
                return Saved(
                    manifest, {"hasProcesses": not why_not, "whyNoProcesses": why_not} if wants_dump else {}
                )
        except TimeoutError:
            raise SandfleetError(Code.TIMEOUT, f"the save took over {seconds:g} s") from None

    async def _allowed_parts(
        self, uid: str, owner: str, pieces: AsyncIterable[bytes]
    ) -> AsyncGenerator[bytes]:
        async with contextlib.aclosing(in_parts(pieces, self.settings.stall_seconds)) as parts:
            async for part in parts:
                self._bytes_so_far[uid] += len(part)
                self.quota.check_bytes(owner, uid, self._bytes_so_far)
                yield part
        if not self._bytes_so_far[uid]:
            raise SandfleetError(Code.SETUP_FAILED, "what the agent sent is not a snapshot: it is empty")

    async def _show_progress(self, creating: Checkpoint) -> None:
        shown = 0
        while True:
            await asyncio.sleep(PROGRESS_SECONDS)
            if (size := self._bytes_so_far[creating.uid]) != shown:
                with contextlib.suppress(KubeError):
                    if not await self.outcomes.update(creating, {"sizeBytes": size}):
                        raise SandfleetError(Code.CANCELLED, "the Checkpoint is no longer this save's")
                    shown = size

    async def _remove_if_given_up(self, creating: Checkpoint, contents: Contents) -> None:
        """Another leader may have cleared up while we still wrote. Or it has found the save complete."""
        now = await self.outcomes.checkpoints.get_live(creating.key)
        if now is None or now.uid != creating.uid or now.phase in (Phase.FAILED, Phase.TERMINATING):
            with contextlib.suppress(StoreError):  # The sweep finds it.
                await contents.remove()

    def _lock(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())
