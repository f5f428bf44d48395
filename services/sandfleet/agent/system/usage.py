"""What the sandbox uses: its container's figures under cgroup v2, and otherwise the machine's."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Usage:
    cpus: float
    cpu_seconds: float  # Spent so far.
    memory_used: int
    memory_total: int
    memory_cache: int


def read_usage(cgroup: Path = CGROUP) -> Usage:
    machine = _machine_usage()
    try:
        return _cgroup_usage(cgroup, machine)
    except (OSError, KeyError):
        return machine


def _machine_usage() -> Usage:
    kibibytes = _table(Path("/proc/meminfo"))
    with Path("/proc/stat").open() as lines:
        user, nice, system, _idle, _waiting, hard, soft = map(int, lines.readline().split()[1:8])
    return Usage(
        cpus=os.cpu_count() or 1,
        cpu_seconds=(user + nice + system + hard + soft) / os.sysconf("SC_CLK_TCK"),
        memory_used=(kibibytes["MemTotal"] - kibibytes["MemAvailable"]) * 1024,
        memory_total=kibibytes["MemTotal"] * 1024,
        memory_cache=kibibytes["Cached"] * 1024,
    )


def _cgroup_usage(cgroup: Path, machine: Usage) -> Usage:
    quota, period = (cgroup / "cpu.max").read_text().split()
    limit = (cgroup / "memory.max").read_text().strip()
    cache = _table(cgroup / "memory.stat")["file"]
    return Usage(
        cpus=min(math.inf if quota == "max" else int(quota) / int(period), machine.cpus),
        cpu_seconds=_table(cgroup / "cpu.stat")["usage_usec"] / 1e6,
        memory_used=max(int((cgroup / "memory.current").read_text()) - cache, 0),
        memory_total=machine.memory_total if limit == "max" else int(limit),
        memory_cache=cache,
    )


def _table(path: Path) -> dict[str, int]:
    return {row[0].rstrip(":"): int(row[1]) for row in map(str.split, path.read_text().splitlines())}
