"""Moves bulk bytes between streams. Between plain sockets they stay in the kernel."""

import asyncio
import fcntl
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sandfleet.firewall.proxy.streams import READ_BYTES, Stream, TcpStream

PIPE_BYTES = 2**20
# A node limits the pipe memory of each user, across its Pods. Bytes that find no free pipe are copied.
MAX_PIPES = 4
MAX_FRAMING_BYTES = 2**16

_CHUNK_SIZE = re.compile(rb"([0-9A-Fa-f]{1,16})[^\r\n]*+\r\n")
_TRAILERS = re.compile(rb"(?:[^\r\n]++\r\n)*+\r\n")

_busy_pipes = 0


async def tunnel(client: Stream, server: Stream) -> None:
    """Relay both ways, until both have ended or one fails."""

    async def forward(source: Stream, sink: Stream) -> None:
        await relay(source, sink)
        await sink.send_end()

    try:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(forward(client, server))
            tasks.create_task(forward(server, client))
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def relay(source: Stream, sink: Stream, length: int | None = None) -> None:
    """Move exactly `length` bytes, or else all."""
    left, is_bulk = (sys.maxsize, False) if length is None else (length, length > READ_BYTES)
    while left:
        moved = None
        if is_bulk and isinstance(source, TcpStream) and isinstance(sink, TcpStream) and not source.unread:
            moved = await _splice(source, sink, left)
        if not moved:
            data = await source.receive(min(left, READ_BYTES))
            if not data:
                if length is None:
                    return
                raise ConnectionError("the body ended early")
            await sink.send(data)
            moved, is_bulk = len(data), len(data) >= READ_BYTES // 4
            del data  # Or else an idle connection would hold it.
        left -= moved


async def relay_chunks(source: Stream, sink: Stream) -> None:
    """Move a chunked body as it is. It only finds the end, so it is for responses, and never for requests."""
    data = b""
    while len(data) < MAX_FRAMING_BYTES and (more := await source.receive()):
        data, end = data + more, 0
        while line := _CHUNK_SIZE.match(data, end):
            if size := int(line[1], 16):
                end = min(line.end() + size + len(b"\r\n"), sys.maxsize)
            elif trailers := _TRAILERS.match(data, line.end()):
                source.unread = data[trailers.end() :] + source.unread
                await sink.send(data[: trailers.end()])
                return
            else:
                break
        await sink.send(data[:end])
        await relay(source, sink, max(end - len(data), 0))
        data = data[end:]
    raise ConnectionError("the body ended early, or is not in chunks")


async def _splice(source: TcpStream, sink: TcpStream, limit: int) -> int:
    """Move bytes until the source ends or pauses, and say how many."""
    moved = 0
    with _pipe() as pipe:
        while pipe and moved < limit:
            try:
                held = _move(source.socket.fileno(), pipe[1], min(limit - moved, PIPE_BYTES))
            except BlockingIOError:
                try:
                    async with asyncio.timeout(0.1):
                        await source.readable()
                    continue
                except TimeoutError:
                    break
            if not held:
                break
            moved += held
            while held:
                try:
                    held -= _move(pipe[0], sink.socket.fileno(), held)
                except BlockingIOError:
                    await sink.writable()
            await asyncio.sleep(0)
    return moved


def _move(source: int, sink: int, count: int) -> int:
    return os.splice(source, sink, count, flags=os.SPLICE_F_NONBLOCK)


@contextmanager
def _pipe() -> Iterator[tuple[int, int] | None]:
    global _busy_pipes
    if _busy_pipes == MAX_PIPES:
        yield None
        return
    reader, writer = os.pipe()
    _busy_pipes += 1
    try:
        with suppress(OSError):
            fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
        # Over its limit, a user gets pipes so small that copying is faster.
        yield (reader, writer) if fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ) >= 2**16 else None
    finally:
        _busy_pipes -= 1
        os.close(reader)
        os.close(writer)
