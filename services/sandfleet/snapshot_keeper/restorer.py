"""Streams snapshots into agents, for as long as somebody asks."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterable
from dataclasses import dataclass, field

from nats.aio.msg import Msg
from pydantic import ValidationError

from sandfleet import tracing
from sandfleet.bus import Bus
from sandfleet.envd.caller import AgentConnection, AgentRefused
from sandfleet.kube import HUB, Key, Kube, KubeError, clock
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.resources.keys.agent_keys import AgentKeys
from sandfleet.resources.sandboxes.checkpoint import Checkpoint, Phase, digest_of
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.sandboxes.pod_dialer import PodDialer
from sandfleet.runtime.sandboxes.snapshots import (
    ANSWER_SECONDS,
    RESTORE,
    RestoreNeed,
    RestoreProgress,
    note_damage,
)
from sandfleet.runtime.signals import Signal
from sandfleet.runtime.telemetry.event_stream import Events
from sandfleet.runtime.turns import Turns
from sandfleet.snapshot_keeper.contents import Contents, Manifest, damaged
from sandfleet.snapshot_keeper.failures import as_failure
from sandfleet.snapshot_keeper.metrics import DURATION, TRANSFERS
from sandfleet.snapshot_keeper.sandboxes import Running, Sandboxes
from sandfleet.snapshot_keeper.store import Store

# Long enough for another claimer to take a dead one's claim over.
ABANDONED_SECONDS = 30
CHECK_SECONDS = 1


@dataclass(eq=False)
class _Restore:
    need: RestoreNeed
    progress: RestoreProgress = field(default_factory=RestoreProgress)
    asked_at: float = 0
    has_reported_failure: bool = False
    task: asyncio.Task[None] = field(init=False)

    @property
    def checkpoint_key(self) -> Key:
        return Key(HUB, self.need.checkpoint_namespace, self.need.checkpoint_name)


@dataclass(eq=False)
class Restorer:
    """Only the leader restores, so that it knows what is in use when it removes a snapshot."""

    bus: Bus
    hub: Kube
    events: Events
    store: Store
    checkpoints: Cache[Checkpoint]
    sandboxes: Sandboxes
    keys: AgentKeys
    dialer: PodDialer
    turns: Turns
    ended: Signal[[Key]] = field(default_factory=Signal)
    _restores: dict[tuple[str, ...], _Restore] = field(default_factory=dict)

    def is_using(self, checkpoint: Checkpoint) -> bool:
        restores = self._restores.values()
        return any(each.need.checkpoint_uid == checkpoint.uid and not each.task.done() for each in restores)

    async def serve(self) -> None:
        async def receive(message: Msg) -> None:
            # The group refuses new tasks once the term is over.
            with contextlib.suppress(ValidationError, RuntimeError):
                need = RestoreNeed.model_validate_json(message.data)
                restore = self._join(need, tasks, tracing.parent_in(message.headers))
                tasks.create_task(self._answer(restore, message.reply))

        try:
            async with asyncio.TaskGroup() as tasks, self.bus.subscription(RESTORE, receive, "keepers"):
                while True:
                    await asyncio.sleep(CHECK_SECONDS)
                    self._drop_abandoned()
        finally:
            self._restores.clear()

    def _join(self, need: RestoreNeed, tasks: asyncio.TaskGroup, trace: str | None) -> _Restore:
        name = need.owner, need.checkpoint_uid, need.pod_uid, need.boot
        restore = self._restores.get(name)
        if restore is None or restore.has_reported_failure:
            restore = new = _Restore(need)
            new.task = tasks.create_task(self._run_traced(new, trace))
            new.task.add_done_callback(lambda _: self.ended.emit(new.checkpoint_key))
            self._restores[name] = new
        restore.asked_at = time.monotonic()
        return restore

    async def _answer(self, restore: _Restore, reply_to: str) -> None:
        await asyncio.wait([restore.task], timeout=ANSWER_SECONDS)
        restore.has_reported_failure = restore.progress.error is not None
        await self.bus.publish_best_effort(reply_to, restore.progress.encode())

    def _drop_abandoned(self) -> None:
        for name, restore in list(self._restores.items()):
            if time.monotonic() - restore.asked_at > ABANDONED_SECONDS:
                restore.task.cancel()
                del self._restores[name]

    async def _run_traced(self, restore: _Restore, trace: str | None) -> None:
        with tracing.child("restore", trace, "server") as span:
            await self._run(restore)
            if restore.progress.error:
                span.fail(restore.progress.error.code)

    async def _run(self, restore: _Restore) -> None:
        need, checkpoint = restore.need, None
        try:
            checkpoint = await self._checkpoint_for(restore)
            async with self.turns.turn(need.owner):
                target = await self._target_for(need, checkpoint)
                async with self.dialer.agent(target.sandbox) as agent:
                    if agent.identity.boot != need.boot:
                        raise SandfleetError(
                            Code.UNAVAILABLE, f"the agent of {need.sandbox_name} has restarted"
                        )
                    await self._restore(restore, checkpoint, target, agent)
            await self._note(checkpoint, is_damaged=False)
            restore.progress.done = True
        except Exception as error:
            failure = as_failure(error)
            if checkpoint and failure.code == Code.DATA_LOSS:
                await self._note(checkpoint, is_damaged=True)
            restore.progress.error = failure.info
            TRANSFERS.labels("restore", failure.code).inc()
            if checkpoint:
                message = f"{checkpoint.id} was not restored into {need.sandbox_name}: {failure.message}"
                self.events.emit(
                    "snapshot_restore_failed", message, reason=failure.code, **checkpoint.about()
                )

    async def _note(self, checkpoint: Checkpoint, *, is_damaged: bool) -> None:
        """So that no build reuses a damaged layer. Claimers keep this note on the snapshots of claims."""
        if checkpoint.layer and is_damaged != bool(checkpoint.damaged_at):
            with contextlib.suppress(KubeError):  # The next restore tries again.
                await note_damage(self.hub, checkpoint, clock.now() if is_damaged else None)

    async def _checkpoint_for(self, restore: _Restore) -> Checkpoint:
        """From the API server, so that either this sees a removal begin or the removal sees this."""
        need, found = restore.need, await self.checkpoints.get_live(restore.checkpoint_key)
        is_there = found and found.uid == need.checkpoint_uid and found.phase is not Phase.TERMINATING
        if not found or not is_there or found.owner != need.owner:
            raise SandfleetError(Code.NOT_FOUND, f"{need.owner} has no such snapshot, or has deleted it")
        if found.phase is not Phase.SUCCEEDED:
            raise SandfleetError(Code.WRONG_STATE, f"snapshot {found.id} is {found.phase}, not complete")
        return found

    async def _target_for(self, need: RestoreNeed, checkpoint: Checkpoint) -> Running:
        key = Key(need.cluster, need.namespace, need.sandbox_name)
        if need.for_preparation:
            target = await self.sandboxes.preparing(key, checkpoint)
        else:
            try:
                target = await self.sandboxes.running(
                    key, need.owner, for_pause=checkpoint.pause_of is not None
                )
            except SandfleetError as error:  # Its own code would be taken to speak of the snapshot.
                raise SandfleetError(Code.UNAVAILABLE, error.message) from None
        if target.pod_uid != need.pod_uid:
            raise SandfleetError(Code.UNAVAILABLE, f"sandbox {target.sandbox.id} has another Pod by now")
        if digest_of(target.image_id) != digest_of(checkpoint.image_id):
            raise SandfleetError(
                Code.CONFLICT,
                f"snapshot {checkpoint.id} holds changes to the image {checkpoint.image} "
                f"({checkpoint.image_id}), but the sandbox runs {target.image} ({target.image_id})",
            )
        return target

    async def _restore(
        self, restore: _Restore, checkpoint: Checkpoint, target: Running, agent: AgentConnection
    ) -> None:
        sandbox, for_pause = target.sandbox, checkpoint.pause_of is not None
        # A late request must not undo its owner's work.
        if for_pause:
            is_its_own = sandbox.saved and (sandbox.saved.uid, sandbox.id) == (
                checkpoint.uid,
                checkpoint.source_id,
            )
            if not is_its_own:
                raise SandfleetError(
                    Code.NOT_FOUND, f"{checkpoint.id} is not the saved state of {sandbox.id}"
                )
            if not sandbox.awaits_restore:
                raise SandfleetError(Code.UNAVAILABLE, f"sandbox {sandbox.id} has been resumed")
        elif (
            sandbox.handed_out and not restore.need.for_preparation
        ):  # The agent refuses a late one of those.
            raise SandfleetError(Code.WRONG_STATE, f"sandbox {target.sandbox.id} has been handed out")
        contents, started = Contents.of(self.store, checkpoint), time.monotonic()
        if not contents or not checkpoint.digest:
            raise damaged("its Checkpoint names no object")
        expected = Manifest(size_bytes=checkpoint.size_bytes, digest=checkpoint.digest)
        try:
            # Not closed here, since aiohttp's own task may still be reading it.
            parts = _counted(contents.read(expected), restore.progress)
            processes = for_pause and sandbox.pause is not None and sandbox.pause.restores_processes
            await agent.restore(await self.keys.signer(), parts, for_pause=for_pause, processes=processes)
        except AgentRefused:
            # An agent may stumble over damage before the digest shows it. Then that is the error.
            async for _ in contents.read(expected):
                pass
            raise
        TRANSFERS.labels("restore", "ok").inc()
        DURATION.labels("restore").observe(time.monotonic() - started)
        about = checkpoint.about() | target.sandbox.about()
        self.events.emit("snapshot_restored", f"{checkpoint.id} is in {target.sandbox.key.name}", **about)


async def _counted(parts: AsyncIterable[memoryview], progress: RestoreProgress) -> AsyncGenerator[bytes]:
    async for part in parts:
        yield bytes(part)
        progress.restored_bytes += len(part)
