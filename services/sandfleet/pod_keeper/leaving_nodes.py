"""Finds the sandboxes that are yet to be handed out, and whose node is going away."""

from sandfleet.kube import Key
from sandfleet.pod_keeper.pods import Pod
from sandfleet.resources.sandboxes.nodes import Node, why_leaving
from sandfleet.resources.sandboxes.sandbox import Sandbox
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.signals import Signal

NODE_LEAVING = "NodeLeaving"


class LeavingNodes:
    def __init__(self, nodes: Cache[Node], pods: Cache[Pod]) -> None:
        self._nodes = nodes
        self.due: Signal[[Key]] = Signal()
        self._by_node = pods.index(lambda pod: pod.node and Key(pod.key.cluster, "", pod.node))

    async def why_given_up(self, sandbox: Sandbox, pod: Pod) -> str | None:
        """Never for one that was handed out (G4), nor for one that somebody made for themselves."""
        is_on_offer = sandbox.ready_by is not None if sandbox.locked else sandbox.warm_pool_id is not None
        if not is_on_offer or not pod.node or pod.deleting:
            return None
        key = Key(pod.key.cluster, "", pod.node)
        node = self._nodes.get(key)
        # The cache may not have heard of a new node, or that this one has been uncordoned.
        why = why_leaving(node) and why_leaving(await self._nodes.get_live(key))
        return why and f"its node {pod.node} {why}"

    def may_be_leaving(self, pod: Pod) -> bool:
        """By the cache alone."""
        return bool(why_leaving(self._nodes.get(Key(pod.key.cluster, "", pod.node or ""))))

    def on_node_change(self, old: Node | None, new: Node | None) -> None:
        if (changed := new or old) and why_leaving(new) and (old is None or not old.leaving):
            for pod in self._by_node[changed.key]:
                self.due.emit(pod.sandbox_key)
