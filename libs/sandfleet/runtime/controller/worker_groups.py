"""Keys wait in lanes. Each lane has its own workers, and stops by itself while its caches are stale."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from sandfleet.kube import Key


@dataclass(frozen=True, kw_only=True)
class Lanes:
    names: Callable[[], Iterable[str]]
    of: Callable[[Key], str]
    workers: Callable[[str], int]
    may_act: Callable[[str], bool]


class FairQueue:
    """Namespaces take turns, so that a full one holds up no other. A key waits in it once."""

    def __init__(self) -> None:
        self._waiting: OrderedDict[str, OrderedDict[Key, None]] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def __len__(self) -> int:
        return sum(map(len, self._waiting.values()))

    def add(self, key: Key) -> None:
        self._waiting.setdefault(key.namespace, OrderedDict())[key] = None

    def take(self) -> Key:
        namespace, keys = self._waiting.popitem(last=False)
        key, _ = keys.popitem(last=False)
        if keys:
            self._waiting[namespace] = keys
        return key
