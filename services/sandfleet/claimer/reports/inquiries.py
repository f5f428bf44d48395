"""Asks Kubernetes why a sandbox is in trouble, while its Pod can still tell."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.reports.facts import Incident
from sandfleet.claimer.reports.pod_evidence import (
    KILLED_FOR_MEMORY,
    NODE_OUT_OF_MEMORY,
    POD_LOST,
    incidents_in,
    whose_memory,
)
from sandfleet.claimer.state.sandbox_index import SandboxIndex
from sandfleet.kube import Json, Kube, KubeError
from sandfleet.kube.resource import EVENTS, PODS
from sandfleet.messages.replies import State
from sandfleet.runtime.tasks import Spawn

# The kubelet's Events about its Node go there.
NODE_EVENTS_NAMESPACE = "default"
MAX_EVENTS = 1000
# A kubelet may report that its node ran out of memory this much later than the container's end.
NODE_EVENT_SECONDS = 10


@dataclass(eq=False)
class Inquiries:
    kube: Callable[[str], Kube]
    index: SandboxIndex
    spawn: Spawn
    now: Callable[[], float]

    async def look_at_pod(self, sandbox: CachedSandbox, note: Callable[[Incident], None]) -> None:
        """Passes each finding to `note`, also one that comes later. Raises `KubeError`."""
        cluster, namespace, name = sandbox.pod_key
        pod = await self.kube(cluster).get(PODS, namespace, name)
        node = pod["spec"].get("nodeName", "") if pod else ""

        async def look_at_node_again(kill: Incident) -> None:
            await asyncio.sleep(NODE_EVENT_SECONDS)
            if (again := await self._whose_memory(cluster, node, kill)).what == NODE_OUT_OF_MEMORY:
                note(again)

        for incident in incidents_in(sandbox, pod, self.now()):
            if incident.what == KILLED_FOR_MEMORY:
                note(await self._whose_memory(cluster, node, incident))
                if self.now() - incident.at < NODE_EVENT_SECONDS:
                    self.spawn(look_at_node_again(incident))
            elif incident.what != POD_LOST or await self.still_needs_its_pod(sandbox):
                note(incident)

    async def still_needs_its_pod(self, sandbox: CachedSandbox) -> bool:
        """A release, an expiry or a pause may have taken the Pod away since the cache showed it."""
        live = await self.index.cache.get_live(sandbox.key)
        if live is None or (live.uid, live.pod_uid) != (sandbox.uid, sandbox.pod_uid):
            return False
        return live.state(self.now()) in (State.RUNNING, State.UNREACHABLE)

    async def _whose_memory(self, cluster: str, node: str, kill: Incident) -> Incident:
        """The kill stays as it is if the node's Events cannot be read."""
        try:
            return whose_memory(kill, await self._kills_on(cluster, node))
        except (KubeError, TimeoutError):
            return kill

    async def _kills_on(self, cluster: str, node: str) -> list[Json]:
        events, fields = [], f"reason=SystemOOM,involvedObject.kind=Node,involvedObject.name={node}"
        async with asyncio.timeout(5):
            async for event in self.kube(cluster).items(EVENTS, NODE_EVENTS_NAMESPACE, fields=fields):
                events.append({field: event.get(field) for field in ("firstTimestamp", "lastTimestamp")})
                if len(events) >= MAX_EVENTS:
                    break
        return events
