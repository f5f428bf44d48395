"""Finds the copy of a hub's Pod. It reads the API servers, since a cache may still show an earlier Pod."""

from typing import NamedTuple

from sandfleet.kube import HUB, Json, Key, KubeError
from sandfleet.kube.refusals import Refusal
from sandfleet.kube.resource import PODS
from sandfleet.kubelet_api.calls import Call
from sandfleet.kubelet_api.nodes import Node
from sandfleet.resources.fleet.offloading import NAME, Offloading
from sandfleet.resources.fleet.origin import Origin, origin_of
from sandfleet.resources.names import OFFLOADINGS
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.clusters.connections import Clusters
from sandfleet.runtime.clusters.members import MemberClusters

_CONTAINER_LISTS = ("containers", "initContainers", "ephemeralContainers")


class Mirror(NamedTuple):
    """The namespace of a member that holds a copy."""

    member: str
    namespace: str


class Copies:
    def __init__(self, clusters: Clusters, members: MemberClusters, nodes: Cache[Node]) -> None:
        self._clusters = clusters
        self._members = members
        self._nodes = nodes

    async def locate(self, call: Call) -> Mirror:
        """Refuses with 400 where 404 would fit, because an API server hides the text of a 404."""
        hub, named = self._clusters.kube(HUB), f"Pod {call.namespace}/{call.pod}"
        try:
            pod = await hub.get(PODS, call.namespace, call.pod)
            offloading = await hub.get(OFFLOADINGS, call.namespace, NAME)
        except KubeError as error:
            raise Refusal(502, f"cannot read {named} in the hub: {error}") from None
        node = pod and self._nodes.get(Key(HUB, "", pod["spec"].get("nodeName", "")))
        if not (pod and node and node.member):
            raise Refusal(400, f"the hub has no {named} on a virtual Node")
        if call.container and call.container not in _containers_of(pod):
            raise Refusal(400, f"{named} has no container {call.container}")
        lacking = f"{named} has no copy in {node.member}"
        if not offloading:
            raise Refusal(400, f"{lacking}: its namespace is not offloaded")
        mirror = Mirror(node.member, Offloading.read(HUB, offloading).remote_namespace(node.hub_id))
        try:
            copy = await self._clusters.kube(mirror.member).get(PODS, mirror.namespace, call.pod)
        except KubeError as error:
            why = self._members.problems.get(mirror.member) or error
            raise Refusal(502, f"cannot read the copy of {named} in {mirror.member}: {why}") from None
        origin = Origin(mirror.member, "pod", call.namespace, call.pod, pod["metadata"]["uid"])
        if not copy or origin_of(mirror.member, copy, node.hub_id) != origin:
            why = pod["status"].get("message") or "the reflector has not made one, or it has been deleted"
            raise Refusal(400, f"{lacking}: {why}")
        return mirror


def _containers_of(pod: Json) -> list[str]:
    return [each["name"] for part in _CONTAINER_LISTS for each in pod["spec"].get(part, ())]
