"""Starts, finds and ends a stack's processes, which outlive the command that started them."""

import hashlib
import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from sandfleet.devstack.errors import StackError

# Inherited by all that a part starts, so that pods can be found after their node was killed.
MARKER_VARIABLE = "LOCAL_STACK_PART"
FOREIGN_PREFIXES = (
    "SANDFLEET_",
    "NATS_",
    "KUBECONFIG",
    "KUBERNETES_",
    "ETCD_",
    "E2B_",
    "PG",
    MARKER_VARIABLE,
)
KILL_SECONDS = 10
# A process with no work left has ended by then, and none keeps an idle connection.
HAND_OVER_SECONDS = 1.5
POLL_SECONDS = 0.01


@dataclass(frozen=True)
class Process:
    """One process, told apart by its start time from any later one with the same pid."""

    pid: int
    started: str

    @classmethod
    def find(cls, pid: int) -> "Process | None":
        stat = _stat(pid)
        # A zombie whose other threads have not finished still holds its ports.
        if not stat or (stat[0] in "ZX" and int(stat[17]) <= 1):
            return None
        return cls(pid, f"{_boot_id()}/{stat[19]}")

    @classmethod
    def parse(cls, text: str) -> "Process":
        pid, started = text.split()
        return cls(int(pid), started)

    def __str__(self) -> str:
        return f"{self.pid} {self.started}"

    @property
    def alive(self) -> bool:
        return Process.find(self.pid) == self

    @property
    def frozen(self) -> bool:
        return _stat(self.pid)[:1] == ["T"]

    @property
    def doomed(self) -> bool:
        """Whether it has been sent SIGKILL."""
        try:
            pending = re.search(rb"ShdPnd:\s*(\w+)", Path(f"/proc/{self.pid}/status").read_bytes())
        except OSError:
            return False
        return bool(pending and int(pending[1], 16) & 1 << (signal.SIGKILL - 1))

    def send(self, number: int) -> None:
        if self.alive:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


class ProcessTable:
    """The processes of the stack in one directory, by name."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.stack_id = hashlib.sha256(os.fsencode(directory)).hexdigest()[:16]

    def log_path(self, name: str) -> Path:
        return self.directory / "logs" / f"{name}.log"

    def find(self, name: str) -> Process | None:
        """One that was just sent SIGKILL does not count, so that it can be started again at once."""
        process = self._recorded(name)
        return process if process and not process.doomed and process.alive else None

    def running(self) -> list[str]:
        names = sorted(path.stem for path in (self.directory / "pids").glob("*.identity"))
        return [name for name in names if self.find(name)]

    def spawn(
        self,
        name: str,
        command: Sequence[str],
        env: Mapping[str, str],
        keep_open: Sequence[int] = (),
        *,
        user: int | None = None,
        cwd: Path | None = None,
    ) -> None:
        try:
            with self.log_path(name).open("ab") as log:
                child = subprocess.Popen(
                    command,
                    env={**env, MARKER_VARIABLE: f"{self.stack_id}/{name}"},
                    cwd=cwd or self.directory,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=keep_open,
                    start_new_session=True,
                    **as_user(user),
                )
        except OSError as error:
            raise StackError(f"cannot start {name}: {error}") from error
        self.record(name, child.pid)
        # A caller that lives on, such as a test run, would otherwise collect zombies.
        threading.Thread(target=child.wait, name=f"reap {name}", daemon=True).start()

    def record(self, name: str, pid: int) -> None:
        if process := Process.find(pid):
            self._pid_file(name, "identity").write_text(f"{process}\n")
            self._pid_file(name, "pid").write_text(f"{process.pid}\n")

    def stop(self, names: Sequence[str], *, grace_seconds: float, first_signal: int = signal.SIGTERM) -> None:
        """That signal, then SIGKILL for those that remain and for whatever they started."""
        processes = [process for name in names if (process := self._recorded(name))]
        for process in processes:
            process.send(first_signal)
            process.send(signal.SIGCONT)
        _wait_until_gone(processes, grace_seconds)
        self._kill(processes, [f"{name}\0" for name in names], spared=self._draining())
        for name in names:
            self._forget(name)

    def hand_over(
        self, name: str, number: int, is_released: Callable[[], bool], grace_seconds: float
    ) -> None:
        """Signals a process to free its ports. Once it has, it finishes its work and its name is free."""
        if process := self.find(name):
            process.send(number)
            process.send(signal.SIGCONT)
            deadline = time.monotonic() + grace_seconds
            while process.alive and not is_released() and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)
            _wait_until_gone([process], HAND_OVER_SECONDS)
            if process.alive and is_released():
                self._pid_file(name, "identity").replace(self._pid_file(str(process.pid), "draining"))
        self.stop([name], grace_seconds=0)

    def kill_all(self) -> None:
        """Everything of this stack but the caller, even if the directory is gone."""
        names = [path.stem for path in (self.directory / "pids").glob("*.identity")]
        known = [
            process for name in names if (process := self._recorded(name)) and process.pid != os.getpid()
        ]
        self._kill([*known, *self._draining()], [""])
        for name in names:
            self._forget(name)

    def _kill(self, known: list[Process], name_prefixes: list[str], spared: Iterable[Process] = ()) -> None:
        markers = [f"\0{MARKER_VARIABLE}={self.stack_id}/{prefix}".encode() for prefix in name_prefixes]
        deadline = time.monotonic() + KILL_SECONDS
        # Repeated, because a process may fork between being found and being killed.
        while victims := {*(process for process in known if process.alive), *_marked(markers)} - {*spared}:
            if time.monotonic() > deadline:
                pids = ", ".join(str(process.pid) for process in victims)
                raise StackError(f"processes {pids} still run {KILL_SECONDS} s after SIGKILL")
            for process in victims:
                process.send(signal.SIGKILL)
            _wait_until_gone(victims, deadline - time.monotonic())

    def _draining(self) -> list[Process]:
        """Those that have handed over, and still run. The others are forgotten."""
        found = []
        for path in (self.directory / "pids").glob("*.draining"):
            with suppress(FileNotFoundError):
                if (process := Process.parse(path.read_text())).alive:
                    found.append(process)
                else:
                    path.unlink()
        return found

    def _recorded(self, name: str) -> Process | None:
        try:
            return Process.parse(self._pid_file(name, "identity").read_text())
        except (FileNotFoundError, ValueError):
            return None

    def _forget(self, name: str) -> None:
        self._pid_file(name, "pid").unlink(missing_ok=True)
        self._pid_file(name, "identity").unlink(missing_ok=True)

    def _pid_file(self, name: str, suffix: str) -> Path:
        return self.directory / "pids" / f"{name}.{suffix}"


def inherited_env() -> dict[str, str]:
    """The caller's environment, less whatever points at another stack or cluster."""
    return {name: value for name, value in os.environ.items() if not name.startswith(FOREIGN_PREFIXES)}


def as_user(user: int | None) -> dict[str, Any]:
    """Arguments for `subprocess` that run a program as that user and group; None for the caller's own."""
    return {} if user is None else {"user": user, "group": user, "extra_groups": []}


def _marked(markers: list[bytes]) -> Iterator[Process]:
    for entry in Path("/proc").iterdir():
        if not entry.name.isdecimal() or int(entry.name) == os.getpid():
            continue
        # Identified before the marker is read, so that a reused pid cannot be mistaken for ours.
        process = Process.find(int(entry.name))
        try:
            environment = b"\0" + (entry / "environ").read_bytes()
        except OSError:
            continue  # Gone, or another user's.
        if process and any(marker in environment for marker in markers):
            yield process


def _wait_until_gone(processes: Iterable[Process], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for process in processes:
        while process.alive and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)


def _stat(pid: int) -> list[str]:
    """The fields of /proc/<pid>/stat from the state on; none if there is no such process."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    except OSError:
        return []


@cache
def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
