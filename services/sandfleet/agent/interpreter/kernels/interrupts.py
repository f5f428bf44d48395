"""Interrupts a cell's processes, and spares the servers that earlier cells have left running."""

import os
import signal
from collections import defaultdict
from contextlib import suppress
from pathlib import Path


class CellProcesses:
    """It is made as the cell begins."""

    def __init__(self, kernel: int) -> None:
        self._kernel = kernel
        self._earlier = _processes()

    def interrupt(self) -> None:
        children = defaultdict(list)
        for pid in _processes() - self._earlier:
            with suppress(OSError):  # It has ended.
                _, parent, *_ = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
                children[int(parent)].append(pid)
        pending = [self._kernel]
        while pending:
            pending += children.pop(pid := pending.pop(), [])
            with suppress(OSError):
                os.kill(pid, signal.SIGINT)


def _processes() -> set[int]:
    return {int(entry.name) for entry in os.scandir("/proc") if entry.name.isdigit()}
