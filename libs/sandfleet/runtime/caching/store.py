"""The contents of a cache: what the stream said, overlaid with what this process knows to be newer."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from sandfleet.kube import Key

# Enough to outlast any reply that is still on its way when the object's tombstone arrives.
REMEMBERED_DELETIONS = 10_000


class Versioned(Protocol):
    """What a cache needs of each item."""

    @property
    def key(self) -> Key: ...
    @property
    def uid(self) -> str: ...
    @property
    def version(self) -> int: ...


T = TypeVar("T", bound=Versioned)
Listener = Callable[[T | None, T | None], None]


@dataclass(slots=True)
class _Write(Generic[T]):
    item: T
    deleted: bool
    at: float

    def yields_to(self, item: Versioned) -> bool:
        if self.deleted and item.uid == self.item.uid:
            return False
        return item.version >= self.item.version


class Index(Generic[T]):
    """Items grouped by a value. Those whose value is None are left out."""

    def __init__(self, value_of: Callable[[T], Hashable | None]) -> None:
        self._value_of = value_of
        self._groups: dict[Hashable, dict[Key, T]] = {}

    def __getitem__(self, value: Hashable) -> list[T]:
        return list(self._groups.get(value, {}).values())

    def first(self, value: Hashable) -> T | None:
        return next(iter(self._groups.get(value, {}).values()), None)

    def count(self, value: Hashable) -> int:
        return len(self._groups.get(value, ()))

    def update(self, old: T | None, new: T | None) -> None:
        if old is not None and (value := self._value_of(old)) is not None:
            del self._groups[value][old.key]
            if not self._groups[value]:
                del self._groups[value]
        if new is not None and (value := self._value_of(new)) is not None:
            self._groups.setdefault(value, {})[new.key] = new


class Store(Generic[T]):
    """Items by key, with indexes and listeners."""

    def __init__(self) -> None:
        self._streamed: dict[Key, T] = {}
        self._writes: dict[Key, _Write[T]] = {}
        self._view: dict[Key, T] = {}
        self._deleted_uids: OrderedDict[str, None] = OrderedDict()
        self._indexes: list[Index[T]] = []
        self._listeners: list[Listener[T]] = []

    def __len__(self) -> int:
        return len(self._view)

    def get(self, key: Key) -> T | None:
        return self._view.get(key)

    def is_gone(self, key: Key, uid: str) -> bool:
        """Whether the object is known to be deleted, as opposed to not seen yet."""
        write = self._writes.get(key)
        return uid in self._deleted_uids or (write is not None and write.deleted and write.item.uid == uid)

    def keys(self) -> list[Key]:
        return list(self._view)

    def values(self) -> list[T]:
        return list(self._view.values())

    def index(self, value_of: Callable[[T], Hashable | None]) -> Index[T]:
        index = Index(value_of)
        for item in self._view.values():
            index.update(None, item)
        self._indexes.append(index)
        return index

    def on_change(self, listener: Listener[T]) -> None:
        """Called with the old and the new item, after the indexes have changed. It must not block."""
        self._listeners.append(listener)

    def put(self, item: T) -> None:
        self._streamed[item.key] = item
        # It had only stopped matching the watch's labels.
        self._deleted_uids.pop(item.uid, None)
        if (write := self._writes.get(item.key)) and write.yields_to(item):
            del self._writes[item.key]
        self._refresh([item.key])

    def delete(self, key: Key, uid: str, version: int) -> None:
        self._streamed.pop(key, None)
        self._note_deletion(key, uid, version)
        self._refresh([key])

    def swap(self, cluster: str, items: Mapping[Key, T], deletions: Iterable[tuple[Key, str, int]]) -> None:
        """Replace one cluster's items with a replay."""
        before = [key for key in self._view if key.cluster == cluster]
        for key in [key for key in self._streamed if key.cluster == cluster]:
            del self._streamed[key]
        self._streamed.update(items)
        for deletion in deletions:
            self._note_deletion(*deletion)
        for key, write in list(self._writes.items()):
            if key in items and write.yields_to(items[key]):
                del self._writes[key]
        self._refresh([*before, *items])

    def overlay(self, item: T, now: float, *, deleted: bool = False) -> None:
        """Show what the API server has just said, until the stream says the same or something newer."""
        if item.uid in self._deleted_uids:
            return
        write = self._writes.get(item.key)
        known = write.item if write else self._streamed.get(item.key)
        if known is not None and known.uid == item.uid:
            is_news = not (write and write.deleted) and (deleted or item.version > known.version)
        else:
            is_news = known is None or item.version > known.version
        if is_news:
            self._writes[item.key] = _Write(item, deleted, now)
            self._refresh([item.key])

    def drop_overlay(self, cluster: str, before: float) -> None:
        """A list that began later covers these writes, even of objects that it never saw."""
        covered = [key for key, write in self._writes.items() if key.cluster == cluster and write.at < before]
        for key in covered:
            del self._writes[key]
        self._refresh(covered)

    def _note_deletion(self, key: Key, uid: str, version: int) -> None:
        self._deleted_uids[uid] = None
        if len(self._deleted_uids) > REMEMBERED_DELETIONS:
            self._deleted_uids.popitem(last=False)
        write = self._writes.get(key)
        if write and (write.item.uid == uid or write.item.version <= version):
            del self._writes[key]

    def _refresh(self, keys: Iterable[Key]) -> None:
        changes = []
        for key in keys:
            old, write = self._view.get(key), self._writes.get(key)
            new = self._streamed.get(key) if write is None else None if write.deleted else write.item
            if old is new or (old and new and (old.uid, old.version) == (new.uid, new.version)):
                if old:
                    self._share(key, old)
                continue
            if new is None:
                del self._view[key]
            else:
                self._view[key] = new
            for index in self._indexes:
                index.update(old, new)
            changes.append((old, new))
        # Only now, so that no listener sees half of a swap.
        for old, new in changes:
            for listener in self._listeners:
                listener(old, new)

    def _share(self, key: Key, item: T) -> None:
        """Keep one copy of an item that arrived twice."""
        if key not in self._writes:
            self._streamed[key] = item
