"""How an entry is known to be as the image had it, with no listing of the image.

Any change moves an entry's ctime, which no program can set. So all that is needed is when the container
started. The exception is what lies in a folder that was moved. Overlays refuse such a move, and `mv` then
copies. On other file systems, the places of the image's folders are recorded as the agent starts.
"""

import os
import time
from array import array
from contextlib import suppress
from zlib import crc32

from sandfleet.agent.snapshots.errors import Refusal
from sandfleet.agent.snapshots.freezer import is_in_our_container, read_process
from sandfleet.agent.snapshots.layout import Layout, read_mounts

# Every runtime makes this link anew for a container, after the mount points and before the entrypoint.
RUNTIME_MARKER = "/dev/fd"
SETUP_NANOSECONDS = 2 * 10**9
REDIRECT_DEFAULT = "/sys/module/overlay/parameters/redirect_dir"


def start_time(marker: str) -> int:
    """As a ctime. Process 1 is a second witness, in case the clock was set back or the marker replaced."""
    process_start = _start_of_process_1() if marker == RUNTIME_MARKER else None
    try:
        marked = os.lstat(marker).st_ctime_ns
    except FileNotFoundError:
        if process_start is None:
            raise Refusal(
                f"the baseline is lost: {marker}, which dates the sandbox's start, is gone"
            ) from None
        return process_start
    return marked if process_start is None or marked - process_start < SETUP_NANOSECONDS else process_start


def _start_of_process_1() -> int | None:
    process = read_process(1)
    if not (process and process.started and is_in_our_container(1)):
        return None
    boot = time.time_ns() - time.clock_gettime_ns(time.CLOCK_BOOTTIME)
    return boot + int(process.started) * 10**9 // os.sysconf("SC_CLK_TCK")


def folders_can_move(root: str) -> bool:
    if os.statvfs(root).f_flag & os.ST_RDONLY:
        return False
    mounts = [mount for mount in read_mounts() if mount.path == root]
    if not mounts or mounts[-1].type != "overlay":
        return True
    if "redirect_dir=" in mounts[-1].options:
        return "redirect_dir=on" in mounts[-1].options
    with suppress(OSError), open(REDIRECT_DEFAULT) as default:
        return default.read().strip() == "Y"
    return False


def place(path: str, inode: int) -> int:
    return (inode << 32 | crc32(os.fsencode(path))) % 2**64


def places_file(state: str, marker: str) -> str:
    """Named after the container's start, since `state` may outlast a container."""
    with suppress(FileNotFoundError):
        return f"{state}/folders-{os.lstat(marker).st_ctime_ns}"
    return f"{state}/folders"


def record_places(root: str, layout: Layout, started: int, file: str) -> None:
    """A folder that has changed already is left out, and so would be saved whole."""
    places, folders = array("Q"), [root]
    while folders:
        with suppress(OSError), os.scandir(folders.pop()) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False) and not layout.leaves_out(entry.path, entry.name):
                    folders.append(entry.path)
                    if (status := entry.stat(follow_symlinks=False)).st_ctime_ns <= started:
                        places.append(place(entry.path, status.st_ino))
    with open(f"{file}.new", "wb") as draft:
        places.tofile(draft)
    os.rename(f"{file}.new", file)


def read_places(file: str) -> set[int]:
    """Empty if the record is lost. Each folder that has changed is then saved whole."""
    try:
        with open(file, "rb") as recorded:
            return set(array("Q", recorded.read()))
    except (OSError, ValueError):
        return set()
