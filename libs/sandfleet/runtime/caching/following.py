"""What a process's readers of the watcher's streams share, so that many clusters cost little more."""

import contextlib
from collections.abc import Iterator

from sandfleet.bus import Bus
from sandfleet.bus.slots import Slots
from sandfleet.bus.stream_reader import replay_slots
from sandfleet.kube import HUB
from sandfleet.runtime.caching.heartbeats import Heartbeats
from sandfleet.runtime.caching.watch_client import HEARTBEAT_SECONDS

RETRY_SECONDS = 0.2
MAX_RETRY_SECONDS = 2
RETRIES_PER_SECOND = 50


class Following:
    """The hub never waits behind members. Somebody must await `heartbeats.run()`."""

    def __init__(self, bus: Bus, stale_seconds: float) -> None:
        self.heartbeats = Heartbeats(bus, min(HEARTBEAT_SECONDS, stale_seconds / 4))
        self._replays = replay_slots()
        self._retrying = 0

    def slots(self, cluster: str) -> Slots | None:
        return None if cluster == HUB else self._replays

    @contextlib.contextmanager
    def retrying(self, cluster: str) -> Iterator[float]:
        """Gives the seconds to wait in the block, which are more when many readers wait for the watcher."""
        self._retrying += 1
        try:
            shared = 0 if cluster == HUB else min(self._retrying / RETRIES_PER_SECOND, MAX_RETRY_SECONDS)
            yield max(RETRY_SECONDS, shared)
        finally:
            self._retrying -= 1
