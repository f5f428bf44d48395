"""Commands' recent output, which readers take by offset.

An offset counts the bytes of all of a command's streams, in the order in which the agent read them. The bytes
lie in one file in memory, which needs no writable disk and leaves the agent's heap alone. The file is cut
into blocks, and a block holds records: a stream's number, a length, and that many bytes. So the heap has one
object for each block, however small the writes are.
"""

import asyncio
import ctypes
import os
import struct
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

STREAMS = ("stdout", "stderr", "pty")
BLOCK_BYTES = 32 * 2**10
COMMAND_BLOCKS = 256
SANDBOX_BLOCKS = 1024
LEAD_BLOCKS = 4  # How far a command may get ahead of its slowest reader.
_RECORD = struct.Struct(">BH")


@dataclass(slots=True)
class _Block:
    address: int  # In the file.
    start: int  # The offset of its first byte of output.
    end: int
    used: int = 0  # With the records' headers.


class OutputStore:
    """The blocks that a sandbox's commands share."""

    def __init__(
        self,
        block_bytes: int = BLOCK_BYTES,
        command_blocks: int = COMMAND_BLOCKS,
        sandbox_blocks: int = SANDBOX_BLOCKS,
    ) -> None:
        # Pythons that were built for an old libc, as conda's are, have no os.memfd_create.
        self.file: int = ctypes.CDLL(None).memfd_create(b"output", 0)
        os.set_inheritable(self.file, False)
        self.block_bytes = block_bytes
        self._command_blocks = command_blocks
        self._sandbox_blocks = sandbox_blocks
        self._free: list[int] = []
        self._holders: dict[Output, None] = {}  # Those that have ended are in the order of their ends.
        self.used_blocks = 0

    def take(self, output: "Output") -> int:
        """The address of a free block. What an attached reader has yet to read is never given away."""
        while len(output.blocks) >= self._command_blocks and output.can_drop:
            self.drop_oldest(output)
        while self.used_blocks >= self._sandbox_blocks and (victim := self._victim()):
            self.drop_oldest(victim)
        address = self._free.pop() if self._free else self.used_blocks * self.block_bytes
        self._holders[output] = None
        self.used_blocks += 1
        return address

    def drop_oldest(self, output: "Output") -> None:
        self._free.append(output.blocks.pop(0).address)
        self.used_blocks -= 1
        if not output.blocks:
            del self._holders[output]
        if not self.used_blocks:
            self._free.clear()
            os.ftruncate(self.file, 0)

    def note_end(self, output: "Output") -> None:
        if output in self._holders:
            self._holders[output] = self._holders.pop(output)

    def _victim(self) -> "Output | None":
        """Running and ended commands are each sure of half, so that neither kind can wipe out the other."""
        ended = [each for each in self._holders if each.has_ended]
        oldest = min((each for each in ended if each.can_drop), key=lambda e: not e.was_read, default=None)
        if oldest and 2 * sum(len(each.blocks) for each in ended) > self._sandbox_blocks:
            return oldest
        running = (each for each in self._holders if not each.has_ended and each.can_drop)
        return max(running, key=lambda each: len(each.blocks), default=oldest)


class Output:
    """One command's output, of which the bytes from `start` to `end` are kept."""

    def __init__(self, store: OutputStore) -> None:
        self.store = store
        self.blocks: list[_Block] = []
        self.end = 0
        self.has_ended = False
        self.was_read = False  # Whether a reader was attached at its end.
        self.grown = asyncio.Event()
        self.taken = asyncio.Event()
        self._readers: list[Reader] = []
        self._is_discarded = False

    @property
    def start(self) -> int:
        return self.blocks[0].start if self.blocks else self.end

    @property
    def can_drop(self) -> bool:
        return bool(self.blocks) and all(reader.offset >= self.blocks[0].end for reader in self._readers)

    @property
    def is_ahead(self) -> bool:
        """Whether the writer should wait for a reader."""
        if len(self.blocks) <= LEAD_BLOCKS:
            return False
        return any(reader.offset < self.blocks[-LEAD_BLOCKS].start for reader in self._readers)

    async def wait_for_readers(self) -> None:
        while self.is_ahead:
            self.taken.clear()
            await self.taken.wait()

    def append(self, stream: str, data: bytes) -> None:
        """After an OSError, `end` tells how much of it was kept."""
        store = self.store
        while data:
            if not self.blocks or self.blocks[-1].used + _RECORD.size >= store.block_bytes:
                address = store.take(self)
                self.blocks.append(_Block(address, self.end, self.end))
            block = self.blocks[-1]
            size = min(len(data), store.block_bytes - block.used - _RECORD.size)
            record = _RECORD.pack(STREAMS.index(stream), size) + data[:size]
            if os.pwrite(store.file, record, block.address + block.used) < len(record):
                raise OSError("there is no memory for the output")
            block.used += len(record)
            self.end = block.end = self.end + size
            data = data[size:]
            self.grown.set()

    def finish(self) -> None:
        self.has_ended, self.was_read = True, bool(self._readers)
        self.store.note_end(self)
        self.grown.set()

    def discard(self) -> None:
        """Frees its blocks, as soon as no reader needs them."""
        self._is_discarded = True
        while self.can_drop:
            self.store.drop_oldest(self)

    @contextmanager
    def attach(self, offset: int) -> Iterator["Reader"]:
        """A reader from `offset`, or from `start` if that is later. It loses nothing from there on."""
        reader = Reader(self, max(offset, self.start))
        self._readers.append(reader)
        try:
            yield reader
        finally:
            self._readers.remove(reader)
            self.taken.set()
            if self._is_discarded:
                self.discard()


class Reader:
    """A place in a command's output."""

    def __init__(self, output: Output, offset: int) -> None:
        self._output = output
        self.offset = offset
        # The last record that it looked at: its block, its place in that, and the offset of its first byte.
        self._mark: tuple[_Block | None, int, int] = (None, 0, 0)

    async def wait(self) -> None:
        """Until there is more to read, or never will be."""
        while self.offset == self._output.end and not self._output.has_ended:
            self._output.grown.clear()
            await self._output.grown.wait()

    def read(self) -> tuple[str, bytes]:
        """The next bytes that are of one stream, up to two blocks of them. Empty if there are none yet."""
        output, stream, piece = self._output, 0, bytearray()
        for number, data in self._records():
            if piece and (number != stream or len(piece) >= output.store.block_bytes):
                break
            stream = number
            piece += data
            self.offset += len(data)
        output.taken.set()
        return STREAMS[stream], bytes(piece)

    def _records(self) -> Iterator[tuple[int, bytes]]:
        output = self._output
        while self.offset < output.end:
            block = output.blocks[bisect_right(output.blocks, self.offset, key=lambda each: each.start) - 1]
            _, first, start = self._mark if self._mark[0] is block else (block, 0, block.start)
            content, place = os.pread(output.store.file, block.used - first, block.address + first), 0
            while place < len(content):
                self._mark = (block, first + place, start)
                number, size = _RECORD.unpack_from(content, place)
                place += _RECORD.size + size
                start += size
                if start > self.offset:
                    yield number, content[place - (start - self.offset) : place]
