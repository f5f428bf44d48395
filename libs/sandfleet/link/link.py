"""One HTTP/2 connection between a connector and a connector-server: what its two ends have in common."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, cast

from h2 import events
from h2.errors import ErrorCodes
from h2.exceptions import H2Error, StreamClosedError

from sandfleet.link.framing import Connection
from sandfleet.link.limits import (
    FIRST_WINDOW,
    MAX_DATA_BYTES,
    MAX_STREAMS,
    Budget,
    Violation,
)
from sandfleet.link.refusals import printable
from sandfleet.link.stream import Stream
from sandfleet.link.targets import API_SERVER

REASON_HEADER = b"sandfleet-reason"
# A ping with this body asks for no new streams. After a GOAWAY, h2 would carry the open ones no further.
DRAINING = b"draining"
# Silence is counted in ticks, so that a stall of this process is not taken for the peer's.
TICK_SECONDS = 1.0
PING_TICKS = 2
QUIET_TICKS = 4
DEAD_TICKS = 10
CLOSE_SECONDS = 5
# Only streams have windows that matter. The link's own is kept wide open.
_LINK_WINDOW = 1 << 30
_WRITE_BUFFER_BYTES = 2 * MAX_DATA_BYTES
# While the link is congested, each stream still gets one read of this size, which passes a small request.
_CONGESTED_READ_BYTES = 4096
_MAX_UNSENT_BYTES = 2 * MAX_STREAMS * _CONGESTED_READ_BYTES
# Each read is parsed before the next begins, so all links share this.
_READ_BUFFER = memoryview(bytearray(2 * MAX_DATA_BYTES))


class Link(asyncio.BufferedProtocol, ABC):
    """`changed` is called when the link becomes ready, when the peer begins to drain, and when it closes."""

    def __init__(self, budget: Budget, changed: Callable[[], object], *, opens_streams: bool) -> None:
        self.budget = budget
        self.streams: dict[int, Stream] = {}
        self.is_ready = False
        self.peer_drains = False
        self.closed: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """Says why."""
        self.count_sent: Callable[[int], object] = lambda _: None
        self.count_received: Callable[[int], object] = lambda _: None
        self._changed = changed
        self._h2 = Connection(opens_streams)
        self._transport: asyncio.Transport | None = None
        self._to_credit = 0
        self._is_congested = False
        self._held: dict[int, Stream] = {}
        """Those that have had their read while the link is congested."""
        self._has_settings = False
        self._is_leaving = False
        self._ticks = 0
        self._silent_ticks = 0

    @property
    def is_quiet(self) -> bool:
        """Whether a ping is overdue, so that the link may be cut."""
        return self._silent_ticks >= QUIET_TICKS

    @property
    def holds_up_drain(self) -> bool:
        """Clients keep their other connections to the API server open for ever, and can replace them."""
        return any(stream.target != API_SERVER for stream in self.streams.values())

    def drain(self) -> None:
        """Asks the peer to use or make other links."""
        self._send(self._h2.ping, DRAINING)

    async def close(self) -> None:
        """The peer hangs up once it has read everything, so that no stream loses its last bytes."""
        self._send(self._h2.close_connection)
        self._is_leaving = True
        try:
            await asyncio.wait([self.closed], timeout=CLOSE_SECONDS)
        finally:
            self.abort("this end has closed it")

    def abort(self, why: str) -> None:
        if self.closed.done():
            return
        self.closed.set_result("this end has closed it" if self._is_leaving else printable(why))
        transport, self._transport, self.is_ready = self._transport, None, False
        if transport:
            transport.abort()
        for stream in list(self.streams.values()):
            stream.receive_reset()
        self._changed()

    def room_for(self, stream: Stream) -> int:
        known = None if stream.id in self._held else self._h2.streams.get(stream.id)
        most = _CONGESTED_READ_BYTES if self._is_congested else self._h2.max_outbound_frame_size
        return max(0, min(known.outbound_flow_control_window, most, MAX_DATA_BYTES)) if known else 0

    def send_data(self, stream: Stream, data: memoryview) -> bool:
        """Whether the stream may read on. If not, it is resumed later."""
        self._send(self._h2.send_data, stream.id, data)
        self.count_sent(len(data))
        if self._is_congested:
            self._held[stream.id] = stream
        return self.room_for(stream) > 0

    def send_end(self, stream: Stream) -> None:
        self._send(self._h2.end_stream, stream.id)

    def send_window(self, stream: Stream, increment: int) -> None:
        self._send_if_open(stream, self._h2.increment_flow_control_window, increment, stream.id)

    def send_reset(self, stream: Stream) -> None:
        self._send_if_open(stream, self._h2.reset_stream, stream.id, ErrorCodes.CONNECT_ERROR)

    def forget(self, stream: Stream) -> None:
        del self.streams[stream.id]
        self._held.pop(stream.id, None)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(_WRITE_BUFFER_BYTES)
        self._h2.increment_flow_control_window(_LINK_WINDOW)
        self._tick()

    def get_buffer(self, sizehint: int) -> memoryview:
        return _READ_BUFFER

    def buffer_updated(self, nbytes: int) -> None:
        self._silent_ticks = 0
        if self._transport and not self._is_leaving:
            is_paused = bool(self._h2.reader.unread)
            self._h2.reader.add_data(_READ_BUFFER[:nbytes])
            if not is_paused:
                self._process(is_paused)

    def pause_writing(self) -> None:
        self._is_congested = True

    def resume_writing(self) -> None:
        self._is_congested = False
        held, self._held = self._held, {}
        for stream in reversed(held.values()):  # The first has had the largest read.
            stream.resume()

    def connection_lost(self, exc: Exception | None) -> None:
        self.abort(f"the connection broke: {exc}" if exc and str(exc) else "the peer has hung up")

    @abstractmethod
    def _handle_headers(self, event: events.RequestReceived | events.ResponseReceived) -> None: ...

    def _process(self, is_paused: bool) -> None:
        """A few frames in each turn of the event loop, so that a flood of them delays no other link."""
        if not (transport := self._transport):
            return
        if not self._is_leaving:
            try:
                useful = sum(map(self._handle, self._h2.receive_data(b"")))
                self.budget.spend_frames(self._h2.reader.frames - useful, time.monotonic())
            except Violation as error:
                self.abort(f"the peer {error}")
            except H2Error as error:
                self.abort(f"the peer broke HTTP/2: {error}")
            self._flush()
        if not self._transport or transport.is_closing():
            return
        if self._h2.reader.unread and not self._is_leaving:
            asyncio.get_running_loop().call_soon(self._process, True)
            if not is_paused:
                transport.pause_reading()
        elif is_paused:
            transport.resume_reading()

    def _handle(self, event: events.Event) -> bool:
        """Whether a stream had a use for it."""
        stream = self.streams.get(getattr(event, "stream_id", 0))
        match event:
            case events.DataReceived(data=data, flow_controlled_length=length):
                self._credit_link(length)
                if stream and data:
                    self.count_received(len(data))
                    stream.receive_data(data, length)
                    return True
            case events.WindowUpdated(delta=delta) if stream:
                stream.resume()
                return (delta or 0) >= FIRST_WINDOW // 4
            case events.StreamEnded() if stream:
                stream.receive_end()
                return True
            case events.StreamReset() if stream:
                stream.receive_reset()
                return True
            case events.RequestReceived() | events.ResponseReceived():
                self._handle_headers(event)
                return True
            case events.PingReceived(ping_data=body):
                # A peer's first ping follows its settings and its window.
                before = self.is_ready, self.peer_drains
                self.is_ready = self._has_settings and not self.closed.done()
                self.peer_drains |= body == DRAINING
                if before != (self.is_ready, self.peer_drains):
                    self._changed()
            case events.RemoteSettingsChanged():
                if self._has_settings:
                    raise Violation("changed its settings")
                self._has_settings = True
            case events.ConnectionTerminated():
                self.abort("the peer has closed it")
        return False

    def _credit_link(self, length: int) -> None:
        self._to_credit += length
        if self._to_credit > _LINK_WINDOW // 4:
            increment, self._to_credit = self._to_credit, 0
            self._send(self._h2.increment_flow_control_window, increment)

    def _send_if_open(self, stream: Stream, frame: Callable[..., None], *arguments: Any) -> None:
        """h2 has seen a whole batch of frames before their events are handled, so it may be ahead."""
        if (known := self._h2.streams.get(stream.id)) and known.open:
            self._send(frame, *arguments)

    def _send(self, frame: Callable[..., None], *arguments: Any) -> None:
        if self._transport and not self._is_leaving:
            try:
                frame(*arguments)
            except StreamClosedError:
                pass
            except H2Error as error:
                self.abort(f"the peer takes no more: {error}")
            self._flush()

    def _flush(self) -> None:
        if (data := self._h2.take_outgoing()) and self._transport and not self._transport.is_closing():
            self._transport.write(data)

    def _tick(self) -> None:
        if not self._transport:
            return
        if self._silent_ticks >= DEAD_TICKS or (self._ticks >= DEAD_TICKS and not self.is_ready):
            self.abort(f"the peer has been silent for {DEAD_TICKS * TICK_SECONDS:g} s")
            return
        if self._transport.get_write_buffer_size() > _MAX_UNSENT_BYTES:
            self.abort("the peer does not read")
            return
        if self._ticks % PING_TICKS == 0:
            self._send(self._h2.ping, bytes(8))
            for stream in list(self.streams.values()):
                stream.check()
        self._ticks, self._silent_ticks = self._ticks + 1, self._silent_ticks + 1
        asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick)
