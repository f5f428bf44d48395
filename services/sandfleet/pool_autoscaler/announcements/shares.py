"""Divides a pool's announced sandboxes among its clusters. Pure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Place:
    """A pool in one cluster."""

    cluster: str
    own_size: int = 0
    available: int = 0
    starting: int = 0
    """With no sign of trouble."""
    stuck: int = 0
    avoided: str | None = None
    """Why no claim goes there."""
    blocked: str | None = None
    """Why it cannot have more sandboxes than it has."""
    unreachable: str | None = None
    """Why its counts cannot be trusted."""

    @property
    def healthy(self) -> int:
        return self.available + self.starting


class Shares(NamedTuple):
    by_cluster: dict[str, int]
    is_placed: bool
    """False if some of them have only blocked clusters to go to, or none."""


def share_out(need: int, places: Sequence[Place], before: Mapping[str, int], *, is_claimed: bool) -> Shares:
    """Moves as few as it can. `places` are in the order in which claims prefer them.

    While the pool `is_claimed` from, its counts lag behind `need`, so no sandbox is given up on their word.
    """
    usable = [place for place in places if not place.avoided]
    shares = {p.cluster: p.healthy if p.blocked else max(p.healthy, before.get(p.cluster, 0)) for p in usable}
    # First those that do not exist yet, then those that are starting, then the rest.
    levels = [[p.healthy for p in usable], [p.available for p in usable], [0] * len(usable)]
    for level in levels[:1] if is_claimed else levels:
        for place, least in reversed(list(zip(usable, level, strict=True))):
            excess = max(sum(shares.values()) - need, 0)
            shares[place.cluster] -= min(excess, max(shares[place.cluster] - least, 0))
    missing = need - sum(shares.values())
    if missing <= 0:
        return Shares(shares, True)
    # Failing any other, blocked clusters get them: a Pod that waits is what brings new nodes.
    unblocked = [place for place in usable if not place.blocked]
    takers = unblocked or usable
    weights = [p.own_size for p in takers] if any(p.own_size for p in unblocked) else [1] * len(takers)
    weight_left = sum(weights)
    for place, weight in zip(takers, weights, strict=True):
        if weight:
            more = -(-missing * weight // weight_left)
            shares[place.cluster] += more
            missing, weight_left = missing - more, weight_left - weight
    return Shares(shares, bool(unblocked))
