"""Records the ending of each claimed sandbox that disappears."""

from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.settings import ClaimerSettings
from sandfleet.claimer.state.clusters import CLUSTER_REMOVED
from sandfleet.claimer.state.unstored import Endings
from sandfleet.kube import HUB, Key, clock
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.sandboxes.endings import note_ending, presume_ending

WORKERS = 4


class EndingRecorder:
    """Its keys are sandbox ids in the hub, since a sandbox's own cluster may have left."""

    def __init__(self, runtime: Runtime[ClaimerSettings], endings: Endings) -> None:
        self._runtime = runtime
        self._endings = endings
        self._gone: dict[Key, tuple[CachedSandbox, float, bool]] = {}
        """With the time, and whether the sandbox went with its cluster."""
        self.loop = runtime.reconciler(self._reconcile, name="endings", keys=self._gone.keys, workers=WORKERS)

    def on_sandbox_change(self, old: CachedSandbox | None, new: CachedSandbox | None) -> None:
        if old and old.holder and not (new and new.uid == old.uid):
            key = Key(HUB, "", old.id)
            self._gone[key] = (old, clock.now(), old.key.cluster not in self._runtime.clusters)
            self.loop.enqueue(key)

    async def _reconcile(self, key: Key) -> None:
        if key not in self._gone:  # It is another claimer's retry.
            return
        gone, noticed_at, with_cluster = self._gone[key]
        if with_cluster:
            reason, note = CLUSTER_REMOVED, presume_ending
            why = f"the hub no longer serves its cluster {gone.key.cluster}, where it may still run"
        else:
            reason, note, why = "deleted", note_ending, "its Sandbox object was deleted"
        ended = self._endings.unstored.get(gone.id) or gone.ending(noticed_at, reason, why)
        # For every other reason, whoever ended it has told of that.
        if await note(self._runtime.bus, ended) and ended.reason == reason:
            message = f"{gone.key.name} ended: {ended.message}"
            self._runtime.events.emit("sandbox_ended", message, reason=ended.reason, **gone.about())
        self._endings.unstored.pop(gone.id, None)
        del self._gone[key]
