"""What the sandbox's own processes use, which is never the machine's figure."""

import os
import resource
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

PROC = Path("/proc")


class Footprint(NamedTuple):
    memory_bytes: int
    """Without cached files. It is at least the most that any one process has ever held."""
    cpu_seconds: float


def read_footprint() -> Footprint:
    """Of the container, if the agent is its process 1 or a child of that. Otherwise of the agent's tree."""
    children, ticks = defaultdict[int, list[int]](list), dict[int, int]()
    for pid in (int(name) for name in os.listdir(PROC) if name.isdecimal()):  # noqa: PTH208
        with suppress(OSError, ValueError, IndexError):  # It has ended.
            fields = (PROC / f"{pid}/stat").read_bytes().rpartition(b")")[2].split()
            ticks[pid] = sum(map(int, fields[11:15]))  # With those of the children that it has waited for.
            children[int(fields[1])].append(pid)
    tree = [1 if os.getppid() <= 1 else os.getpid()]
    for pid in tree:
        tree += children.pop(pid, ())
    held, largest = 0, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    for pid in tree:
        with suppress(OSError, ValueError, IndexError):
            lines = (line.split() for line in (PROC / f"{pid}/status").read_bytes().splitlines())
            sizes = {line[0]: int(line[1]) for line in lines if line[-1:] == [b"kB"] and line[0] != b"Name:"}
            held += sizes.get(b"RssAnon:", sizes.get(b"VmRSS:", 0))
            largest = max(largest, sizes.get(b"VmHWM:", 0))
    spent = sum(ticks.get(pid, 0) for pid in tree) / os.sysconf("SC_CLK_TCK")
    return Footprint(max(held, largest) * 1024, spent)
