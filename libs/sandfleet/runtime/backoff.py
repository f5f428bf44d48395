"""Pauses that grow with each failure."""


def backoff_seconds(doublings: int, *, first: float, longest: float) -> float:
    """`first`, doubled that many times, and at most `longest`."""
    return min(first * 2.0 ** min(doublings, 30), longest)
