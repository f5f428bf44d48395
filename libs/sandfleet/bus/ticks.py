"""Common times for periodic work. Waking costs more CPU than a heartbeat does, so timers fire together."""

import time

# A timer may fire a little early, and must not count the same tick twice.
EARLY_SHARE = 0.05


def until_tick(period: float) -> float:
    """The seconds until the monotonic clock next shows a multiple of `period`."""
    early = period * EARLY_SHARE
    return period + early - (time.monotonic() + early) % period
