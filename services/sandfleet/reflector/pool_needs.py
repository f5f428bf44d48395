"""What the pools in a member use. An allow-list takes those too, so that one annotation is enough."""

from collections.abc import Callable

from sandfleet.kube import Key
from sandfleet.reflector.items import Collection, Item
from sandfleet.reflector.references import Need
from sandfleet.reflector.view import View
from sandfleet.resources.names import SANDBOX_SETS, SANDBOX_TEMPLATES

HOLDERS = (Collection(SANDBOX_SETS, in_hub=False), Collection(SANDBOX_TEMPLATES, in_hub=False))


def holders(view: View) -> list[Collection]:
    return [kind.copies for kind in view.kinds.values() if kind.copies in HOLDERS]


def is_needed(view: View, kind: str, key: Key) -> bool:
    """By the copies, so that it holds for as long as a withdrawn pool waits for its sandboxes."""
    return any(
        Need(kind, key.name) in item.needs
        for holder in view.kinds.values()
        if holder.copies in HOLDERS
        for item in view.by_origin[holder.copies][key.cluster, holder.name, key.namespace]
    )


def follow_needs(view: View, kind: str, enqueue: Callable[[Key], None]) -> None:
    def on_change(old: Item | None, new: Item | None) -> None:
        before, after = (item.needs if item else frozenset() for item in (old, new))
        if (changed := new or old) and changed.origin:
            for need in before ^ after:
                if need.kind == kind:
                    enqueue(Key(changed.origin.member, changed.origin.namespace, need.name))

    for collection in holders(view):
        view.caches[collection].on_change(on_change)
