"""What the copies in a member use. An allow-list takes those too, so that they need no annotation."""

import time
from collections.abc import Callable

from sandfleet.kube import Key
from sandfleet.reflector.items import Collection, Item
from sandfleet.reflector.references import Need
from sandfleet.reflector.view import View


def users(view: View) -> list[Collection]:
    return [kind.copies for kind in view.kinds.values() if kind.uses_others]


def is_needed(view: View, kind: str, key: Key) -> bool:
    """By the copies, so that it holds for as long as a withdrawn pool waits for its sandboxes."""
    need = Need(kind, key.name)
    return view.awaited.get((kind, key), 0) > time.time() or any(
        need in item.needs
        for user in view.kinds.values()
        if user.uses_others
        for item in view.by_origin[user.copies][key.cluster, user.name, key.namespace]
    )


def follow_needs(view: View, kind: str, enqueue: Callable[[Key], None]) -> None:
    def on_change(old: Item | None, new: Item | None) -> None:
        before, after = (item.needs if item else frozenset() for item in (old, new))
        if (changed := new or old) and changed.origin:
            for need in before ^ after:
                if need.kind == kind:
                    key = Key(changed.origin.member, changed.origin.namespace, need.name)
                    if need in after:
                        view.awaited.pop((kind, key), None)
                    enqueue(key)

    for collection in users(view):
        view.caches[collection].on_change(on_change)
