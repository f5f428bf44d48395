"""The two ends of a link. The hub is HTTP/2's client, although it was dialled, so only it opens streams."""

import asyncio
import socket
import time
from collections.abc import Awaitable, Callable
from typing import Any

from h2 import events

from sandfleet.link.limits import MAX_STREAMS, Budget, Violation
from sandfleet.link.link import REASON_HEADER, TICK_SECONDS, Link
from sandfleet.link.refusals import BadRequest, Busy, ConnectorError, NoLink, printable, refusal
from sandfleet.link.stream import Stream

# What may still be on its way when a stream is reset.
_FRAMES_PER_STREAM = 16
_PATIENCE_TICKS = 2


class HubEnd(Link):
    def __init__(self, budget: Budget, changed: Callable[[], object]) -> None:
        super().__init__(budget, changed, opens_streams=True)
        self._answers: dict[int, asyncio.Future[ConnectorError | None]] = {}

    async def open(self, target: str) -> Stream:
        """Raises a `ConnectorError`. The caller must attach or abort the stream, and limit the wait."""
        if len(self.streams) >= min(MAX_STREAMS, self._h2.remote_settings.max_concurrent_streams):
            raise Busy(f"the link carries {len(self.streams)} streams already")
        if self._h2.highest_outbound_stream_id + 2 > self._h2.HIGHEST_ALLOWED_STREAM_ID:
            self.abort("it has used up its stream ids")
        if not self.is_ready or self._is_leaving:
            raise NoLink("the link has closed")
        stream = Stream(self, self._h2.get_next_available_stream_id(), target)
        self.streams[stream.id] = stream
        answer = self._answers[stream.id] = asyncio.get_running_loop().create_future()
        try:
            self.budget.credit_frames(_FRAMES_PER_STREAM)
            self._send(self._h2.send_headers, stream.id, [(":method", "CONNECT"), (":authority", target)])
            began = time.monotonic()
            while not answer.done():
                if stream.closed.done():
                    raise NoLink("the link has closed" if self.closed.done() else "the connector gave up")
                if self.is_quiet and time.monotonic() - began >= _PATIENCE_TICKS * TICK_SECONDS:
                    raise NoLink("the link does not answer")
                waits: list[asyncio.Future[Any]] = [answer, stream.closed]
                await asyncio.wait(waits, timeout=TICK_SECONDS / 4, return_when=asyncio.FIRST_COMPLETED)
            if error := answer.result():
                raise error
        except BaseException:
            stream.abort()
            raise
        finally:
            del self._answers[stream.id]
        return stream

    def _handle_headers(self, event: events.RequestReceived | events.ResponseReceived) -> None:
        if isinstance(event, events.RequestReceived):
            raise Violation("tried to open a stream")
        headers = dict(event.headers)
        if (answer := self._answers.get(event.stream_id)) and not answer.done():
            status = bytes(headers.get(b":status", b""))
            if len(status) != 3 or not status.isdigit():
                raise Violation("answered without a status")
            reason = bytes(headers.get(REASON_HEADER, b"the connector gave no reason"))
            answer.set_result(None if status == b"200" else refusal(int(status), reason))


class MemberEnd(Link):
    def __init__(
        self,
        budget: Budget,
        changed: Callable[[], object],
        connect: Callable[[str], Awaitable[socket.socket]],
    ) -> None:
        """`connect` opens a target, or raises a `ConnectorError`."""
        super().__init__(budget, changed, opens_streams=False)
        self._connect = connect
        self._serving: set[asyncio.Task[None]] = set()

    def _handle_headers(self, event: events.RequestReceived | events.ResponseReceived) -> None:
        headers = dict(event.headers)
        target = bytes(headers.get(b":authority", b"")).decode("ascii", "replace")
        stream = self.streams[event.stream_id] = Stream(self, event.stream_id, target)
        self.budget.credit_frames(_FRAMES_PER_STREAM)
        task = asyncio.create_task(self._serve(stream, headers.get(b":method") == b"CONNECT"))
        self._serving.add(task)
        task.add_done_callback(self._serving.discard)

    async def _serve(self, stream: Stream, is_connect: bool) -> None:
        try:
            if not is_connect:
                raise BadRequest("only CONNECT is served")
            connection = await self._connect(stream.target)
        except ConnectorError as error:
            answer = [(b":status", b"%d" % error.status), (REASON_HEADER, printable(str(error)).encode())]
            self._send_if_open(stream, self._h2.send_headers, stream.id, answer, True)
        else:
            self._send_if_open(stream, self._h2.send_headers, stream.id, [(b":status", b"200")])
            await stream.attach(connection)
        finally:
            stream.abort()
