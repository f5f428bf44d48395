"""How many of an announcement's sandboxes may be warmed, and from when. Pure, given the lookups."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from sandfleet.kube import Key
from sandfleet.resources.sandboxes.announcement import Announcement

# A large announcement begins earlier, by the time that it takes to create its sandboxes at this rate.
SLOW_CREATES_PER_SECOND = 5


@dataclass(frozen=True)
class Grant:
    count: int
    limit: str | None = None
    """The limit that makes it fewer than were announced, in words."""


class _Limit(NamedTuple):
    name: str
    most: int | None
    covers: Callable[[Announcement], bool]


@dataclass(frozen=True)
class Limits:
    lead_seconds: float
    max_announced: int
    max_replicas: Callable[[Key], int | None]
    owner_of_pool: Callable[[Key], str | None]
    warm_budget: Callable[[str], int]

    def begins_at(self, announcement: Announcement) -> float:
        return announcement.due_at - self.lead_seconds - announcement.spec.count / SLOW_CREATES_PER_SECOND

    def grant(self, asking: Announcement, wanted: int, live: Iterable[Announcement]) -> Grant:
        """Each limit is shared with the announcements that were accepted earlier, and overlap it in time."""
        earlier = [
            other
            for other in live
            if _rank(other) < _rank(asking)
            and self.begins_at(other) < asking.ends_at
            and self.begins_at(asking) < other.ends_at
            and other.status.accepted_at
        ]
        grant = Grant(wanted)
        for name, most, covers in self._limits_of(asking):
            taken = sum(max(other.spec.count - other.status.used, 0) for other in earlier if covers(other))
            if most is not None and (room := max(most - taken, 0)) < grant.count:
                others = f", of which other announcements have {taken}" if taken else ""
                grant = Grant(room, f"{wanted} is over {name}, which is {most}{others}")
        return grant

    def _limits_of(self, asking: Announcement) -> Iterator[_Limit]:
        owner, pool = asking.spec.owner, asking.pool_key

        def is_owners(other: Announcement) -> bool:
            return other.spec.owner == owner

        if owner:
            yield _Limit(f"the maxSandboxes of {owner}", asking.spec.max_sandboxes, is_owners)
            yield _Limit("pool-autoscaler's --max-announced for one owner", self.max_announced, is_owners)
        yield _Limit(
            f"the maxReplicas of the PoolAutoscaler of {pool.name}",
            self.max_replicas(pool),
            lambda other: other.pool_key == pool,
        )
        if payer := self.owner_of_pool(pool):
            yield _Limit(
                f"the maxWarmSandboxes of {payer}",
                self.warm_budget(payer),
                lambda other: self.owner_of_pool(other.pool_key) == payer,
            )


def _rank(announcement: Announcement) -> tuple[float, Key]:
    accepted_at = announcement.status.accepted_at
    return accepted_at.timestamp() if accepted_at else math.inf, announcement.key
