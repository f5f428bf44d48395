"""h2's connection, with stricter limits on what comes in and fewer copies of what passes through."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.settings import SettingCodes, Settings
from hyperframe.exceptions import HyperframeError
from hyperframe.frame import DataFrame, Frame

from sandfleet.link.limits import FRAMES_PER_TURN, MAX_DATA_BYTES, MAX_HEADER_BYTES, MAX_STREAMS, Violation

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_HEADER_BYTES = 9
# DATA, HEADERS, RST_STREAM, SETTINGS, PING, GOAWAY and WINDOW_UPDATE.
_TYPES = frozenset((0, 1, 3, 4, 6, 7, 8))


class FrameReader:
    """Stands in for h2's own buffer, which would take 16 MiB before it judged a frame.

    A frame of data is handed on in the pieces in which it arrives, each as a frame of its own.
    """

    def __init__(self, preface: bytes) -> None:
        self.unread = memoryview(b"")
        """What was left after `FRAMES_PER_TURN` frames."""
        self.frames = 0
        """Of the last turn."""
        self._preface = preface
        self._partial = b""
        self._frame: Frame | None = None
        self._missing = 0

    def add_data(self, data: bytes | memoryview) -> None:
        if data:
            self.unread = memoryview(bytes(self.unread) + data if self.unread else data)

    def __iter__(self) -> Iterator[Frame]:
        """Raises `Violation`. Afterwards, nothing refers to the memory that `add_data` was given."""
        self.frames = 0
        try:
            while self.frames < FRAMES_PER_TURN and (frame := self._next()):
                self.frames += 1
                yield frame
        except HyperframeError as error:
            raise Violation(f"sent a frame that cannot be read: {error}") from None
        if not isinstance(self.unread.obj, bytes):
            self.unread = memoryview(bytes(self.unread))

    def _next(self) -> Frame | None:
        if self._preface:
            if (preface := self._take_whole(len(self._preface))) is None:
                return None
            if preface != self._preface:
                raise Violation("does not speak HTTP/2")
            self._preface = b""
        if not self._frame:
            if (header := self._take_whole(_HEADER_BYTES)) is None:
                return None
            self._frame, self._missing = _judged(header)
        frame = self._frame
        if not isinstance(frame, DataFrame):
            if (body := self._take_whole(self._missing)) is None:
                return None
            frame.parse_body(memoryview(body))
        elif len(self.unread) >= self._missing:
            frame.data = self._take(self._missing)
        elif self.unread:
            self._missing -= len(self.unread)
            return DataFrame(frame.stream_id, self._take(len(self.unread)))
        else:
            return None
        self._frame = None
        return frame

    def _take(self, size: int) -> bytes:
        taken, self.unread = self.unread[:size], self.unread[size:]
        return bytes(taken)

    def _take_whole(self, size: int) -> bytes | None:
        self._partial += self._take(size - len(self._partial))
        if len(self._partial) < size:
            return None
        whole, self._partial = self._partial, b""
        return whole


def _judged(header: bytes) -> tuple[Frame, int]:
    if (kind := header[3]) not in _TYPES:
        raise Violation(f"sent a frame of type {kind}, which links do not use")
    frame, length = Frame.parse_frame_header(memoryview(header))
    if length > (MAX_DATA_BYTES if isinstance(frame, DataFrame) else MAX_HEADER_BYTES):
        raise Violation(f"sent a frame of type {kind} with {length} bytes")
    if "PADDED" in frame.flags or (kind == 1 and "END_HEADERS" not in frame.flags):
        raise Violation("sent padding or continued headers, which links do not use")
    return frame, length


class Connection(H2Connection):
    """It replaces two parts that h2 does not promise to keep, so pyproject.toml allows one minor release.

    They are `incoming_buffer` and `_prepare_for_sending`.
    """

    MAX_CLOSED_STREAMS = 2 * MAX_STREAMS

    def __init__(self, opens_streams: bool) -> None:
        super().__init__(H2Configuration(client_side=opens_streams))
        ours = {
            SettingCodes.ENABLE_PUSH: 0,
            SettingCodes.MAX_CONCURRENT_STREAMS: 0 if opens_streams else MAX_STREAMS,
            SettingCodes.MAX_FRAME_SIZE: MAX_DATA_BYTES,
            SettingCodes.MAX_HEADER_LIST_SIZE: MAX_HEADER_BYTES,
        }
        # In force from the start, whether or not the peer acknowledges them.
        self.local_settings = Settings(opens_streams, ours)
        self.decoder.max_header_list_size = MAX_HEADER_BYTES
        self.reader = FrameReader(b"" if opens_streams else PREFACE)
        self.incoming_buffer = cast(Any, self.reader)
        self.initiate_connection()
        self._outgoing = [self.data_to_send()]

    def take_outgoing(self) -> bytes:
        outgoing, self._outgoing = self._outgoing, []
        return b"".join(outgoing)

    def _prepare_for_sending(self, frames: Sequence[Frame]) -> None:
        self._outgoing += [frame.serialize() for frame in frames]
