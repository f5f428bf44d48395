"""What a link's peer may cost: in memory, in frames and in time."""

import time

MAX_STREAMS = 5000
MAX_DATA_BYTES = 256 << 10
MAX_HEADER_BYTES = 4096
# HTTP/2's own default. A window grows from there while the reader keeps up.
FIRST_WINDOW = 65535
MAX_WINDOW = 4 << 20
WINDOW_BUDGET = 64 << 20
SPARE_FRAMES = 20_000
SPARE_FRAMES_PER_SECOND = 500
FRAMES_PER_TURN = 128

_FRAME_HEADER_BYTES = 9
_DATA = 0
# HEADERS, RST_STREAM, SETTINGS, PING, GOAWAY and WINDOW_UPDATE.
_CONTROL = frozenset((1, 3, 4, 6, 7, 8))


class Violation(Exception):
    """The peer has broken the protocol or a limit. The text completes "the peer"."""


class Budget:
    """What all the links of one peer share, so that a new link earns it nothing."""

    def __init__(self) -> None:
        self.window_bytes = WINDOW_BUDGET
        self._frames: float = SPARE_FRAMES
        self._counted_at = time.monotonic()

    def grow(self, window: int) -> int:
        """How much is added to a window. The less is left, the less one stream gets."""
        growth = max(0, min(window * 4, MAX_WINDOW, self.window_bytes // 16) - window)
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


class FrameScanner:
    """Looks at each frame's header before h2 does, which would buffer 16 MiB before it judged a frame."""

    def __init__(self, preface_bytes: int = 0) -> None:
        self._to_skip = preface_bytes
        self._header = b""

    def scan(self, data: memoryview) -> tuple[int, int]:
        """How many of these bytes to process in this turn of the event loop, and how many frames begin."""
        position = frames = 0
        while True:
            skipped = min(self._to_skip, len(data) - position)
            position, self._to_skip = position + skipped, self._to_skip - skipped
            if position == len(data) or frames == FRAMES_PER_TURN:
                return position, frames
            piece = data[position : position + _FRAME_HEADER_BYTES - len(self._header)]
            position, self._header = position + len(piece), self._header + piece
            if len(self._header) == _FRAME_HEADER_BYTES:
                length, kind = int.from_bytes(self._header[:3]), self._header[3]
                if kind != _DATA and kind not in _CONTROL:
                    raise Violation(f"sent a frame of type {kind}, which links do not use")
                if length > (MAX_DATA_BYTES if kind == _DATA else MAX_HEADER_BYTES):
                    raise Violation(f"sent a frame of type {kind} with {length} bytes")
                self._to_skip, self._header, frames = length, b"", frames + 1
