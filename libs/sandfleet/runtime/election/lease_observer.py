"""Tells when another process's lease has run out."""

import time


class LeaseObserver:
    """Times a lease on this process's clock, from its last seen change, so that clocks need not agree."""

    def __init__(self) -> None:
        self._state: object = None
        self._changed_at = 0.0

    def has_expired(self, state: object, seconds: float, *, read_at: float | None = None) -> bool:
        """`state` is anything that each renewal changes. `read_at` is monotonic, and by default now."""
        if state != self._state:
            self._state, self._changed_at = state, time.monotonic()
        return (read_at or time.monotonic()) - self._changed_at > seconds
