"""The cache of steps. A layer is a snapshot of all that a build's steps have changed up to one of them."""

import contextlib
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from pydantic import ValidationError

from sandfleet.bus import Bus
from sandfleet.kube import HUB, Json, Kube, clock
from sandfleet.messages.base import Model
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.resources import names
from sandfleet.resources.sandboxes.checkpoint import Checkpoint, Phase, new_checkpoint
from sandfleet.resources.schemas.template_models import Environment
from sandfleet.resources.templates.objects import Build
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.sandboxes import snapshots
from sandfleet.runtime.signals import KeyedEvents
from sandfleet.runtime.tasks import wait_for_event

# All builds share one hold, which is only ever renewed. Its end tells the keeper when a layer was last used.
HOLDER = "template-builder"
HOLD_SECONDS = 120
RECHECK_SECONDS = 2
SLOW_SAVE_SECONDS = 5
# Up to this size, a save follows every step that changes files.
SMALL_LAYER_BYTES = 128 << 20
# Thousands of layers must not fill the hub's database.
MAX_NOTE_BYTES = 16 << 10


class Note(Model):
    """Is put on a layer once its build has seen that the sandbox lasted through the save.

    It chooses the image and the variables of later builds. So it is in the status, which is closed to those
    who may make Checkpoints.
    """

    environment: Environment
    log: str
    """Of the run that made it."""
    saved_at: float


@dataclass(slots=True, kw_only=True)
class Layer(Checkpoint):
    note: Note | None = None

    @classmethod
    def read(cls, cluster: str, obj: Json) -> Self:
        layer = super(Layer, cls).read(cluster, obj)
        if text := obj.get("status", {}).get("layerNote"):
            with contextlib.suppress(ValidationError):
                layer.note = Note.model_validate_json(text)
        return layer

    @property
    def is_usable(self) -> bool:
        return self.phase is Phase.SUCCEEDED and not self.deleting


def furthest(notes: Sequence[Sequence[Note]], forced: int | None, log: str) -> tuple[int, Note] | None:
    """Returns how many steps can be skipped, and the layer. `notes` has the layers after each step.

    A layer that is older than one before it was built on what that has replaced. From a forced step on, only
    the run's own layers count, which a builder that died has left.
    """
    found: tuple[int, Note] | None = None
    for index, candidates in enumerate(notes):
        allowed = (each for each in candidates if forced is None or index < forced or each.log == log)
        newest = max(allowed, key=lambda each: each.saved_at, default=None)
        if newest and (found is None or newest.saved_at >= found[1].saved_at):
            found = index + 1, newest
    return found


def is_worth_saving(unsaved_seconds: float, last_save_seconds: float, last_bytes: int) -> bool:
    """Each layer is whole, so after a large step a save may cost far more than the small steps it spares."""
    return last_bytes <= SMALL_LAYER_BYTES or last_save_seconds <= unsaved_seconds


class Layers:
    def __init__(self, hub: Kube, bus: Bus, cache: Cache[Layer]) -> None:
        self._hub = hub
        self._bus = bus
        self._cache = cache
        self._by_hash = cache.index(lambda each: each.layer and (each.key.namespace, each.owner, each.layer))
        self._by_id = cache.index(lambda each: each.id)
        self._changes: KeyedEvents[str] = KeyedEvents()
        cache.on_change(lambda old, new: self._changes.notify(each.uid) if (each := new or old) else None)

    def notes(self, build: Build, step_hash: str) -> list[Note]:
        found = self._by_hash[build.key.namespace, build.owner, step_hash]
        return [each.note for each in found if each.note and each.is_usable]

    async def hold(self, snapshot: str) -> Checkpoint | None:
        """Returns the layer as the hub has it now, or None if it is gone."""
        if layer := next((each for each in self._by_id[snapshot] if each.is_usable), None):
            with contextlib.suppress(SandfleetError):
                return await snapshots.hold(self._hub, layer, HOLDER, clock.now() + HOLD_SECONDS)
        return None

    async def reuse(self, environment: Environment) -> bool:
        """Holds its layer, if it has one. Returns False if that is gone, or is damaged in the store."""
        if environment.snapshot is None:
            return True
        layer = await self.hold(environment.snapshot)
        return layer is not None and not (layer.damaged_at or await snapshots.is_missing(self._bus, layer))

    async def save(self, build: Build, step_hash: str, sandbox_id: str, on_slow: Callable[[], None]) -> Layer:
        """Returns once the snapshot is complete. No build finds it before `publish`."""
        name, spec = f"layer-{step_hash[:20]}-{secrets.token_hex(4)}", {"sandboxId": sandbox_id}
        hold = HOLDER, clock.now() + HOLD_SECONDS
        wanted = new_checkpoint(build.key.namespace, name, build.owner, spec | {"layer": step_hash}, hold)
        layer = self._cache.apply_response(HUB, await self._hub.create(names.CHECKPOINTS, wanted))
        heard_at, has_told = time.monotonic(), False
        with self._changes.watching(layer.uid) as changed:
            while (latest := self._cache.get(layer.key)) and not latest.is_finished:
                changed.clear()
                if not await wait_for_event(changed, RECHECK_SECONDS):
                    await self._cache.get_live_json(layer.key)
                    if await snapshots.keeper_answers(self._bus):
                        heard_at = time.monotonic()
                    elif time.monotonic() - heard_at > snapshots.KEEPER_SILENCE_SECONDS:
                        raise SandfleetError(Code.UNAVAILABLE, snapshots.NO_KEEPER, retryable=False)
                if not has_told and clock.now() - layer.created_at > SLOW_SAVE_SECONDS:
                    has_told = True
                    on_slow()
                if latest.held_until < clock.now() + HOLD_SECONDS / 2:
                    await snapshots.hold(self._hub, layer, HOLDER, clock.now() + HOLD_SECONDS)
        if latest and latest.is_usable:
            return latest
        if latest and latest.phase is Phase.FAILED:
            code, problem = latest.reason or Code.UNAVAILABLE, f"the files were not saved: {latest.message}"
            raise SandfleetError(code, problem, retryable=code in (Code.UNAVAILABLE, Code.OVERLOADED))
        raise SandfleetError(Code.UNAVAILABLE, f"the Checkpoint {name} was deleted during its save")

    async def publish(self, layer: Layer, environment: Environment, log: str) -> bool:
        """Returns False if its variables are too large for the cache."""
        note = Note(environment=environment, log=log, saved_at=clock.now()).encode()
        if len(note) > MAX_NOTE_BYTES:
            return False
        patch = {"status": {"layerNote": note.decode()}}
        written = await self._hub.patch(names.CHECKPOINTS, *layer.key[1:], patch, subresource="status")
        self._cache.apply_response(HUB, written)
        return True
