"""Each cluster's stock of warm sandboxes, kept in step with the caches."""

from collections import defaultdict
from collections.abc import Callable

from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.scheduling.stock import Stock
from sandfleet.kube import Key
from sandfleet.resources.sandboxes.nodes import Node, why_leaving
from sandfleet.resources.sandboxes.pool import Pool
from sandfleet.resources.sandboxes.sandbox import Sandbox
from sandfleet.runtime.caching.cache import Cache


class WarmStock:
    """Leaves out the warm sandboxes on nodes that are going away, until they are replaced."""

    def __init__(
        self, sandboxes: Cache[CachedSandbox], nodes: Cache[Node], new_stock: Callable[[], Stock]
    ) -> None:
        self._nodes = nodes
        self._by_node = sandboxes.index(_node_if_warm)
        # Each cluster has its own turns, so that a slow one holds up no other.
        self.by_cluster: defaultdict[str, Stock] = defaultdict(new_stock)

    def on_sandbox_change(self, old: Sandbox | None, new: Sandbox | None) -> None:
        node = _node_if_warm(new) if new else None
        found = self._nodes.get(node) if node else None
        if node and (found or self._nodes.loaded(node.cluster)) and why_leaving(found):
            new = None
        if changed := new or old:
            self.by_cluster[changed.key.cluster].on_change(old, new)

    def on_node_change(self, old: Node | None, new: Node | None) -> None:
        if (changed := new or old) and why_leaving(old) != why_leaving(new):
            for sandbox in self._by_node[changed.key]:
                self.on_sandbox_change(sandbox, sandbox)

    def on_pool_gone(self, pool: Pool) -> None:
        self.by_cluster[pool.key.cluster].wake_all(pool.id)


def _node_if_warm(sandbox: Sandbox) -> Key | None:
    return Key(sandbox.key.cluster, "", sandbox.node) if sandbox.warm_pool_id and sandbox.node else None
