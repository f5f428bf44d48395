"""Takes each Checkpoint from Pending to its removal."""

import asyncio
import contextlib
import math
from dataclasses import dataclass, field
from typing import NoReturn

import structlog

from sandfleet.kube import Key, KubeError, clock
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.resources.sandboxes.checkpoint import FINALIZER, Checkpoint, Phase
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.controller.reconciler import NotYet
from sandfleet.runtime.signals import Signal
from sandfleet.runtime.telemetry.event_stream import Events
from sandfleet.snapshot_keeper.contents import Contents
from sandfleet.snapshot_keeper.layers import Layers
from sandfleet.snapshot_keeper.outcomes import Outcomes
from sandfleet.snapshot_keeper.references import LISTING_SECONDS, References
from sandfleet.snapshot_keeper.restorer import Restorer
from sandfleet.snapshot_keeper.retention import expiry_status, removal_time
from sandfleet.snapshot_keeper.sandboxes import Placed, Sandboxes
from sandfleet.snapshot_keeper.saver import Saver
from sandfleet.snapshot_keeper.store import Store, StoreError

RETRY_SECONDS = 1
# For a snapshot to which something may refer that no cache shows.
RECHECK_SECONDS = 10

log = structlog.get_logger()


@dataclass(eq=False)
class Keeper:
    checkpoints: Cache[Checkpoint]
    store: Store
    sandboxes: Sandboxes
    saver: Saver
    restorer: Restorer
    outcomes: Outcomes
    events: Events
    references: References
    layers: Layers
    due: Signal[[Key]] = field(default_factory=Signal)
    _saves: dict[Key, tuple[str, asyncio.Task[None]]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._by_id = self.checkpoints.index(lambda each: each.id)

    async def run_saves(self) -> NoReturn:
        """Saves outlast a reconcile, but not the term."""
        try:
            while True:
                await asyncio.Future()
        finally:
            tasks = [task for _, task in self._saves.values()]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def on_sandbox_change(self, old: Placed | None, new: Placed | None) -> None:
        for key in old.checkpoints if old else ():
            if not (new and key in new.checkpoints):
                self.due.emit(key)

    def on_checkpoint_change(self, old: Checkpoint | None, new: Checkpoint | None) -> None:
        if checkpoint := new or old:
            if checkpoint.layer and checkpoint.owner:
                self.layers.review(checkpoint.owner)
            self.due.emit(checkpoint.key)

    def on_reference_change(self, snapshot_id: str) -> None:
        self.on_checkpoint_change(None, self._by_id.first(snapshot_id))

    async def missing_part_of(self, snapshot_id: str) -> str | None:
        """None also if there is no telling."""
        checkpoint = self._by_id.first(snapshot_id)
        if checkpoint and (contents := Contents.of(self.store, checkpoint)):
            with contextlib.suppress(StoreError):
                return await contents.missing_part(checkpoint.size_bytes)
        return None

    async def reconcile(self, key: Key) -> float | None:
        checkpoint = self.checkpoints.get(key)
        kept_until = await self._kept_until(checkpoint) if checkpoint else 0
        is_in_time = clock.now() < kept_until
        is_wanted = is_in_time or (checkpoint is not None and self.restorer.is_using(checkpoint))
        if key in self._saves:
            uid, task = self._saves[key]
            if not (checkpoint and is_wanted and checkpoint.uid == uid) and not task.cancelling():
                task.cancel()
        elif checkpoint:
            try:
                await (self._keep(checkpoint) if is_wanted else self._remove(checkpoint))
            except StoreError as error:
                raise NotYet(error.cause) from error
        # The end of a restore brings a reconcile by itself.
        return kept_until if is_in_time else None

    async def _kept_until(self, checkpoint: Checkpoint) -> float:
        if checkpoint.pause_of and checkpoint.phase is not Phase.TERMINATING:
            if self.sandboxes.is_known_to_need(checkpoint):
                return math.inf
            if await self.sandboxes.may_need(checkpoint):
                return clock.now() + RECHECK_SECONDS
        if checkpoint.phase is not Phase.SUCCEEDED:
            return removal_time(checkpoint)
        if self.references.is_known_to(checkpoint):
            return math.inf
        if not checkpoint.layer:
            return removal_time(checkpoint)
        kept_until = self.layers.kept_until(checkpoint)
        if kept_until <= clock.now() and await self.references.may_exist_to(checkpoint):
            return clock.now() + LISTING_SECONDS
        return kept_until

    async def _keep(self, checkpoint: Checkpoint) -> None:
        contents = Contents.of(self.store, checkpoint)
        if FINALIZER not in checkpoint.finalizers:
            if not checkpoint.deleting:
                await self._set_finalizers(checkpoint, [*checkpoint.finalizers, FINALIZER])
        elif checkpoint.phase is Phase.PENDING:
            self._start_save(checkpoint)
        elif checkpoint.phase is Phase.CREATING:
            await self._settle_interrupted(checkpoint, contents)
        elif checkpoint.observed_generation != checkpoint.generation:
            # The time is stored in whole seconds.
            completed_at = (checkpoint.completed_at or clock.now()) + 1
            status = expiry_status(checkpoint, checkpoint.phase, completed_at, self.outcomes.default_ttl)
            await self.checkpoints.write_status(checkpoint, status)
        elif checkpoint.phase is Phase.FAILED and contents:
            await contents.remove()

    def _start_save(self, checkpoint: Checkpoint) -> None:
        def on_done(_: object) -> None:
            del self._saves[checkpoint.key]
            self.due.emit(checkpoint.key)

        task = asyncio.create_task(self._save(checkpoint))
        task.add_done_callback(on_done)
        self._saves[checkpoint.key] = checkpoint.uid, task

    async def _save(self, checkpoint: Checkpoint) -> None:
        try:
            await self.saver.save(checkpoint)
        except Exception as error:
            is_expected = isinstance(error, KubeError)
            log.warning(
                "a save was cut off", key=str(checkpoint.key), why=str(error), exc_info=not is_expected
            )
            await asyncio.sleep(RETRY_SECONDS)

    async def _settle_interrupted(self, checkpoint: Checkpoint, contents: Contents | None) -> None:
        """It is not saved again, since its source has moved on since it was asked for."""
        if contents and (manifest := await contents.manifest()):
            await self.outcomes.succeed(checkpoint, manifest)
        else:
            error = SandfleetError(Code.UNAVAILABLE, "the snapshot keeper was interrupted during the save")
            await self.outcomes.fail(checkpoint, error)

    async def _remove(self, checkpoint: Checkpoint) -> None:
        """Each step is guarded by the version, so a hold that comes first stops it."""
        if not checkpoint.deleting:
            await self.checkpoints.remove(checkpoint)
        elif FINALIZER not in checkpoint.finalizers:
            return
        elif checkpoint.phase is not Phase.TERMINATING:
            is_listed = checkpoint.phase is Phase.SUCCEEDED and not checkpoint.private
            if await self.checkpoints.write_status(checkpoint, {"phase": Phase.TERMINATING}) and is_listed:
                has_expired = checkpoint.expires_at is not None and checkpoint.expires_at <= clock.now()
                reason = "expired" if has_expired else "deleted"
                self.events.emit(
                    "snapshot_deleted", f"{checkpoint.id} {reason}", reason=reason, **checkpoint.about()
                )
        else:
            if contents := Contents.of(self.store, checkpoint):
                await contents.remove()
            await self._set_finalizers(
                checkpoint, [each for each in checkpoint.finalizers if each != FINALIZER]
            )

    async def _set_finalizers(self, checkpoint: Checkpoint, finalizers: list[str]) -> None:
        await self.checkpoints.write(checkpoint, {"metadata": {"finalizers": finalizers}})
