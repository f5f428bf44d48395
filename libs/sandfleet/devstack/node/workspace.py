"""What a pod's processes see of the machine: their directories, their PATH and their mounts."""

import asyncio
import logging
import os
import shlex
import shutil
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from sandfleet.bounded.trees import remove_tree
from sandfleet.devstack.node.jail import TMP, WritableRoot, file_system
from sandfleet.devstack.node.volumes import Mount, link_into, locate
from sandfleet.devstack.processes import MARKER_VARIABLE
from sandfleet.kube import Json

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
TRIAL_SECONDS = 10
MAX_LOG_STEM_CHARS = 180
MAX_HOSTNAME_CHARS = 63

log = logging.getLogger(__name__)


class Host:
    """What all pods of a node share."""

    def __init__(
        self,
        stack_directory: Path,
        homes: Path,
        logs: Path,
        bwrap: str,
        pasta: str = "",
        node: str = "",
        nftables: str = "",
    ) -> None:
        self.stack_directory = stack_directory
        self.homes = homes
        self.logs = logs
        self.shims = homes / "bin"
        self.sandbox_programs = homes / "sandbox-bin"
        self.base_layer = homes / "base-layer"
        self.firewalls = homes / "firewalls"  # Apart from the Pods' own files, which their containers see.
        self.pasta = pasta
        self.node = node
        self.nftables = nftables
        """The directory of libnftables, unless the machine has it."""
        self.has_namespaces = False
        """Whether sandboxes get their own. `prepare_for_sandboxes` finds out."""
        self.no_firewall = ""
        """Why sandboxes cannot have one. It finds that out too."""
        self.hidden = (TMP, stack_directory)
        self.shims.mkdir(parents=True, exist_ok=True)
        logs.mkdir(parents=True, exist_ok=True)
        self._write_python_shims()
        self.bwrap: str | None = bwrap
        self.bwrap_problem = self._try_bubblewrap()
        if problem := self.bwrap_problem:
            log.warning("Running pods as plain processes, because bubblewrap does not work here: %s", problem)
            self.bwrap = None

    def pod_uids(self) -> set[str]:
        """Of the pods that have files here."""
        return {path.name for path in self.homes.glob("*-*-*-*-*")}

    def remove_pod(self, uid: str) -> None:
        for directory in (self.firewalls / uid, self.homes / uid):
            if directory.exists():
                remove_tree(directory, force=True)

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
    """A command with all that is needed to start it in a pod."""

    command: list[str]
    env: Mapping[str, str]
    directory: Path
    jail: list[str]
    """The bubblewrap command to run it under; empty for a plain process."""


class Workspace:
    """One pod's directories, which last through restarts of its containers and of the node."""

    def __init__(self, host: Host, pod: Json, parent: Path | None = None) -> None:
        metadata = pod["metadata"]
        self._host = host
        self._root: Path = (parent or host.homes) / metadata["uid"]
        self._home: Path = self._root / "home"
        self._tmp: Path = self._root / "tmp"
        self.scratch_volumes: Path = self._root / "volumes"
        self.volumes: dict[str, Path] = {}
        """Those that are kept elsewhere than in `scratch_volumes`."""
        self.firewall: Workspace | None = None
        self._hostname: str = metadata["name"][:MAX_HOSTNAME_CHARS]
        self._log_stem = f"{metadata['namespace']}_{metadata['name']}"[:MAX_LOG_STEM_CHARS]

    def log_path(self, container: str) -> Path:
        return self._host.logs / f"{self._log_stem}_{container}.log"

    async def start(self) -> None:
        """Before each start of a container."""

    async def stop(self) -> None:
        """After the last container has ended."""

    async def until_lost(self) -> None:
        """Returns if what `start` has made ends by itself. The containers then have to start again."""
        await asyncio.Future()

    def note_started(self) -> None:
        """A container runs, and has passed any startup probe."""

    async def new_socket(self) -> socket.socket:
        """A socket of the pod's network."""
        made = socket.socket()
        made.setblocking(False)
        return made

    def remove(self) -> None:
        self._host.remove_pod(self._root.name)

    def link(self, mounts: Sequence[Mount]) -> None:
        """Makes each volume reachable at its mount path below the home."""
        # The jail mounts a volume that is inside another, and a link would be in its way.
        if self._host.bwrap:
            mounts = [mount for index, mount in enumerate(mounts) if not locate(mount.path, mounts[:index])]
        link_into(self._home, mounts)

    def prepare(
        self, command: list[str], variables: Mapping[str, str], working_dir: str, mounts: Sequence[Mount] = ()
    ) -> Launch:
        """Raises OSError if the command could not start, which bubblewrap would report as a mere exit."""
        wanted = Path(os.path.normpath("/" + working_dir.lstrip("/"))) if working_dir else None
        directory = self._working_directory(wanted, mounts) if wanted else self._home
        for needed in (self._home, self._tmp, directory):
            needed.mkdir(parents=True, exist_ok=True)
        env = self._variables(variables, mounts)
        self._require_program(command[0], env["PATH"], directory, mounts)
        return Launch(command, env, directory, self._jail(directory, wanted, mounts))

    def _variables(self, variables: Mapping[str, str], mounts: Sequence[Mount]) -> dict[str, str]:
        return {
            "HOME": str(self._home),
            "HOSTNAME": self._hostname,
            "LANG": "C.UTF-8",
            "TMPDIR": str(TMP if self._host.bwrap else self._tmp),
            **variables,
            "PATH": f"{self._host.shims}:{variables.get('PATH', SYSTEM_PATH)}",
            MARKER_VARIABLE: os.environ.get(MARKER_VARIABLE, ""),
        }

    def _require_program(self, program: str, path: str, directory: Path, mounts: Sequence[Mount]) -> None:
        # It may be a file that only the pod sees: in its own /tmp, its working directory or a volume.
        if "/" in program:
            candidates = [directory / program, self._private(Path(program))]
        else:
            candidates = [Path(entry, program) for entry in path.split(os.pathsep)]
        if not any(shutil.which(place) for each in candidates for place in self._places(each, mounts)):
            raise FileNotFoundError(f"{program}: no such executable on this machine (the image is not used)")

    def _places(self, path: Path, mounts: Sequence[Mount]) -> list[Path]:
        """Where on this machine a container's file may be."""
        return [locate(path, mounts) or path]

    def _working_directory(self, wanted: Path, mounts: Sequence[Mount]) -> Path:
        if in_volume := locate(wanted, mounts):
            return in_volume
        hidden = any(wanted.is_relative_to(path) for path in self._host.hidden)
        return wanted if os.access(wanted, os.X_OK) and not hidden else self._private(wanted)

    def _private(self, path: Path) -> Path:
        """Where the pod keeps a path that the machine lacks or hides from it."""
        if path.is_relative_to(TMP):
            return self._tmp / path.relative_to(TMP)
        return self._root / "files" / str(path).lstrip("/")

    def _jail(self, directory: Path, working_dir: Path | None, mounts: Sequence[Mount]) -> list[str]:
        """The machine's files read-only, less /tmp and the stack's credentials."""
        if self._host.bwrap is None:
            return []
        own = self._own_mounts(mounts)
        if working_dir and directory == self._private(working_dir):
            own.append(Mount(directory, working_dir))
        jail: list[str | Path] = [self._host.bwrap, "--die-with-parent", "--new-session"]
        jail += ["--unshare-pid", "--unshare-ipc", "--unshare-uts", "--hostname", self._hostname]
        jail += file_system(
            hidden=self._host.stack_directory, own=own, volumes=mounts, root=self._writable_root()
        )
        return [str(word) for word in (*jail, "--chdir", working_dir or directory)]

    def _own_mounts(self, mounts: Sequence[Mount]) -> list[Mount]:
        shims = self._host.shims
        return [Mount(self._tmp, TMP), Mount(shims, shims, read_only=True), Mount(self._root, self._root)]

    def _writable_root(self) -> WritableRoot | None:
        return None
