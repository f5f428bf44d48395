"""Stops the sandbox's processes, and lets them go on.

Each is noted in a folder before it is stopped, so that whoever comes next can let it go on. A note is an
empty file, which even a full /dev/shm takes.
"""

import os
import signal
import time
from collections import namedtuple
from contextlib import suppress

from sandfleet.agent.snapshots.errors import Refusal

STOP_SECONDS = 20
POLL_SECONDS = 0.0005
MACHINE_PID_NAMESPACE = 0xEFFFFFFC  # The kernel's fixed number for the first one.
_STILL = (b"T", b"t", b"Z", b"X")
_NOTE = "stopped-"

Process = namedtuple("Process", ("pid", "name", "state", "parent", "threads", "started"))


def read_process(pid: int, thread: str = "") -> Process | None:
    try:
        with open(f"/proc/{pid}/task/{thread}/stat" if thread else f"/proc/{pid}/stat", "rb", 0) as file:
            head, _, tail = file.read(4096).rpartition(b") ")
    except (FileNotFoundError, ProcessLookupError):
        return None
    name, fields = head.partition(b"(")[2].decode(errors="replace"), tail.split()
    return Process(pid, name, fields[0], int(fields[1]), int(fields[17]), int(fields[19])) if head else None


def is_in_our_container(pid: int) -> bool:
    """By the id of its first mount, which anyone may read."""
    try:
        with open(f"/proc/{pid}/mountinfo", "rb") as theirs, open("/proc/self/mountinfo", "rb") as ours:
            return theirs.readline() == ours.readline()
    except OSError:
        return False


def freeze(which: str, agent: int, notes: str) -> None:
    """Parents first, or a shell would see its job stop and take the terminal from it."""
    if which == "all" and os.stat("/proc/self/ns/pid").st_ino == MACHINE_PID_NAMESPACE:
        raise Refusal("the sandbox shares the machine's processes, so its own cannot be told apart")
    deadline, order = time.monotonic() + STOP_SECONDS, 0
    signalled: set[tuple[int, int]] = set()
    while running := {each.pid: each for each in _processes(which, agent) if not _is_still(each)}:
        if time.monotonic() > deadline:
            late = next(each for each in running.values() if each.parent not in running)
            raise Refusal(f"process {late.pid} ({late.name}) did not stop within {STOP_SECONDS} s")
        for process in running.values():
            if process.parent in running:
                continue
            if (process.pid, process.started) not in signalled:
                signalled.add((process.pid, process.started))
                order += 1
                note(notes, order, process)
            try:
                os.kill(process.pid, signal.SIGSTOP)
            except ProcessLookupError:
                pass
            except PermissionError:
                raise Refusal(f"the agent may not stop process {process.pid} ({process.name})") from None
        time.sleep(POLL_SECONDS)


def note(notes: str, order: int, process: Process) -> None:
    os.close(os.open(f"{notes}/{_NOTE}{order}-{process.pid}-{process.started}", os.O_CREAT, 0o600))


def noted(notes: str) -> list[tuple[int, int, int, str]]:
    """Each stopped process's place in the order, its pid, its start, and the name of its note."""
    found = []
    with suppress(OSError):
        for name in os.listdir(notes):
            with suppress(ValueError):
                order, pid, started = map(int, name.removeprefix(_NOTE).split("-"))
                found.append((order, pid, started, name))
    return sorted(found)


def thaw(notes: str) -> None:
    """Children first. It does nothing if nothing is stopped."""
    for _, pid, started, name in reversed(noted(notes)):
        with suppress(OSError):
            if (process := read_process(pid)) and process.started == started:
                os.kill(pid, signal.SIGCONT)
        with suppress(OSError):
            os.unlink(f"{notes}/{name}")


def _processes(which: str, agent: int) -> list[Process]:
    """Not we, the agent or what it runs under, nor process 1, which ignores SIGSTOP from inside."""
    pids = (int(name) for name in os.listdir("/proc") if name.isdecimal())
    table = {process.pid: process for process in map(read_process, pids) if process}

    def lineage(pid: int) -> set[int]:
        found = set()
        while pid in table and pid not in found:
            found.add(pid)
            pid = table[pid].parent
        return found

    spared = {1, os.getpid(), *lineage(agent)}
    return [
        process
        for pid, process in table.items()
        if pid not in spared
        and (which == "all" or agent in lineage(pid) or (which == "container" and is_in_our_container(pid)))
    ]


def _is_still(process: Process) -> bool:
    if process.threads <= 1:
        return process.state in _STILL
    with suppress(FileNotFoundError, ProcessLookupError):
        threads = (read_process(process.pid, name) for name in os.listdir(f"/proc/{process.pid}/task"))
        return all(thread.state in _STILL for thread in threads if thread)
    return True
