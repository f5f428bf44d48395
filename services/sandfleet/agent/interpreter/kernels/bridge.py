"""What every bridge shares. A bridge stands between the agent and one kernel, in the kernel's process group.

It speaks the kernel's protocol, so that results never pass through the agent whole. Its first line of input
is a `Start`. It writes `lines.END` when the kernel is ready, or an error's line if it never will be. Each
further line is a `Cell`, for which it writes that cell's lines and `lines.END`. `INTERRUPT` interrupts the
cell. It ends with its input or with the kernel.
"""

import json
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import NamedTuple, NoReturn, Protocol

from . import lines

INTERRUPT = signal.SIGUSR1
POLL_SECONDS = 0.2
KEEPALIVE_SECONDS = 20
STDIN = 0


class Start(NamedTuple):
    language: str
    argv: list[str]
    variables: dict[str, str]
    interrupts_by_message: bool


class Cell(NamedTuple):
    code: str
    variables: dict[str, str]
    """The claim's, which a warm kernel is too old to have been started with."""
    cell_variables: dict[str, str]


class Bridge(Protocol):
    def discard_until_input(self) -> None:
        """Threads and servers print between cells, and would stall if nobody read it."""

    def run(self, cell: Cell) -> None: ...

    def interrupt(self) -> None: ...


class Output:
    """A cell's lines, with a sign of life while there are none."""

    def __init__(self) -> None:
        self._written_at = time.monotonic()

    def write(self, data: bytes = b"") -> None:
        if data or time.monotonic() - self._written_at > KEEPALIVE_SECONDS:
            write(data or lines.KEEPALIVE)
            self._written_at = time.monotonic()


def write(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def refuse(reason: str) -> NoReturn:
    """For a sandbox that lacks something which the kernel needs."""
    write(lines.error_line("Refusal", reason))
    sys.exit(1)


def interrupt_group() -> None:
    os.killpg(0, signal.SIGINT)


def serve(start_kernel: Callable[[Start], Bridge]) -> None:
    signal.signal(signal.SIGINT, lambda *_: None)  # It goes to the group but is for the kernel.
    start = Start(**json.loads(sys.stdin.buffer.readline()))
    try:
        bridge = start_kernel(start)
    except OSError as error:
        refuse(f"the kernel for {start.language} cannot start: {error}")
    signal.signal(INTERRUPT, lambda *_: bridge.interrupt())
    while True:
        write(lines.END)
        bridge.discard_until_input()
        if not (request := sys.stdin.buffer.readline()):
            return
        bridge.run(Cell(**json.loads(request)))
