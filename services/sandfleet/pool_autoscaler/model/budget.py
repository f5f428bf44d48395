"""One owner's warm sandboxes, shared among its pools."""

from typing import NamedTuple

from sandfleet.kube import Key
from sandfleet.pool_autoscaler.model.shares import fair_shares


class Use(NamedTuple):
    size: int = 0
    announced: int = 0


class Ask(NamedTuple):
    size: int
    has_waiting_claims: bool = False


class Budget:
    """Announcements and pools that do not ask come first. The pools that ask share the rest.

    Idle pools are in none of its tables.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._uses: dict[Key, Use] = {}
        self._asks: dict[Key, Ask] = {}
        self._shares: dict[Key, int] = {}
        self._used = 0

    @property
    def is_empty(self) -> bool:
        return not self._uses and not self._asks

    def use(self, pool: Key, use: Use) -> bool:
        """Whether that is a change, which calls for `divide`."""
        before = self._uses.pop(pool, Use())
        if any(use):
            self._uses[pool] = use
        self._used += max(use) - max(before)
        return use != before

    def ask(self, pool: Key, ask: Ask | None) -> bool:
        """Whether that is a change, which calls for `divide`."""
        ask = ask if ask and ask.size else None
        if ask == self._asks.get(pool):
            return False
        self._asks.pop(pool, None)
        if ask:
            self._asks[pool] = ask
        return True

    def divide(self) -> list[Key]:
        """Returns the pools whose size is not their share."""
        taken = sum(use.announced if pool in self._asks else max(use) for pool, use in self._uses.items())
        # With more pools than sandboxes: where claims wait, then the busiest, then the latest to ask.
        in_order = list(self._asks.items())[::-1]
        in_order.sort(key=lambda item: (not item[1].has_waiting_claims, -item[1].size))
        free = {pool: min(self._uses.get(pool, Use()).announced, ask.size) for pool, ask in in_order}
        shares = fair_shares({pool: ask.size - free[pool] for pool, ask in in_order}, self.limit - taken)
        self._shares = {pool: share + free[pool] for pool, share in shares.items()}
        return [pool for pool, share in self._shares.items() if share != self._uses.get(pool, Use()).size]

    def granted(self, pool: Key) -> int:
        """A pool grows only into the room that others have given up by now."""
        own = max(self._uses.get(pool, Use()))
        return min(self._shares.get(pool, 0), own + max(self.limit - self._used, 0))
