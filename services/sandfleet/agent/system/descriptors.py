"""Unbuffered asyncio access to a pipe or terminal, so that the kernel holds back the faster side."""

import asyncio
import errno
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Self

CHUNK_BYTES = 32 * 2**10


class Descriptor:
    """For one reader or one writer at a time. Closing it wakes whoever waits."""

    def __init__(self, number: int) -> None:
        self._number = number
        self._ready = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self.closed = False

    @classmethod
    def pipe(cls) -> tuple[Self, Self]:
        reading, writing = os.pipe()
        return cls(reading), cls(writing)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def fileno(self) -> int:
        return self._number

    def read_now(self, limit: int = CHUNK_BYTES) -> bytes | None:
        """None if there is nothing yet, and empty at the end."""
        if self.closed:
            return b""
        os.set_blocking(self._number, False)  # Not sooner, because a child's end must stay blocking.
        try:
            return os.read(self._number, limit)
        except BlockingIOError:
            return None
        except OSError as error:
            if error.errno == errno.EIO:  # How a terminal ends.
                return b""
            raise

    async def read(self, limit: int = CHUNK_BYTES) -> bytes:
        while True:
            await self.wait_readable()
            if (chunk := self.read_now(limit)) is not None:
                return chunk

    async def wait_readable(self) -> None:
        if not self.closed:
            self._loop.add_reader(self._number, self._ready.set)
            await self._wait()

    async def write(self, data: bytes, on_written: Callable[[int], None] = lambda _: None) -> None:
        """`on_written` is told of each part, since a write that is cancelled may be partly done."""
        rest = memoryview(data)
        while rest:
            if self.closed:
                raise BrokenPipeError(errno.EPIPE, "closed")
            os.set_blocking(self._number, False)
            with suppress(BlockingIOError):
                on_written(size := os.write(self._number, rest))
                rest = rest[size:]
            if rest:
                self._loop.add_writer(self._number, self._ready.set)
                await self._wait()

    def wake(self) -> None:
        self._ready.set()

    def discard_to_end(self) -> None:
        """Closing at once would kill, with SIGPIPE, whatever still writes to it."""

        def discard() -> None:
            if self.read_now() == b"":
                self.close()

        if not self.closed:
            self._loop.add_reader(self._number, discard)

    def close(self) -> None:
        if not self.closed:
            self._unwatch()
            self.closed = True
            os.close(self._number)
            self.wake()

    async def _wait(self) -> None:
        self._ready.clear()
        try:
            await self._ready.wait()
        finally:
            self._unwatch()

    def _unwatch(self) -> None:
        if not self.closed:  # The number may be another file's by now.
            self._loop.remove_reader(self._number)
            self._loop.remove_writer(self._number)
