"""Writes down how a save goes and how it ends."""

from dataclasses import dataclass

from sandfleet.kube import Json, clock
from sandfleet.messages.base import format_time
from sandfleet.messages.errors import SandfleetError
from sandfleet.resources.sandboxes.checkpoint import Checkpoint, Phase
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.telemetry.event_stream import Events
from sandfleet.snapshot_keeper.contents import Manifest
from sandfleet.snapshot_keeper.metrics import TRANSFERS
from sandfleet.snapshot_keeper.retention import expiry_status


@dataclass(frozen=True)
class Outcomes:
    checkpoints: Cache[Checkpoint]
    events: Events
    default_ttl: str

    async def update(self, seen: Checkpoint, status: Json) -> Checkpoint | None:
        """None if it has left the phase and the attempt in which it was seen, as under another leader."""
        while (now := self.checkpoints.get(seen.key)) and _stage(now) == _stage(seen):
            if written := await self.checkpoints.write(now, {"status": status}, subresource="status"):
                return written
        return None

    async def succeed(self, seen: Checkpoint, manifest: Manifest, processes: Json | None = None) -> bool:
        done = await self._finish(seen, Phase.SUCCEEDED, manifest.plain() | (processes or {}))
        if done:
            TRANSFERS.labels("save", "ok").inc()
            self.events.emit("snapshot_saved", f"{done.id} has {done.size_bytes} bytes", **done.about())
        return done is not None

    async def fail(self, seen: Checkpoint, error: SandfleetError) -> bool:
        status = {"reason": error.code, "message": error.message, "sizeBytes": None}
        done = await self._finish(seen, Phase.FAILED, status)
        if done:
            TRANSFERS.labels("save", error.code).inc()
            message = f"{done.id} was not saved: {error.message}"
            self.events.emit("snapshot_failed", message, reason=error.code, **done.about())
        return done is not None

    async def _finish(self, seen: Checkpoint, phase: Phase, status: Json) -> Checkpoint | None:
        now = clock.now()
        status = status | {"phase": phase, "completionTime": format_time(now)}
        return await self.update(seen, status | expiry_status(seen, phase, now, self.default_ttl))


def _stage(checkpoint: Checkpoint) -> tuple[str, Phase, str | None]:
    return checkpoint.uid, checkpoint.phase, checkpoint.attempt
