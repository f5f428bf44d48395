"""Dividing a number of sandboxes among pools, or among one pool's clusters."""

from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

K = TypeVar("K")


def fair_shares(wanted: Mapping[K, int], total: int) -> dict[K, int]:
    """Each gets what it wants, or an equal share if that is less. The remainder goes to the first ones."""
    left, level = max(total, 0), None
    for position, amount in enumerate(sorted(wanted.values())):
        others = len(wanted) - position
        if amount * others > left:
            level, left = divmod(left, others)
            break
        left -= amount
    if level is None:
        return dict(wanted)
    limited = [key for key, amount in wanted.items() if amount > level]
    return dict(wanted) | {key: level + (position < left) for position, key in enumerate(limited)}


def with_overflow(
    wanted: Mapping[str, int], available: Mapping[str, int], full: Collection[str], open_: Sequence[str]
) -> dict[str, int]:
    """What the full clusters lack is also wanted in the first open one. They go on trying."""
    lacking = sum(max(wanted[cluster] - available[cluster], 0) for cluster in full)
    return dict(wanted) | {cluster: wanted[cluster] + lacking for cluster in open_[:1]}
