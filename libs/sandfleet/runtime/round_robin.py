"""A queue in which groups take turns."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class RoundRobin(Generic[T]):
    """A full group holds up no other group. An item is queued at most once."""

    def __init__(self, group_of: Callable[[T], Hashable]) -> None:
        self._group_of = group_of
        self._groups: OrderedDict[Hashable, OrderedDict[T, None]] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._groups)

    def __len__(self) -> int:
        return sum(map(len, self._groups.values()))

    def __iter__(self) -> Iterator[T]:
        return (item for group in self._groups.values() for item in group)

    def add(self, item: T) -> None:
        if (group := self._groups.get(name := self._group_of(item))) is None:
            group = self._groups[name] = OrderedDict()
        group[item] = None

    def insert(self, item: T, rank: Callable[[T], float]) -> None:
        """Adds the item ahead of the items of its group that have a higher rank."""
        group, own = self._groups.setdefault(self._group_of(item), OrderedDict()), rank(item)
        is_first, later = bool(group) and own < rank(next(iter(group))), []
        for other in () if is_first else reversed(group):
            if rank(other) <= own:
                break
            later.append(other)
        group[item] = None
        group.move_to_end(item, last=not is_first)
        for other in reversed(later):
            group.move_to_end(other)

    def peek(self) -> T:
        return next(iter(next(iter(self._groups.values()))))

    def take(self) -> T:
        """Removes the next item, and sends its group to the back."""
        name, group = next(iter(self._groups.items()))
        item, _ = group.popitem(last=False)
        if group:
            self._groups.move_to_end(name)
        else:
            del self._groups[name]
        return item

    def discard(self, item: T) -> None:
        if (group := self._groups.get(name := self._group_of(item))) and item in group:
            del group[item]
            if not group:
                del self._groups[name]
