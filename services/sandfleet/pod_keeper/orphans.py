"""Deletes the Pods that no Sandbox wants.

The garbage collector would too, but at 20 requests a second, and only once it knows our CRD.
"""

from sandfleet.kube import Key, clock
from sandfleet.pod_keeper.pods import Pod
from sandfleet.pod_keeper.status import KeptSandbox
from sandfleet.runtime.caching.cache import Cache

# The collector's head start. It acts whether or not we do, so racing it would only add requests.
COLLECTOR_SECONDS = 1
# After that, a restored backup may have brought the Sandbox back.
TRUSTED_SECONDS = 10


class Orphans:
    def __init__(self, sandboxes: Cache[KeptSandbox], pods: Cache[Pod]) -> None:
        self._sandboxes = sandboxes
        self._pods = pods
        self._deleted_at: dict[Key, float] = {}
        """The Sandboxes that have gone lately, oldest first."""

    def note_deletion(self, key: Key) -> None:
        now, times = clock.now(), self._deleted_at
        times.pop(key, None)
        while times and times[oldest := next(iter(times))] < now - TRUSTED_SECONDS:
            del times[oldest]
        times[key] = now

    def left_to_collector_until(self, key: Key) -> float | None:
        until = self._deleted_at.get(key, 0) + COLLECTOR_SECONDS
        return until if until > clock.now() and self._pods.get(key) else None

    async def remove(self, key: Key) -> None:
        """Unless we have just seen its Sandbox being deleted, the API server must confirm that."""
        pod = self._pods.get(key)
        if pod is None or pod.deleting or not pod.labelled or pod.sandbox_uid is None:
            return
        owner = pod.sandbox_key
        if _wants(self._sandboxes.get(owner), pod):
            return
        is_recent = self._deleted_at.get(owner, 0) > clock.now() - TRUSTED_SECONDS
        is_known = is_recent and self._sandboxes.is_gone(owner, pod.sandbox_uid)
        if is_known or not _wants(await self._sandboxes.get_live(owner), pod):
            await self._pods.remove(pod)


def _wants(sandbox: KeptSandbox | None, pod: Pod) -> bool:
    # Whether a Sandbox that is being deleted keeps its Pod is the garbage collector's to say.
    if sandbox is None or (sandbox.deleting and "orphan" not in sandbox.finalizers):
        return False
    return (sandbox.uid, sandbox.pod_key) == (pod.sandbox_uid, pod.key)
