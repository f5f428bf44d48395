"""The one time that sandboxes go by: that of the hub's API server, whatever this machine's clock says."""

import time
from email.utils import mktime_tz, parsedate_tz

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
        if date := parsedate_tz(header):
            self.correct(mktime_tz(date), asked_at, cut_to=PRECISION_SECONDS)


HUB_CLOCK = RemoteClock()
"""A service's connection to the hub corrects it with each answer."""

now = HUB_CLOCK.now
