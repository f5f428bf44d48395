"""Records the ending of each claimed sandbox that disappears."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from sandfleet.bus import Bus
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.state.clusters import CLUSTER_REMOVED
from sandfleet.claimer.state.unstored import Endings
from sandfleet.kube import HUB, Key
from sandfleet.messages.replies import SandboxInfo
from sandfleet.runtime.clusters.connections import Clusters
from sandfleet.runtime.sandboxes.endings import note_ending, presume_ending
from sandfleet.runtime.signals import Signal
from sandfleet.runtime.telemetry.event_stream import Events


@dataclass(eq=False)
class EndingRecorder:
    """Its keys are sandbox ids in the hub, since a sandbox's own cluster may have left."""

    bus: Bus
    clusters: Clusters
    events: Events
    endings: Endings
    now: Callable[[], float]

    def __post_init__(self) -> None:
        self._gone: dict[Key, tuple[CachedSandbox, float, bool]] = {}
        """With the time, and whether the sandbox went with its cluster."""
        self.due: Signal[[Key]] = Signal()
        self.recorded_in_batch: Signal[[CachedSandbox, SandboxInfo]] = Signal()

    def keys(self) -> Iterable[Key]:
        return self._gone.keys()

    def on_sandbox_change(self, old: CachedSandbox | None, new: CachedSandbox | None) -> None:
        is_gone = old and old.holder and not (new and new.uid == old.uid)
        if old and is_gone and (old.batch or old.id not in self.endings.being_deleted):
            key = Key(HUB, "", old.id)
            self._gone[key] = (old, self.now(), old.key.cluster not in self.clusters)
            self.due.emit(key)

    async def reconcile(self, key: Key) -> None:
        if key not in self._gone:  # It is another claimer's retry.
            return
        gone, noticed_at, with_cluster = self._gone[key]
        if with_cluster:
            reason, note = CLUSTER_REMOVED, presume_ending
            why = f"the hub no longer serves its cluster {gone.key.cluster}, where it may still run"
        else:
            reason, note, why = "deleted", note_ending, "its Sandbox object was deleted"
        ended = self.endings.unstored.get(gone.id) or gone.ending(noticed_at, reason, why)
        # For every other reason, whoever ended it has told of that.
        if await note(self.bus, ended) and ended.reason == reason:
            message = f"{gone.key.name} ended: {ended.message}"
            self.events.emit("sandbox_ended", message, reason=ended.reason, **gone.about())
        if gone.batch:
            self.recorded_in_batch.emit(gone, await self.endings.find(gone.id) or ended)
        self.endings.unstored.pop(gone.id, None)
        del self._gone[key]
