"""Keeps the pool members on nodes that are going away out of the stock, until they are replaced."""

from collections.abc import Callable

from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.settings import ClaimerSettings
from sandfleet.kube import Key
from sandfleet.kube.resource import NODES
from sandfleet.resources.sandboxes.nodes import Node, why_leaving
from sandfleet.resources.sandboxes.sandbox import Sandbox
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.runtime import Runtime


def follow_offers(
    runtime: Runtime[ClaimerSettings],
    sandboxes: Cache[CachedSandbox],
    listener: Callable[[Sandbox | None, Sandbox | None], None],
) -> None:
    """Tells `listener` of each change of a sandbox. A member on such a node looks deleted to it."""
    nodes = runtime.cache(NODES, Node.read)
    by_node = sandboxes.index(_node_of_member)

    def on_sandbox_change(old: Sandbox | None, new: Sandbox | None) -> None:
        node = _node_of_member(new) if new else None
        found = nodes.get(node) if node else None
        is_leaving = node and (found or nodes.loaded(node.cluster)) and why_leaving(found)
        listener(old, None if is_leaving else new)

    def on_node_change(old: Node | None, new: Node | None) -> None:
        if (changed := new or old) and why_leaving(old) != why_leaving(new):
            for member in by_node[changed.key]:
                on_sandbox_change(member, member)

    sandboxes.on_change(on_sandbox_change)
    nodes.on_change(on_node_change)


def _node_of_member(sandbox: Sandbox) -> Key | None:
    return Key(sandbox.key.cluster, "", sandbox.node) if sandbox.warm_pool_id and sandbox.node else None
