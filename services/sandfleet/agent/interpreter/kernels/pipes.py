"""A kernel that is reached through pipes: its stdout and stderr, and one for its reports, a line each."""

import codecs
import fcntl
import os
import selectors
import subprocess
from collections.abc import Iterator
from contextlib import suppress

from . import lines
from .bridge import POLL_SECONDS, STDIN, Output

PIPE_BYTES = 2**20  # No pipe holds more, so one read empties it.
FIRST_PRIVATE_DESCRIPTOR = 240  # Scripts take lower numbers for their own files.


def private(descriptor: int) -> int:
    moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, FIRST_PRIVATE_DESCRIPTOR)
    os.close(descriptor)
    return moved


class KernelEnded(SystemExit):
    """Unless it is caught, the bridge ends too."""


class Pipe:
    def __init__(self) -> None:
        self.reading, self.writing = map(private, os.pipe())

    def send(self, data: bytes) -> None:
        with open(self.writing, "wb", closefd=False) as file:
            file.write(data)


class KernelPipes:
    def __init__(self) -> None:
        self.stdout, self.stderr, self.reports = Pipe(), Pipe(), Pipe()
        self._selector = selectors.PollSelector()
        for pipe in (self.stdout, self.stderr, self.reports):
            os.set_blocking(pipe.reading, False)
            self._selector.register(pipe.reading, selectors.EVENT_READ)

    def discard_until_input(self, kernel: "subprocess.Popen[bytes]") -> None:
        self._selector.register(STDIN, selectors.EVENT_READ)
        while kernel.poll() is None:
            ready = self._selector.select(POLL_SECONDS)
            for pipe in (self.stdout, self.stderr, self.reports):
                _read(pipe)
            if any(key.fd == STDIN for key, _ in ready):
                self._selector.unregister(STDIN)
                return
        raise KernelEnded(f"A kernel has ended with code {kernel.returncode}")

    def read_reports(self, kernel: "subprocess.Popen[bytes]", output: Output | None) -> Iterator[bytes]:
        """Each comes after what was printed before it, which goes to `output`."""
        decoder = codecs.getincrementaldecoder("utf-8")
        streams = [("stdout", self.stdout, decoder("replace")), ("stderr", self.stderr, decoder("replace"))]
        pending = bytearray()
        while True:
            self._selector.select(POLL_SECONDS)
            code = kernel.poll()
            pending += (received := _read(self.reports))
            for name, pipe, text_of in streams:
                text = text_of.decode(_read(pipe))
                if output:
                    output.write(lines.line_for("stream", {"name": name, "text": text}) if text else b"")
            if b"\n" in received:
                *whole, pending = pending.split(b"\n")
                yield from map(bytes, whole)
            if code is not None:
                raise KernelEnded(f"A kernel has ended with code {code}")


def _read(pipe: Pipe) -> bytes:
    with suppress(BlockingIOError):
        return os.read(pipe.reading, PIPE_BYTES)
    return b""
