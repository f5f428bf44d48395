"""What a link's peer may cost: in memory, in frames and in time."""

import time

MAX_STREAMS = 5000
MAX_DATA_BYTES = 512 << 10
MAX_HEADER_BYTES = 4096
# HTTP/2's own default. A window grows from there while the reader keeps up.
FIRST_WINDOW = 65535
MAX_WINDOW = 4 << 20
WINDOW_BUDGET = 64 << 20
# A window grows no larger than what its stream has carried in this time. On a slow network, any more would
# only queue, in front of every other stream's data.
QUEUE_SECONDS = 0.5
SPARE_FRAMES = 20_000
SPARE_FRAMES_PER_SECOND = 500
FRAMES_PER_TURN = 128


class Violation(Exception):
    """The peer has broken the protocol or a limit. The text completes "the peer"."""


class Pace:
    """How much a stream has carried of late."""

    def __init__(self) -> None:
        self._since = -QUEUE_SECONDS
        self.recent_bytes = 0

    def count(self, size: int, now: float) -> None:
        if now - self._since >= QUEUE_SECONDS:
            self._since, self.recent_bytes = now, 0
        self.recent_bytes += size


class Budget:
    """What all the links of one peer share, so that a new link earns it nothing."""

    def __init__(self) -> None:
        self.window_bytes = WINDOW_BUDGET
        self._frames: float = SPARE_FRAMES
        self._counted_at = time.monotonic()

    def grow(self, window: int, wanted: int) -> int:
        """How much is added to a window. The less is left, the less one stream gets."""
        growth = max(0, min(wanted, MAX_WINDOW, self.window_bytes // 16) - window)
        self.window_bytes -= growth
        return growth

    def release(self, window: int) -> None:
        self.window_bytes += window - FIRST_WINDOW

    def credit_frames(self, count: int) -> None:
        self._frames += count

    def spend_frames(self, count: int, now: float) -> None:
        """On frames that no stream had a use for."""
        refill, self._counted_at = (now - self._counted_at) * SPARE_FRAMES_PER_SECOND, now
        self._frames = min(self._frames + refill, SPARE_FRAMES) - count
        if self._frames < 0:
            raise Violation("sent too many frames that carry nothing")
