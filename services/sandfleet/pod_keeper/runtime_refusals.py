"""Why a node cannot set a Pod up for its containers. The kubelet says that in an Event, and in no status."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace

from sandfleet.kube import Kube, KubeError, clock
from sandfleet.kube.resource import EVENTS
from sandfleet.pod_keeper import user_namespaces
from sandfleet.pod_keeper.pod_faults import MAX_OUTPUT_CHARS
from sandfleet.pod_keeper.pods import Pod
from sandfleet.pod_keeper.status import Observation
from sandfleet.resources.sandboxes.sandbox import START_FAILED

# A Pod that starts sooner costs no read.
CHECK_SECONDS = 5
MAX_EVENTS = 5000
_REFUSALS = "reason=FailedCreatePodSandBox"


class RuntimeRefusals:
    def __init__(self, kube: Callable[[str], Kube]) -> None:
        self._kube = kube
        self._reads: dict[tuple[str, str], tuple[float, asyncio.Task[dict[str, str]]]] = {}

    async def added_to(self, seen: Observation, pod: Pod) -> Observation:
        if not pod.awaits_runtime or seen.message or clock.now() - pod.created_at < CHECK_SECONDS:
            return seen
        if not (cause := (await self._in_namespace(pod.key.cluster, pod.key.namespace)).get(pod.uid)):
            return seen
        if pod.has_user_namespace and (named := user_namespaces.refused_by_node(pod.node, cause)):
            return replace(seen, reason=START_FAILED, message=named)
        # Any other cause may pass, as when a network plugin is starting, so no claim gives up over it.
        return replace(seen, message=f"node {pod.node} says: {cause[:MAX_OUTPUT_CHARS]}")

    async def _in_namespace(self, cluster: str, namespace: str) -> dict[str, str]:
        """By the Pod's UID. The Pods of a namespace share one read, and its outcome for a while."""
        now = time.monotonic()
        self._reads = {place: read for place, read in self._reads.items() if read[0] >= now}
        if (cluster, namespace) not in self._reads:
            task = asyncio.create_task(_read(self._kube(cluster), namespace))
            self._reads[cluster, namespace] = (now + CHECK_SECONDS, task)
        return await asyncio.shield(self._reads[cluster, namespace][1])


def next_check(pod: Pod | None) -> float | None:
    return clock.now() + CHECK_SECONDS if pod and pod.awaits_runtime else None


async def _read(kube: Kube, namespace: str) -> dict[str, str]:
    causes: dict[str, str] = {}
    try:
        async for event in kube.items(EVENTS, namespace, fields=_REFUSALS):
            causes[event["involvedObject"].get("uid", "")] = event.get("message", "")
            if len(causes) >= MAX_EVENTS:
                break
    except KubeError:  # They only explain a wait, and must hold no status up.
        pass
    return causes
