"""A snapshot's format: one zstd frame with a checksum, which holds `MAGIC` and then records.

A record is its kind, the length of its name, the name, and what its kind adds. A name is one step of a path,
so a folder's record is followed by those of its entries and then by `END`. At the top, each `TREE` is
followed by the folder or file that is its root, and a last `END` closes the snapshot.

It is not tar, which cannot say that a folder holds nothing else, and which Python writes too slowly.
"""

import os
import struct
import sys
from collections import namedtuple

from sandfleet.agent.snapshots.errors import Refusal, damaged

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAGIC = b"sandfleet-snapshot-1\n"

(
    END,
    TREE,
    FOLDER,  # Attributes. It holds only the entries that follow.
    PATCHED_FOLDER,  # Attributes. It also holds whatever else it does in a fresh sandbox.
    UNCHANGED_FOLDER,  # It only leads to changes.
    FILE,  # Attributes, then extents, each with its bytes. The last is empty, and at the file's size.
    SYMLINK,  # Attributes and a target.
    HARD_LINK,  # The path, within the tree, of an earlier entry.
    NODE,  # Attributes and a device's number. A FIFO or a device.
    KEPT,  # As in a fresh sandbox.
    DELETED,
) = range(11)

MAX_DEPTH = 2048
MAX_TEXT_BYTES = 2**20  # Of a link's target, or an extended attribute.
MAX_XATTR_BYTES = 4 * 2**20  # Of one entry.
CHUNK_BYTES = 256 * 2**10
WINDOW_LOG = 19

_HEAD = struct.Struct("<BH")
_ATTRIBUTES = struct.Struct("<IIIqIqIH")
_LENGTH = struct.Struct("<I")
_PAIR = struct.Struct("<QQ")
_NANOSECONDS = 10**9

# `typing.NamedTuple` would be slower to import than a small snapshot is to take.
Attributes = namedtuple("Attributes", ("mode", "uid", "gid", "times", "xattrs"))


class Writer:
    def __init__(self, output: int) -> None:
        self._output = output
        parameter = zstd.CompressionParameter
        self._compressor = zstd.ZstdCompressor(
            options={
                parameter.compression_level: 1,
                parameter.window_log: WINDOW_LOG,
                parameter.checksum_flag: 1,
                # Threads compress while this one reads.
                parameter.nb_workers: min(2, parameter.nb_workers.bounds()[1]),
                parameter.job_size: min(2**20, parameter.job_size.bounds()[1]),
            }
        )
        self._pending = bytearray(MAGIC)

    def record(self, kind: int, name: str = "") -> None:
        encoded = os.fsencode(name)
        self.data(_HEAD.pack(kind, len(encoded)) + encoded)

    def attributes(self, status: os.stat_result, xattrs: dict[str, bytes]) -> None:
        times = (*divmod(status.st_atime_ns, _NANOSECONDS), *divmod(status.st_mtime_ns, _NANOSECONDS))
        self._pending += _ATTRIBUTES.pack(status.st_mode, status.st_uid, status.st_gid, *times, len(xattrs))
        for name, value in xattrs.items():
            self.text(name)
            self._pending += _LENGTH.pack(len(value)) + value

    def text(self, text: str) -> None:
        encoded = os.fsencode(text)
        self._pending += _LENGTH.pack(len(encoded)) + encoded

    def pair(self, first: int, second: int) -> None:
        self._pending += _PAIR.pack(first, second)

    def data(self, data: bytes) -> None:
        self._pending += data
        if len(self._pending) >= CHUNK_BYTES:
            self._send(self._compressor.compress(self._pending))
            self._pending.clear()

    def finish(self) -> None:
        self.record(END)
        self._send(self._compressor.compress(self._pending, zstd.ZstdCompressor.FLUSH_FRAME))

    def _send(self, data: bytes) -> None:
        try:
            while data:
                data = data[os.write(self._output, data) :]
        except BrokenPipeError:
            raise Refusal("the snapshot's reader has gone") from None


class Reader:
    """It trusts nothing, and holds a bounded amount whatever the stream says."""

    def __init__(self, source: int) -> None:
        self._source = source
        self._decompressor = zstd.ZstdDecompressor(
            options={zstd.DecompressionParameter.window_log_max: WINDOW_LOG + 4}
        )
        self._chunk = memoryview(b"")
        if self._take(len(MAGIC)) != MAGIC:
            raise Refusal("this is no snapshot, or one in a format that this agent does not know")

    def record(self) -> tuple[int, str]:
        kind, length = _HEAD.unpack(self._take(_HEAD.size))
        return kind, _decoded(self._take(length))

    def attributes(self) -> Attributes:
        mode, uid, gid, *times, count = _ATTRIBUTES.unpack(self._take(_ATTRIBUTES.size))
        xattrs, size = {}, 0
        for _ in range(count):
            name = self.text()
            xattrs[name] = self._sized()
            if (size := size + len(name) + len(xattrs[name])) > MAX_XATTR_BYTES:
                raise damaged(f"an entry has over {MAX_XATTR_BYTES} bytes of extended attributes")
        accessed, modified = times[0] * _NANOSECONDS + times[1], times[2] * _NANOSECONDS + times[3]
        return Attributes(mode, uid, gid, (accessed, modified), xattrs)

    def text(self) -> str:
        return _decoded(self._sized())

    def pair(self) -> tuple[int, int]:
        first, second = _PAIR.unpack(self._take(_PAIR.size))
        return first, second

    def data(self, limit: int) -> memoryview:
        """At least one byte."""
        if not self._chunk and not self._fill():
            raise damaged("it ends within a record")
        data, self._chunk = self._chunk[:limit], self._chunk[limit:]
        return data

    def finish(self) -> None:
        """The checksum is known to be right only after this."""
        if self._chunk or self._fill() or self._decompressor.unused_data or os.read(self._source, 1):
            raise damaged("it goes on after its end")

    def _sized(self) -> bytes:
        (length,) = _LENGTH.unpack(self._take(_LENGTH.size))
        if length > MAX_TEXT_BYTES:
            raise damaged(f"a link's target or an extended attribute has over {MAX_TEXT_BYTES} bytes")
        return self._take(length)

    def _take(self, size: int) -> bytes:
        taken = b""
        while len(taken) < size:
            taken += self.data(size - len(taken))
        return taken

    def _fill(self) -> bool:
        while not self._decompressor.eof:
            packed = b""
            if self._decompressor.needs_input and not (packed := os.read(self._source, CHUNK_BYTES)):
                raise damaged("it is cut short")
            try:
                if chunk := self._decompressor.decompress(packed, CHUNK_BYTES):
                    self._chunk = memoryview(chunk)
                    return True
            except zstd.ZstdError as error:
                raise damaged(str(error)) from None
        return False


def _decoded(text: bytes) -> str:
    if b"\0" in text:
        raise damaged("a name holds a NUL character")
    return os.fsdecode(text)
