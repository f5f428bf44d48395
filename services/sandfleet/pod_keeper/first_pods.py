"""Knows the warm sandboxes that cannot have had a Pod, so that theirs needs no read before it is created."""

import math
from collections.abc import Callable

import orjson

from sandfleet.kube import Json, Key, clock
from sandfleet.pod_keeper.status import KeptSandbox


class FirstPods:
    """Only a leader creates Pods. So a sandbox that was made during this term has none until we try."""

    def __init__(self, is_loaded: Callable[[str], bool]) -> None:
        self._is_loaded = is_loaded
        self._since = math.inf
        self._untried: set[Key] = set()

    def begin_term(self) -> None:
        self._since = clock.now()

    def end_term(self) -> None:
        self._since = math.inf
        self._untried.clear()

    def on_loaded(self) -> None:
        """The cache may now have namespaces that were another shard's until a moment ago."""
        self._since = max(self._since, clock.now())

    def on_change(self, old: KeptSandbox | None, new: KeptSandbox | None) -> None:
        if old:
            self._untried.discard(old.key)
        # Our time may be behind the server's by its precision.
        is_ours = new and new.created_at > self._since + clock.PRECISION_SECONDS
        if new and not old and is_ours and new.first_spec and self._is_loaded(new.key.cluster):
            self._untried.add(new.key)

    def take_spec(self, sandbox: KeptSandbox) -> Json | None:
        """At most once for each sandbox."""
        if sandbox.key not in self._untried or not sandbox.first_spec:
            return None
        self._untried.remove(sandbox.key)
        spec: Json = orjson.loads(sandbox.first_spec)
        return spec
