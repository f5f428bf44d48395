"""Lengths of time as kubectl shows them: the longer, the coarser."""

from datetime import datetime
from math import inf

MINUTE, HOUR, DAY, YEAR = 60, 3600, 86400, 365 * 86400
_LETTERS = {1: "s", MINUTE: "m", HOUR: "h", DAY: "d", YEAR: "y"}
# Below this many seconds: the unit, and the unit of the remainder if that is shown.
_PRECISIONS = (
    (2 * MINUTE, 1, None),
    (10 * MINUTE, MINUTE, 1),
    (3 * HOUR, MINUTE, None),
    (8 * HOUR, HOUR, MINUTE),
    (2 * DAY, HOUR, None),
    (8 * DAY, DAY, HOUR),
    (2 * YEAR, DAY, None),
    (8 * YEAR, YEAR, DAY),
    (inf, YEAR, None),
)
CLOCK_SKEW_SECONDS = 2


def moment(timestamp: str) -> float:
    parsed = datetime.fromisoformat(timestamp)
    if parsed.tzinfo is None:
        raise ValueError("a timestamp needs a time zone")
    return parsed.timestamp()


def age(timestamp: str, now: float) -> str:
    return span(now - moment(timestamp))


def span(seconds: float) -> str:
    if seconds <= -CLOCK_SKEW_SECONDS:
        return "<invalid>"
    unit, smaller = next((unit, smaller) for below, unit, smaller in _PRECISIONS if seconds < below)
    count, rest = divmod(max(int(seconds), 0), unit)
    remainder = f"{rest // smaller}{_LETTERS[smaller]}" if smaller and rest >= smaller else ""
    return f"{count}{_LETTERS[unit]}{remainder}"
