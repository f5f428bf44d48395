"""The one time that sandboxes go by: that of the hub's API server, whatever this machine's clock says."""

import time
from email.utils import mktime_tz, parsedate_tz
from functools import lru_cache

# The Date header counts whole seconds, so two services may differ by this much.
PRECISION_SECONDS = 1


class RemoteClock:
    """Another machine's clock, carried forward on our monotonic one.

    It starts from our own time, and each reading moves it no further than it must. So a machine whose
    clock is right keeps its full precision.
    """

    def __init__(self) -> None:
        self._offset = time.time() - time.monotonic()

    def now(self) -> float:
        return time.monotonic() + self._offset

    def correct(self, shown: float, asked_at: float, *, cut_to: float = 0) -> None:
        """It showed that time, rounded down to `cut_to` seconds, between the monotonic `asked_at` and now."""
        self._offset = min(max(self._offset, shown - time.monotonic()), shown + cut_to - asked_at)

    def read_date(self, header: str, asked_at: float) -> None:
        if (shown := _seconds_of(header)) is not None:
            self.correct(shown, asked_at, cut_to=PRECISION_SECONDS)


@lru_cache(maxsize=4)
def _seconds_of(header: str) -> int | None:
    date = parsedate_tz(header)
    return mktime_tz(date) if date else None


HUB_CLOCK = RemoteClock()
"""A service's connection to the hub corrects it with each answer."""

now = HUB_CLOCK.now
