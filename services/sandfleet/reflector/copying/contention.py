import time

from sandfleet.kube import Key
from sandfleet.reflector.copying.errors import Superseded

# Something in the member may undo each repair at once.
REPAIR_PAUSE_SECONDS = 1


class Contention:
    """Where other writers get in the way of one kind's copies: by taking a name, or undoing a repair."""

    def __init__(self) -> None:
        self.blocked: dict[Key, Key] = {}
        """By a foreign object's key, the key that waits for its name."""
        self._repaired: dict[Key, tuple[str, float]] = {}
        """Oldest first: the source's version at the last update, and its time."""

    def forget_namespace(self, member: str, namespace: str) -> None:
        self.blocked = {taken: key for taken, key in self.blocked.items() if key[:2] != (member, namespace)}

    def pace_repair(self, key: Key, source_version: str) -> None:
        repaired, now = self._repaired, time.time()
        while (oldest := next(iter(repaired), None)) and repaired[oldest][1] < now - REPAIR_PAUSE_SECONDS:
            del repaired[oldest]
        version, at = repaired.get(key, ("", 0))
        if version == source_version:
            raise Superseded(at + REPAIR_PAUSE_SECONDS)
        repaired.pop(key, None)
        repaired[key] = (source_version, now)
