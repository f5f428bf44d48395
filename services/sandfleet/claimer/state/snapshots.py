"""The claimer's view of the hub's Checkpoints, and its writes to them."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from sandfleet.bus import Bus
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.model.snapshot import (
    ASKED_AT_ANNOTATION,
    NAME_MOVED_ANNOTATION,
    CachedSnapshot,
    with_name,
)
from sandfleet.kube import HUB, Conflict, Forbidden, Json, Key, Kube, KubeError, NotFound, NotServed, Rejected
from sandfleet.messages.base import format_precise_time, format_time
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.requests import is_snapshot_id
from sandfleet.resources import names
from sandfleet.resources.sandboxes.checkpoint import DAMAGED_AT_ANNOTATION, Phase, new_checkpoint
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.sandboxes.snapshots import NO_KEEPER, keeper_answers
from sandfleet.runtime.signals import KeyedEvents
from sandfleet.runtime.tasks import Spawn, wait_for_event

MAX_SAVING_PER_OWNER = 100
# The cache is optional, so a wait does not rely on it.
RECHECK_SECONDS = 2


@dataclass(eq=False)
class Snapshots:
    """Finds an owner's snapshots. Nothing here runs for a claim that names none."""

    hub: Kube
    bus: Bus
    cache: Cache[CachedSnapshot]
    spawn: Spawn
    now: Callable[[], float]

    def __post_init__(self) -> None:
        self._by_holder = self.cache.index(lambda snapshot: snapshot.holder)
        self._changes: KeyedEvents[Key] = KeyedEvents()

    def cached(self, owner: str) -> list[CachedSnapshot]:
        return self._by_holder[owner]

    async def current(self, owner: str) -> list[CachedSnapshot]:
        """With all that any claimer has done for the owner until now."""
        labelled = [each for each in self.cached(owner) if each.asked_by == owner]
        with _naming_a_missing_crd():
            await self.cache.relist(HUB, "", f"{names.OWNER_LABEL}={owner}", labelled)
        return self.cached(owner)

    async def find(self, owner: str, reference: str, namespace: str | None) -> CachedSnapshot:
        """By id or name. Another owner's snapshot gets the very answer that an unknown one does."""
        listed = [
            each
            for each in await self.current(owner)
            if (each.is_listed or each.is_queued) and namespace in (None, each.key.namespace)
        ]
        if is_snapshot_id(reference):
            found = [each for each in listed if each.id == reference]
        else:
            places = sorted({each.key.namespace for each in listed})
            found = [named[-1] for place in places if (named := with_name(listed, place, reference))]
        if not found:
            await self.check_keeper()
            where = f" in namespace {namespace}" if namespace else ""
            raise SandfleetError(Code.NOT_FOUND, f"{owner} has no snapshot {reference}{where}")
        if len(found) > 1:
            where = ", ".join(each.key.namespace for each in found)
            raise SandfleetError(
                Code.INVALID, f"snapshot: {reference} is a name in {where}; give a namespace"
            )
        return found[0]

    async def find_held(self, owner: str, snapshot_id: str) -> CachedSnapshot:
        """For a claim that holds it, and so may use it although it is private, or is being deleted."""

        def among(snapshots: list[CachedSnapshot]) -> CachedSnapshot | None:
            complete = (each for each in snapshots if each.owner and each.phase is Phase.SUCCEEDED)
            return next((each for each in complete if each.id == snapshot_id), None)

        if found := among(self.cached(owner)) or among(await self.current(owner)):
            return found
        raise SandfleetError(Code.NOT_FOUND, f"snapshot {snapshot_id} has been deleted")

    async def made_as(self, owner: str, name: str) -> CachedSnapshot | None:
        """The object that an earlier copy of a request has created."""
        return next((each for each in await self.current(owner) if each.key.name == name), None)

    async def check_keeper(self) -> None:
        if not await keeper_answers(self.bus):
            # Where no Checkpoint exists, it is more likely not installed than restarting.
            raise SandfleetError(Code.UNAVAILABLE, NO_KEEPER, retryable=len(self.cache) > 0)

    async def create(
        self, owner: str, name: str, source: CachedSandbox, spec: Json, hold: tuple[str, float] | None = None
    ) -> CachedSnapshot:
        """Returns the object of that name, also if another copy of the request was quicker."""
        await self.check_keeper()
        if sum(not each.is_finished for each in self.cached(owner)) >= MAX_SAVING_PER_OWNER:
            raise SandfleetError(Code.OVERLOADED, f"{owner} has {MAX_SAVING_PER_OWNER} saves under way")
        key, origin = Key(HUB, source.home_namespace, name), {"sandboxId": source.id}
        obj = new_checkpoint(key.namespace, name, owner, spec | origin, hold)
        obj["metadata"]["annotations"][ASKED_AT_ANNOTATION] = format_precise_time(self.now())
        if source.built_from:
            obj["metadata"]["annotations"][names.BUILT_FROM_ANNOTATION] = source.built_from
        try:
            with _naming_a_missing_crd():
                return self.cache.apply_response(HUB, await self.hub.create(names.CHECKPOINTS, obj))
        except (Forbidden, Rejected) as error:
            raise SandfleetError(Code.FORBIDDEN, f"Kubernetes refused the Checkpoint: {error}") from error
        except Conflict:
            existing = await self.cache.get_live(key)
        if existing is None:
            raise SandfleetError(Code.UNAVAILABLE, f"the Checkpoint {name} was deleted meanwhile")
        if existing.holder != owner:
            raise SandfleetError(Code.CONFLICT, f"the Checkpoint {name} is another's; use a new id")
        return existing

    async def wait(self, snapshot: CachedSnapshot, seconds: float) -> CachedSnapshot:
        """Returns it once its save has ended, or else as it is after that long."""
        give_up_at = time.monotonic() + seconds
        with self._changes.watching(snapshot.key) as changed:
            while True:
                changed.clear()
                latest = self.cache.get(snapshot.key)
                is_same = latest and (latest.uid, latest.holder) == (snapshot.uid, snapshot.holder)
                if not (latest and is_same) or latest.deleting or latest.phase is Phase.TERMINATING:
                    raise SandfleetError(
                        Code.CANCELLED, f"snapshot {snapshot.id} was deleted during its save"
                    )
                if latest.is_finished or (left := give_up_at - time.monotonic()) <= 0:
                    return latest
                if not await wait_for_event(changed, min(left, RECHECK_SECONDS)):
                    await self.cache.get_live_json(snapshot.key)
                    await self.check_keeper()

    async def delete(self, snapshot: CachedSnapshot) -> bool:
        """Whether this call deleted it."""
        await self._retire_name(snapshot)
        return await self.cache.remove(snapshot, unchanged=False)

    async def note_damage(self, snapshot: CachedSnapshot, *, is_damaged: bool) -> None:
        await self._annotate(snapshot, DAMAGED_AT_ANNOTATION, format_time(self.now()) if is_damaged else None)

    def on_change(self, old: CachedSnapshot | None, new: CachedSnapshot | None) -> None:
        if changed := new or old:
            self._changes.notify(changed.key)
        if new and new.name and new.phase is Phase.SUCCEEDED and not (old and old.phase is Phase.SUCCEEDED):
            self.spawn(self._try_retiring_name(new))

    async def _try_retiring_name(self, snapshot: CachedSnapshot) -> None:
        with contextlib.suppress(KubeError):  # Every claimer tries, and so does a deletion.
            await self._retire_name(snapshot)

    async def _retire_name(self, snapshot: CachedSnapshot) -> None:
        """Takes its name from all but the latest snapshot that has it."""
        if snapshot.owner and snapshot.name:
            for earlier in with_name(self.cached(snapshot.owner), snapshot.key.namespace, snapshot.name)[:-1]:
                await self._annotate(earlier, NAME_MOVED_ANNOTATION, "true")

    async def _annotate(self, snapshot: CachedSnapshot, name: str, value: str | None) -> None:
        patch = {"metadata": {"uid": snapshot.uid, "annotations": {name: value}}}
        with contextlib.suppress(Conflict, NotFound):
            self.cache.apply_response(HUB, await self.hub.patch(names.CHECKPOINTS, *snapshot.key[1:], patch))


@contextlib.contextmanager
def _naming_a_missing_crd() -> Iterator[None]:
    try:
        yield
    except NotServed as error:
        message = "snapshots need the CRD of Checkpoint, which the hub lacks, and a snapshot-keeper"
        raise SandfleetError(Code.UNAVAILABLE, message, retryable=False) from error
