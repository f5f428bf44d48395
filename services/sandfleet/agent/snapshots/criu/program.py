"""Dumps one tree of processes into a folder, and restores it, by running `criu`. Only for process 1."""

import ctypes
import json
import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from sandfleet.agent.snapshots.criu.channel import DUMP, FOLDER
from sandfleet.agent.snapshots.criu.tree import ProcessTree, start_tree
from sandfleet.agent.snapshots.errors import Refusal

CRIU_SECONDS = 45  # The agent sends nothing meanwhile, and its caller waits for `snapshots.STALL_SECONDS`.
SEARCHED = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin"
NOTES = DUMP / "notes.json"
LOG = FOLDER / "criu.log"
COMMON = (
    *("--unprivileged", "--no-default-config", "--manage-cgroups=ignore", "--network-lock=skip"),
    *("--tcp-close", "--file-locks", "--cpu-cap=fpu,ins"),
    *(f"--images-dir={DUMP}", f"--work-dir={FOLDER}", f"--log-file={LOG.name}"),
)
STREAMS = (0, 1, 2)
CLOCKS = {"monotonic": time.CLOCK_MONOTONIC, "boottime": time.CLOCK_BOOTTIME}
CLOCK_OFFSETS = Path("/proc/self/timens_offsets")
CLONE_NEWTIME = 0x80
PIDS_FOR_CRIU = 128
MAX_CAUSES = 3
NANOSECONDS = 10**9
_ERROR = re.compile(r"Error \([^)]*\): *(.+)")
# It logs these where it lacks the node's privileges, and goes on.
_HARMLESS = re.compile(r"RLIMIT_NOFILE for self|repair mode")


class Criu:
    def __init__(self) -> None:
        if not (path := shutil.which("criu", path=SEARCHED)):
            raise Refusal(f"the image has no criu in {SEARCHED}")
        self._path = path
        self._own_offsets = _offsets_of_children()

    def dump(self, tree: ProcessTree) -> None:
        """Its processes must be stopped, and stay as they are."""
        options = ("--leave-running", "--skip-in-flight", "--ghost-limit=1G")
        self._run("dump", f"--tree={tree.root}", *options)
        notes = {
            "tree": tree,
            "pids": sorted(_pids_in_use()),
            "streams": [str(Path(f"/proc/self/fd/{number}").readlink()) for number in STREAMS],
            "clocks": {
                name: self._node_time(name) + offset for name, offset in _offsets_of_children().items()
            },
        }
        NOTES.write_text(json.dumps(notes))

    def restore(self) -> ProcessTree:
        """Its pids must be free. Its processes are still stopped afterwards."""
        notes = json.loads(NOTES.read_text())
        self._set_clocks(notes["clocks"])
        taken, deadline = set(notes["pids"]), time.monotonic() + CRIU_SECONDS
        while not has_room_after(_use_up_a_pid(), taken):
            if time.monotonic() > deadline:
                raise Refusal(f"no {PIDS_FOR_CRIU} free pids in a row were found within {CRIU_SECONDS} s")
        return start_tree(lambda: self._restore(ProcessTree(*notes["tree"]), notes["streams"]))

    def _restore(self, saved: ProcessTree, streams: list[str]) -> int:
        # The container's log is other pipes now.
        pipes = {name: os.dup(number) for number, name in enumerate(streams) if name.startswith("pipe:")}
        inherited = (f"--inherit-fd=fd[{copy}]:{name}" for name, copy in pipes.items())
        self._run("restore", "--restore-detached", *inherited, descriptors=pipes.values())
        os.kill(saved.root, signal.SIGKILL)
        os.waitpid(saved.root, 0)
        return saved.main

    def _set_clocks(self, saved: dict[str, int]) -> None:
        """For our later children. On a node that started later, a timer would wait for the difference."""
        if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWTIME):
            raise Refusal(f"it cannot have clocks of its own: {os.strerror(ctypes.get_errno())}")
        offsets = {name: divmod(saved[name] - self._node_time(name), NANOSECONDS) for name in CLOCKS}
        CLOCK_OFFSETS.write_text("".join(f"{name} {s} {ns}\n" for name, (s, ns) in offsets.items()))

    def _node_time(self, clock: str) -> int:
        return time.clock_gettime_ns(CLOCKS[clock]) - self._own_offsets[clock]

    def _run(self, action: str, *options: str, descriptors: Collection[int] = ()) -> None:
        LOG.unlink(missing_ok=True)
        with (FOLDER / "criu.out").open("w+", errors="replace") as output:
            try:
                code = subprocess.call(
                    [self._path, action, *COMMON, *options],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    pass_fds=tuple(descriptors),
                    env={"PATH": SEARCHED},
                    timeout=CRIU_SECONDS,
                )
            except subprocess.TimeoutExpired:
                raise Refusal(f"criu {action} took over {CRIU_SECONDS} s") from None
            if code < 0:
                raise Refusal(f"criu {action} was ended by signal {-code}")
            if code:
                output.seek(0)
                log = LOG.read_text(errors="replace") if LOG.exists() else output.read()
                raise Refusal(f"criu {action} failed: {causes_in(log) or f'it ended with code {code}'}")


def causes_in(log: str) -> str:
    """The first errors, since the later ones only follow from them."""
    errors = [each for each in _ERROR.findall(log) if not _HARMLESS.search(each)]
    return "; ".join(errors[:MAX_CAUSES] or log.strip().splitlines()[-1:])


def has_room_after(pid: int, taken: set[int]) -> bool:
    """Whether CRIU, started next, would leave alone the pids that it has to give back."""
    return taken.isdisjoint(range(pid + 1, pid + 1 + PIDS_FOR_CRIU))


def _use_up_a_pid() -> int:
    if not (pid := os.fork()):
        os._exit(0)
    return os.waitpid(pid, 0)[0]


def _pids_in_use() -> set[int]:
    """With those of threads, and of groups and sessions whose leaders have ended."""
    found: set[int] = set()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(FileNotFoundError, ProcessLookupError):
            pid, threads = int(process.name), (int(each.name) for each in (process / "task").iterdir())
            found.update(threads, (os.getpgid(pid), os.getsid(pid)))
    return found


def _offsets_of_children() -> dict[str, int]:
    rows = map(str.split, CLOCK_OFFSETS.read_text().splitlines())
    return {name: int(seconds) * NANOSECONDS + int(rest) for name, seconds, rest in rows}
