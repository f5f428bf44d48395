"""How one part of a process tells other parts of a change."""

import asyncio
import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Generic, ParamSpec, TypeVar
from weakref import WeakValueDictionary

P = ParamSpec("P")
K = TypeVar("K", bound=Hashable)


class Signal(Generic[P]):
    """Calls its listeners in the order in which they were connected. A listener must not block."""

    def __init__(self) -> None:
        self._listeners: list[Callable[P, object]] = []

    def connect(self, listener: Callable[P, object]) -> None:
        self._listeners.append(listener)

    def emit(self, *args: P.args, **kwargs: P.kwargs) -> None:
        for listener in self._listeners:
            listener(*args, **kwargs)


class KeyedEvents(Generic[K]):
    """Wakes the tasks that wait for a change of one key."""

    def __init__(self) -> None:
        self._events: dict[K, set[asyncio.Event]] = {}

    @contextlib.contextmanager
    def watching(self, key: K) -> Iterator[asyncio.Event]:
        """The event is set by each `notify` of the key, until the block ends."""
        event, events = asyncio.Event(), self._events.setdefault(key, set())
        events.add(event)
        try:
            yield event
        finally:
            events.remove(event)
            if not events:
                del self._events[key]

    def notify(self, key: K) -> None:
        for event in self._events.get(key, ()):
            event.set()


class KeyedLocks(Generic[K]):
    """A lock for each key, which exists only while somebody holds it or waits for it."""

    def __init__(self) -> None:
        self._locks: WeakValueDictionary[K, asyncio.Lock] = WeakValueDictionary()

    def __getitem__(self, key: K) -> asyncio.Lock:
        return self._locks.setdefault(key, asyncio.Lock())
