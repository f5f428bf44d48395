"""The file system that bubblewrap builds for a container: the machine's, read-only, and mounts on top."""

import os
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sandfleet.devstack.node.volumes import Mount, locate

ROOT = Path("/")
TMP = Path("/tmp")
REPLACED = (Path("/dev"), Path("/proc"), TMP)
MAX_ENTRIES_BESIDE_A_MOUNT = 1000  # Each takes three of bubblewrap's 9,000 arguments.
# A writable root shows nothing of the machine's there. /run has the sockets of the machine's servers.
PRIVATE = (Path("/etc"), Path("/run"))
# Files can be added to these even where there is no overlay.
EXTENSIBLE = tuple(map(Path, ("/home", "/mnt", "/opt", "/root", "/srv", "/usr/local/bin", "/var/tmp")))


@dataclass(frozen=True)
class WritableRoot:
    directory: Path
    overlaid: Sequence[Path]
    """The machine's directories that are already mounted in it."""


def file_system(
    *, hidden: Path, own: Sequence[Mount], volumes: Sequence[Mount], root: WritableRoot | None = None
) -> list[str | Path]:
    """Bubblewrap's arguments. A volume replaces one of the pod's `own` directories at the same path."""
    wanted = {destination(mount.path): mount for mount in (*own, *volumes)}
    # The machine's directories are read-only, so a mount point can be made only in a copy of its parent.
    points = [path for path in wanted if not path.is_relative_to(hidden)]
    arguments: list[str | Path] = []
    if root:
        arguments += ["--bind", root.directory, ROOT]
        points += [*root.overlaid, *PRIVATE, *(directory / "new" for directory in EXTENSIBLE)]
    arguments += _machine(ROOT, points, root)
    arguments += ["--dev", "/dev", "--proc", "/proc"]

    mounts = wanted | _link_targets(volumes)
    python = _python_directories({hidden, *wanted, *(PRIVATE if root else ())})
    if root:  # So that no sandbox can change its agent.
        python |= {
            path for path in map(Path, sys.path) if path.is_dir() and {*root.overlaid} & {*path.parents}
        }
    steps: dict[Path, list[str | Path]] = {path: ["--ro-bind", path, path] for path in python}
    steps |= {path: ["--bind", mount.source, path] for path, mount in mounts.items()}
    steps[hidden] = ["--tmpfs", hidden]
    for path in sorted(steps):  # Outer ones first.
        arguments += steps[path]
    # Last, because a read-only mount could not take the mount points of those inside it.
    for path in (path for path, mount in mounts.items() if mount.read_only):
        arguments += ["--remount-ro", path]
    return arguments


def destination(path: Path) -> Path:
    """Follows the machine's links, such as /var/run, since bubblewrap cannot mount through them."""
    is_replaced = any(path.is_relative_to(directory) for directory in REPLACED)
    return path if is_replaced else Path(os.path.realpath(path))


def _machine(
    directory: Path, mount_points: Collection[Path], root: WritableRoot | None
) -> Iterator[str | Path]:
    entries = sorted(directory.iterdir()) if os.access(directory, os.R_OK) else []
    if len(entries) > MAX_ENTRIES_BESIDE_A_MOUNT:
        raise OSError(f"cannot mount below {directory}: it has over {MAX_ENTRIES_BESIDE_A_MOUNT} entries")
    for entry in entries:
        if entry in REPLACED or entry in mount_points:
            continue
        if (
            entry.is_symlink() and root
        ):  # Older versions of bubblewrap fail if it is there from the last start.
            link = root.directory / entry.relative_to(ROOT)
            if link.parent == Path(os.path.realpath(link.parent)):
                link.parent.mkdir(parents=True, exist_ok=True)
                with suppress(FileExistsError):
                    link.symlink_to(entry.readlink())
        elif entry.is_symlink():
            yield from ("--symlink", entry.readlink(), entry)
        elif entry.is_dir() and not os.access(entry, os.X_OK):
            continue
        elif entry.is_dir() and any(point.is_relative_to(entry) for point in mount_points):
            yield from _machine(entry, mount_points, root)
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
