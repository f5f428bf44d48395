"""The TCP connections at the two ends of a stream."""

import asyncio
import contextlib
import socket
import struct

# A peer that has vanished is noticed after about 30 s.
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}
_NO_LINGER = struct.pack("ii", 1, 0)
FLUSH_SECONDS = 5


def keep_freed_memory() -> None:
    """glibc would give the memory of each large frame back to the kernel, and fault it in for the next.

    Once it has freed a block of some size, it keeps twice as much.
    """
    bytes(8 << 20)


def tune(connection: socket.socket) -> None:
    connection.setblocking(False)
    if connection.family != socket.AF_UNIX:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def reset_on_close(transport: asyncio.Transport, resets: bool = True) -> None:
    """While this is set, even the death of the process cannot pass for the end of the data."""
    with contextlib.suppress(OSError):
        linger = _NO_LINGER if resets else bytes(len(_NO_LINGER))
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)


def end_writing(transport: asyncio.Transport) -> None:
    if not transport.is_closing():
        try:
            transport.write_eof()
        except OSError:
            transport.abort()


def finish(transport: asyncio.Transport) -> None:
    """Closes in order, once both directions have ended."""
    if not transport.is_closing():
        reset_on_close(transport, False)
        transport.close()


def reset(transport: asyncio.Transport) -> None:
    """What has come before the reset still gets a moment to go out. Needs `reset_on_close`."""
    if not transport.is_closing():
        if transport.get_write_buffer_size():
            asyncio.get_running_loop().call_later(FLUSH_SECONDS, transport.abort)
        transport.close()


def has_failed(transport: asyncio.Transport) -> bool:
    """For a connection that is not being read, whose reset the event loop would never see."""
    if transport.is_closing():
        return False
    return bool(transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))
