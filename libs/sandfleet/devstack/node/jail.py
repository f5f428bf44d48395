"""The file system that bubblewrap builds for a container: the machine's, read-only, and mounts on top."""

import os
import sys
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from sandfleet.devstack.node.volumes import Mount, locate

ROOT = Path("/")
TMP = Path("/tmp")
REPLACED = (Path("/dev"), Path("/proc"), TMP)
MAX_ENTRIES_BESIDE_A_MOUNT = 1000  # Each takes three of bubblewrap's 9,000 arguments.


def file_system(*, hidden: Path, own: Sequence[Mount], volumes: Sequence[Mount]) -> list[str | Path]:
    """Bubblewrap's arguments. A volume replaces one of the pod's `own` directories at the same path."""
    wanted = {_destination(mount.path): mount for mount in (*own, *volumes)}
    # The machine's directories are read-only, so a mount point can be made only in a copy of its parent.
    arguments = list(_machine(ROOT, [path for path in wanted if not path.is_relative_to(hidden)]))
    arguments += ["--dev", "/dev", "--proc", "/proc"]

    mounts = wanted | _link_targets(volumes)
    steps: dict[Path, list[str | Path]] = {
        path: ["--ro-bind", path, path] for path in _python_directories({hidden, *wanted})
    }
    steps |= {path: ["--bind", mount.source, path] for path, mount in mounts.items()}
    steps[hidden] = ["--tmpfs", hidden]
    for path in sorted(steps):  # Outer ones first.
        arguments += steps[path]
    # Last, because a read-only mount could not take the mount points of those inside it.
    for path in (path for path, mount in mounts.items() if mount.read_only):
        arguments += ["--remount-ro", path]
    return arguments


def _destination(path: Path) -> Path:
    """Follows the machine's links, such as /var/run, since bubblewrap cannot mount through them."""
    is_replaced = any(path.is_relative_to(directory) for directory in REPLACED)
    return path if is_replaced else Path(os.path.realpath(path))


def _machine(directory: Path, mount_points: Collection[Path]) -> Iterator[str | Path]:
    entries = sorted(directory.iterdir()) if os.access(directory, os.R_OK) else []
    if len(entries) > MAX_ENTRIES_BESIDE_A_MOUNT:
        raise OSError(f"cannot mount below {directory}: it has over {MAX_ENTRIES_BESIDE_A_MOUNT} entries")
    for entry in entries:
        if entry in REPLACED or entry in mount_points:
            continue
        if entry.is_symlink():
            yield from ("--symlink", entry.readlink(), entry)
        elif entry.is_dir() and not os.access(entry, os.X_OK):
            continue
        elif entry.is_dir() and any(point.is_relative_to(entry) for point in mount_points):
            yield from _machine(entry, mount_points)
        else:
            yield from ("--ro-bind-try", entry, entry)


def _link_targets(volumes: Sequence[Mount]) -> dict[Path, Mount]:
    """The links in the home name each volume's place on the machine, so the pod needs it there too."""
    targets = {mount.source: mount for mount in sorted(volumes, key=lambda mount: not mount.read_only)}
    for index, mount in enumerate(volumes):
        if in_outer_volume := locate(mount.path, volumes[:index]):
            targets[in_outer_volume] = mount
    return targets


def _python_directories(covered: set[Path]) -> set[Path]:
    """Those of our own interpreter that a pod would otherwise not see."""
    needed = {Path(entry) for entry in (sys.prefix, sys.base_prefix, *sys.path)}
    return {path for path in needed if path.is_dir() and covered.intersection(path.parents)}
