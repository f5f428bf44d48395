"""Finds what CRIU would dump without complaint, but could not give back in another Pod."""

import ipaddress
import os
import re
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from sandfleet.agent.snapshots.errors import Refusal, shown
from sandfleet.agent.snapshots.freezer import Process, read_process
from sandfleet.agent.snapshots.layout import Layout, read_mounts

PROC = Path("/proc")
SOCKET_TABLES = ("tcp", "tcp6", "udp", "udp6")
TCP_LISTEN = "0A"
IN_EVERY_POD = re.compile(r"/(proc|sys|dev/shm|dev/pts)(/.*)?|/dev(/(null|zero|full|u?random|tty|ptmx))?")
DELETED = " (deleted)"


def mount_points() -> set[str]:
    return {mount.path for mount in read_mounts()}


def check(listener: int, layout: Layout, first_mounts: set[str]) -> None:
    """Raises a refusal that names the first obstacle. `listener` is the agent's, which is not dumped."""
    mounts = mount_points()
    if added := mounts - first_mounts:
        raise Refusal(f"{shown(min(added))} was mounted after the sandbox started")
    for kind in ("msg", "sem", "shm"):
        with suppress(FileNotFoundError):
            if len((PROC / "sysvipc" / kind).read_text().splitlines()) > 1:
                raise Refusal("the sandbox has System V IPC objects")
    pinned: dict[str, str] = {}
    for table in SOCKET_TABLES:
        with suppress(FileNotFoundError):
            pinned |= pinned_sockets(table, (PROC / "net" / table).read_text())
    pinned.pop(str((PROC / "self/fd" / str(listener)).readlink()), None)
    found = (read_process(int(each.name)) for each in PROC.glob("[0-9]*"))
    processes = {process.pid: process for process in found if process and process.pid != 1}
    for process in processes.values():
        if process.state != b"Z" and (
            problem := _misplaced(process, processes)
            or next(_problems(process.pid, layout, mounts, pinned), None)
        ):
            raise Refusal(f"process {process.pid} ({process.name}) {problem}")


def pinned_sockets(table: str, text: str) -> dict[str, str]:
    """From a table of /proc/net: those that would be bound again to an address of this Pod alone."""
    pinned = {}
    for row in map(str.split, text.splitlines()[1:]):
        if table.startswith("tcp") and row[3] != TCP_LISTEN:
            continue  # A connection comes back closed.
        digits, _, port = row[1].partition(":")
        words = (int(digits[at : at + 8], 16).to_bytes(4, sys.byteorder) for at in range(0, len(digits), 8))
        address = ipaddress.ip_address(b"".join(words))
        address = getattr(address, "ipv4_mapped", None) or address
        if not (address.is_unspecified or address.is_loopback):
            pinned[f"socket:[{row[9]}]"] = f"{address} port {int(port, 16)}"
    return pinned


def is_in_next_pod(path: str, mounts: Collection[str], saved: Collection[str]) -> bool:
    """Whether a file will be there as it is now. `saved` are the mounts that a pause keeps."""
    holder = max((each for each in mounts if f"{path}/".startswith(f"{each.rstrip('/')}/")), key=len)
    return holder in saved or bool(IN_EVERY_POD.fullmatch(path.removesuffix(DELETED)))


def _misplaced(process: Process, processes: dict[int, Process]) -> str | None:
    if process.pid in (os.getpid(), os.getppid()):
        return None
    if process.parent not in processes:
        return "was not started through the agent, but by kubectl exec or a probe"
    return None if process.state == b"T" else "is not frozen"


def _problems(pid: int, layout: Layout, mounts: set[str], pinned: dict[str, str]) -> Iterator[str]:
    folder, saved = PROC / str(pid), {tree.path for tree in layout.trees.values()}
    rows = (line.split(None, 5) for line in (folder / "maps").read_text(errors="surrogateescape").split("\n"))
    targets = {row[5] for row in rows if len(row) == 6}
    for link in (folder / "cwd", *(folder / "fd").iterdir()):
        with suppress(FileNotFoundError):  # That of this listing.
            targets.add(target := str(link.readlink()))
            if target == "anon_inode:inotify" and "inotify wd" in (folder / "fdinfo" / link.name).read_text():
                yield "watches files with inotify"
    for target in targets:
        if target in pinned:
            yield f"has a socket on {pinned[target]}, which is this Pod's own address; bind to 0.0.0.0"
        elif target == "anon_inode:[io_uring]":
            yield "uses io_uring"
        elif target.startswith("/") and not target.startswith("/memfd:"):
            is_left_out = not target.endswith(DELETED) and layout.is_own_name(target.rpartition("/")[2])
            if is_left_out or not is_in_next_pod(target, mounts, saved):
                yield f"has {shown(target)} open, which a pause does not save"
