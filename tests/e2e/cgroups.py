"""A child of the caller's cgroup in each hierarchy, so that the caller's limits hold for the node too."""

import contextlib
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

from sandfleet.devstack.errors import StackError

ROOT = Path("/sys/fs/cgroup")
REMOVAL_SECONDS = 30
# By default the whole node would count as one process against its neighbours. This is eight.
CPU_SHARES = 8 * 1024


@dataclass(frozen=True)
class Hierarchy:
    mount_point: Path
    kind: str
    options: str
    current: Path


def hierarchies():
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    memberships = [line.split(":", 2)[1:] for line in lines]
    found = {}  # By mount point, since one mount may cover another.
    for line in Path("/proc/self/mounts").read_text().splitlines():
        _, point, kind, options, *_ = line.split()
        if kind in ("cgroup", "cgroup2") and Path(point).parent == ROOT:
            for controllers, path in memberships:
                if controllers.split(",")[0] in options.split(",") if kind == "cgroup" else not controllers:
                    found[point] = Hierarchy(Path(point), kind, controllers, Path(point + path))
    if not any("memory" in each.options.split(",") for each in found.values()):
        raise StackError(
            "the node needs cgroup v1. Under v2 alone, it would have to change the controllers of a cgroup "
            "that is not its own"
        )
    return list(found.values())


def create(folder):
    folder.mkdir()
    for name in ("cpuset.cpus", "cpuset.mems"):
        if (folder / name).exists() and (folder / "tasks").exists():
            (folder / name).write_text((folder.parent / name).read_text())
    if (folder / "cpu.shares").exists():
        (folder / "cpu.shares").write_text(str(CPU_SHARES))


def join(folders):
    for folder in folders:
        (folder / "cgroup.procs").write_text(str(os.getpid()))


def kill_pod(uid):
    """Each of its processes, without warning. It may be the hub's or the member's."""
    [pod] = [Path(folder) for folder, _, _ in os.walk(ROOT / "memory") if folder.endswith(f"/pod{uid}")]
    for pid in [pid for file in pod.glob("*/cgroup.procs") for pid in file.read_text().split()]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)


def remove(folder):
    """Waits for its processes, which have been killed, to be gone."""
    deadline = time.monotonic() + REMOVAL_SECONDS
    while folder.exists():
        try:
            for path, _, _ in os.walk(folder, topdown=False):
                Path(path).rmdir()
        except OSError as error:
            if time.monotonic() > deadline:
                raise StackError(f"cannot remove the cgroup {folder}: {error}") from None
            time.sleep(0.1)
