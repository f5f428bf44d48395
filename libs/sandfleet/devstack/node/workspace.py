"""What a pod's processes see of the machine: their directories, their PATH and their mounts."""

import logging
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from sandfleet.devstack.processes import MARKER_VARIABLE
from sandfleet.devstack.state import remove_tree
from sandfleet.kube import Json

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
TMP = Path("/tmp")
TRIAL_SECONDS = 10
MAX_LOG_STEM_CHARS = 180
MAX_HOSTNAME_CHARS = 63

log = logging.getLogger(__name__)


class Host:
    """What all pods of a node share."""

    def __init__(self, stack_directory: Path, homes: Path, logs: Path, bwrap: str) -> None:
        self.stack_directory = stack_directory
        self.homes = homes
        self.logs = logs
        self.shims = homes / "bin"
        self.hidden = (TMP, stack_directory)
        self.shims.mkdir(parents=True, exist_ok=True)
        logs.mkdir(parents=True, exist_ok=True)
        self._write_python_shims()
        self.bwrap: str | None = bwrap
        if problem := self._try_bubblewrap():
            log.warning("Running pods as plain processes, because bubblewrap does not work here: %s", problem)
            self.bwrap = None

    def _write_python_shims(self) -> None:
        # Scripts, because an interpreter reached through a link from elsewhere loses its virtual environment.
        lines = ["#!/bin/sh", f'exec {shlex.quote(sys.executable)} "$@"']
        if libraries := os.environ.get("LD_LIBRARY_PATH"):
            lines.insert(1, f"export LD_LIBRARY_PATH={shlex.quote(libraries)}")
        for name in ("python", "python3"):
            (self.shims / name).write_text("\n".join(lines) + "\n")
            (self.shims / name).chmod(0o700)

    def _try_bubblewrap(self) -> str | None:
        trial = Workspace(self, {"metadata": {"uid": "trial", "name": "trial", "namespace": ""}})
        try:
            command = [*trial.prepare(["python3"], {}, "").jail, "--", "python3", "-c", ""]
            env = {"PATH": str(self.shims)}
            done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=TRIAL_SECONDS)
        except (OSError, subprocess.TimeoutExpired) as error:
            return str(error)
        finally:
            trial.remove()
        return (done.stderr.strip() or f"exit code {done.returncode}") if done.returncode else None


@dataclass(frozen=True)
class Launch:
    command: list[str]
    env: Mapping[str, str]
    directory: Path
    jail: list[str]
    """The bubblewrap command to run it under; empty for a plain process."""


class Workspace:
    """One pod's directories, which last through restarts of its containers and of the node."""

    def __init__(self, host: Host, pod: Json) -> None:
        metadata = pod["metadata"]
        self._host = host
        self._root: Path = host.homes / metadata["uid"]
        self._home: Path = self._root / "home"
        self._tmp: Path = self._root / "tmp"
        self._hostname: str = metadata["name"][:MAX_HOSTNAME_CHARS]
        self._log_stem = f"{metadata['namespace']}_{metadata['name']}"[:MAX_LOG_STEM_CHARS]

    def log_path(self, container: str) -> Path:
        return self._host.logs / f"{self._log_stem}_{container}.log"

    def remove(self) -> None:
        if self._root.exists():
            remove_tree(self._root)

    def prepare(self, command: list[str], variables: Mapping[str, str], working_dir: str) -> Launch:
        """Raises OSError if the command could not start, which bubblewrap would report as a mere exit."""
        directory = self._working_directory(working_dir)
        for needed in (self._home, self._tmp, directory):
            needed.mkdir(parents=True, exist_ok=True)
        env = {
            "HOME": str(self._home),
            "HOSTNAME": self._hostname,
            "LANG": "C.UTF-8",
            "TMPDIR": str(TMP if self._host.bwrap else self._tmp),
            **variables,
            "PATH": f"{self._host.shims}:{variables.get('PATH', SYSTEM_PATH)}",
            MARKER_VARIABLE: os.environ.get(MARKER_VARIABLE, ""),
        }
        # A path may name a file that only the pod sees, in its own /tmp or working directory.
        program = command[0]
        candidates = [program]
        if "/" in program:
            candidates = [str(directory / program), str(self._private(Path(program)))]
        if not any(shutil.which(candidate, path=env["PATH"]) for candidate in candidates):
            raise FileNotFoundError(f"{program}: no such executable on this machine (the image is not used)")
        return Launch(command, env, directory, self._jail(directory, Path(working_dir)))

    def _working_directory(self, working_dir: str) -> Path:
        if not working_dir:
            return self._home
        wanted = Path(os.path.normpath(Path("/", working_dir)))
        hidden = any(wanted.is_relative_to(path) for path in self._host.hidden)
        return wanted if os.access(wanted, os.X_OK) and not hidden else self._private(wanted)

    def _private(self, path: Path) -> Path:
        """Where the pod keeps a path that the machine lacks or hides from it."""
        if path.is_relative_to(TMP):
            return self._tmp / path.relative_to(TMP)
        return self._root / "files" / str(path).lstrip("/")

    def _jail(self, directory: Path, working_dir: Path) -> list[str]:
        """The machine's files read-only, less /tmp and the stack's credentials. The network is shared."""
        if self._host.bwrap is None:
            return []
        jail: list[str | Path] = [self._host.bwrap, "--die-with-parent", "--new-session"]
        jail += ["--unshare-pid", "--unshare-ipc", "--unshare-uts", "--hostname", self._hostname]
        top_level = {entry for entry in Path("/").iterdir() if entry.name not in ("dev", "proc", "tmp")}
        for entry in sorted(top_level):
            if entry.is_symlink():
                jail += ["--symlink", entry.readlink(), entry]
            elif entry.is_dir() and os.access(entry, os.X_OK):
                jail += ["--ro-bind", entry, entry]
        jail += [
            "--dev",
            "/dev",
            "--proc",
            "/proc",
            "--bind",
            self._tmp,
            TMP,
            "--tmpfs",
            self._host.stack_directory,
        ]
        for path in (*_python_directories(self._host.hidden), self._host.shims):
            jail += ["--ro-bind", path, path]
        jail += ["--bind", self._root, self._root]
        # A mount point can be made only where the machine's read-only files are not in the way.
        if directory == self._private(working_dir) and Path(*working_dir.parts[:2]) not in top_level:
            jail += ["--bind", directory, working_dir]
            directory = working_dir
        return [str(word) for word in (*jail, "--chdir", directory)]


def _python_directories(hidden: tuple[Path, ...]) -> list[Path]:
    """Those of our own interpreter that a pod would otherwise not see."""
    needed = {Path(entry) for entry in (sys.prefix, sys.base_prefix, *sys.path)}
    return sorted(path for path in needed if path.is_dir() and set(path.parents) & set(hidden))
