"""nats-py's client, made to survive whatever a server passes on, and given short cuts for the usual cases.

NATS stores any bytes as a subject or a header. nats-py stops reading at the first that it cannot parse, and
a work queue would deliver that message again after each reconnect, so one publish could halt every claimer.

This is the only module that touches nats-py's private parts. It has no hook between the socket and a parsed
message, and its read loop ends on such an error without calling any callback or dropping the connection.
tests/unit/test_nats_internals.py fails when nats-py changes one of these parts.
"""

import asyncio
import logging
import re
from collections.abc import Callable
from typing import Any

from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription
from nats.protocol import parser

# Its own patterns split at \v and \f too, which the server takes as part of a subject.
_WORD, _GAP = rb"([^ \t\r\n]+)", rb"[ \t]+"
_ADDRESSES = _GAP + _WORD + _GAP + _WORD + _GAP + rb"(" + _WORD + _GAP + rb")?"
parser.MSG_RE = re.compile(rb"\AMSG" + _ADDRESSES + rb"(\d+)\r\n")
parser.HMSG_RE = re.compile(rb"\AHMSG" + _ADDRESSES + rb"(\d+)" + _GAP + rb"(\d+)\r\n")
_ORDINARY_MESSAGE = re.compile(rb"(H)?MSG ([!-~]+) (\d+) +(?:([!-~]+) )?(?(1)(\d+) )(\d+)\r\n")
_is_word, _is_header_name = re.compile(r"[!-~]+").fullmatch, re.compile(r"[A-Za-z-]+").fullmatch
QUICK_BACKLOG_BYTES = 256 << 10
# As on most messages of a stream.
_ONE_HEADER = re.compile(rb"NATS/1\.0\r\n([\w-]+): ([\w.-]+)\r\n\r\n")

# It starts TLS without telling its protocol, for which asyncio would warn as each connection ends.
logging.getLogger("asyncio").addFilter(lambda record: "true from eof_received()" not in str(record.msg))


class _QuickParser(parser.Parser):
    """Takes the whole, ordinary messages that a read begins with, without copying them into a buffer."""

    async def parse(self, data: bytes = b"") -> None:
        at = 0
        if not self.buf and self.state == parser.AWAITING_CONTROL_LINE:
            while line := _ORDINARY_MESSAGE.match(data, at):
                _, subject, sid, reply, header_size, size = line.groups(b"")
                start = line.end()
                body_at, end = start + int(header_size or 0), start + int(size)
                if end + 2 > len(data):
                    break
                at = end + 2
                await self.nc._process_msg(int(sid), subject, reply, data[body_at:end], data[start:body_at])
        if at < len(data):
            await super().parse(data[at:])


class TolerantClient(Client):
    """Replaces bytes that are not UTF-8 in subjects, and drops headers that cannot be read."""

    def __init__(self) -> None:
        super().__init__()
        self._listeners: dict[int, Callable[[Msg], None]] = {}
        self._ps = _QuickParser(self)

    def publish_at_once(self, subject: str, body: bytes, reply: str, headers: dict[str, str] | None) -> bool:
        """`publish` without its waits. False if that is needed, for anything unusual or a long backlog."""
        flushes, flusher = self._flush_queue, self._flusher_task
        if self._status != self.CONNECTED or flushes is None or flusher is None or flusher.done():
            return False
        if self._pending_data_size + len(body) > QUICK_BACKLOG_BYTES:
            return False
        if not _is_word(subject) or (reply and not _is_word(reply)):
            return False
        if headers is None:
            command = f"PUB {subject} {reply} {len(body)}\r\n"
        else:
            block = "NATS/1.0\r\n"
            for name, value in headers.items():
                if not (_is_header_name(name) and _is_word(value)):
                    return False
                block += f"{name}: {value}\r\n"
            command = f"HPUB {subject} {reply} {len(block) + 2} {len(block) + 2 + len(body)}\r\n{block}\r\n"
        self._pending.append(wire := b"".join((command.encode(), body, b"\r\n")))
        self._pending_data_size += len(wire)
        if flushes.empty():
            flushes.put_nowait(asyncio.Future())
        return True

    async def listen(self, subject: str, receive: Callable[[Msg], None], queue: str = "") -> Subscription:
        """Its messages go to `receive` as they are read, with no queue and no task between."""
        number = self._sid + 1  # `subscribe` takes it before its first wait.
        self._listeners[number] = receive
        try:
            return await self.subscribe(subject, queue)
        except BaseException:
            self._listeners.pop(number, None)
            raise

    def _remove_sub(self, sid: int, max_msgs: int = 0) -> None:
        self._listeners.pop(sid, None)
        super()._remove_sub(sid, max_msgs)

    async def _process_msg(self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: bytes) -> None:
        if (receive := self._listeners.get(sid)) is None:
            return await super()._process_msg(sid, subject, reply, data, headers)
        if headers and (only := _ONE_HEADER.fullmatch(headers)):
            parsed: dict[str, str] | None = {only[1].decode(): only[2].decode()}
        else:
            parsed = await self._process_headers(headers) if headers else None
        try:
            receive(Msg(self, subject.decode(errors="replace"), reply.decode(errors="replace"), data, parsed))
        except Exception as error:  # It would end the read loop.
            await self._error_cb(error)

    @property
    def server_info(self) -> dict[str, Any]:
        """The server's greeting, of which nats-py shows only the version and the largest payload."""
        return self._server_info

    def _build_message(self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: Any) -> Msg:
        message: Msg = super()._build_message(sid, _as_utf8(subject), _as_utf8(reply), data, headers)
        return message

    async def _process_headers(self, headers: Any) -> dict[str, str] | None:
        try:
            return await super()._process_headers(headers)
        except (ValueError, IndexError):
            return None


def _as_utf8(text: bytes) -> bytes:
    return text if text.isascii() else text.decode(errors="replace").encode()
