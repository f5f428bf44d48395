"""Decides a pool's floors from what it needs, what it has, and what has just happened to it. No I/O."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from sandfleet.messages.announcements import ClusterShare
from sandfleet.pool_autoscaler.announcements.shares import Place, share_out
from sandfleet.resources.sandboxes.floors import Floors

# A sandbox leaves its pool before its claim is reported, so only a shortage that lasts is one.
SETTLE_SECONDS = 3
# A cluster keeps its share through trouble that is over sooner.
TROUBLE_SECONDS = 5
# Taking its share away hides that a cluster is full, so that is remembered.
BLOCKED_SECONDS = 60


class Decision(NamedTuple):
    keep: dict[str, int]
    fill: list[str]
    clusters: list[ClusterShare]
    available: int
    """In the clusters that take claims."""
    is_short: bool
    """Sandboxes have been missing for longer than claims explain."""
    is_placed: bool


@dataclass
class Warming:
    """What a leader remembers of a pool while demand is announced for it."""

    _claims: deque[tuple[float, int]] = field(default_factory=deque)
    _short_since: float | None = None
    _troubled_since: dict[str, float] = field(default_factory=dict)
    _blocked: dict[str, tuple[str, float, int]] = field(default_factory=dict)
    """By cluster: why, until when, and how many it had room for."""

    def note_claims(self, count: int, now: float) -> None:
        """Of those that used an announcement."""
        self._claims.append((now, count))

    def decide(self, need: int, places: Sequence[Place], before: Floors | None, now: float) -> Decision:
        while self._claims and self._claims[0][0] <= now - SETTLE_SECONDS:
            self._claims.popleft()
        kept, filling = (before.keep, before.fill) if before else ({}, [])
        places = [self._settled(place, kept.get(place.cluster, 0), now) for place in places]
        available = sum(place.available for place in places if not (place.avoided or place.unreachable))
        if available + sum(count for _, count in self._claims) >= need:
            self._short_since = None
        elif self._short_since is None:
            self._short_since = now if before else now - SETTLE_SECONDS
        is_short = self._short_since is not None and now >= self._short_since + SETTLE_SECONDS
        shares, is_placed = share_out(need, places, kept, is_claimed=bool(self._claims))
        keep = {cluster: share for cluster, share in shares.items() if share}
        fill = [
            place.cluster
            for place in places
            if (share := keep.get(place.cluster, 0)) > place.healthy + place.stuck
            and (is_short or place.cluster in filling or share > kept.get(place.cluster, 0))
        ]
        clusters = [
            ClusterShare(
                name=place.cluster,
                share=(share := keep.get(place.cluster, 0)),
                ready=0 if place.unreachable else min(share, place.available),
                problem=place.avoided or place.blocked,
            )
            for place in places
        ]
        return Decision(keep, fill, clusters, available, is_short, is_placed)

    def _settled(self, place: Place, share: int, now: float) -> Place:
        cluster = place.cluster
        if place.blocked or place.unreachable:
            has_lasted = now >= self._troubled_since.setdefault(cluster, now) + TROUBLE_SECONDS
        else:
            has_lasted = False
            self._troubled_since.pop(cluster, None)
        if place.unreachable and (has_lasted or not share):
            return replace(place, avoided=place.unreachable)
        if place.blocked and has_lasted:
            self._blocked[cluster] = place.blocked, now + BLOCKED_SECONDS, place.healthy
        why, until, room = self._blocked.get(cluster, (None, now, 0))
        return replace(place, blocked=why if now < until and place.available <= room else None)
