"""Runs a command in throwaway namespaces, and removes all that it leaves."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from sandfleet.devstack.errors import StackError
from sandfleet.devstack.programs import cache_directory
from sandfleet.devstack.state import locked
from tests.e2e import cgroups
from tests.e2e.downloads import tools_environment
from tests.e2e.places import CACHE, LOGS, REPOSITORY, STATE

CGROUP_LIST = STATE / "cgroups.json"
KINDS = ("mount", "pid", "uts", "ipc", "cgroup")
# The namespaces put other folders over these.
COVERED = ("/run", "/var/lib", "/var/log", "/var/tmp")


@contextmanager
def fresh_state():
    for path in (CACHE, REPOSITORY, Path(sys.executable).resolve()):
        if any(map(path.is_relative_to, COVERED)):
            raise StackError(f"{path} must not be in {', '.join(COVERED)}, which the node replaces")
    CACHE.mkdir(mode=0o700, parents=True, exist_ok=True)
    with locked(CACHE, seconds=0, busy=f"another run is using {CACHE}"):
        _sweep()  # After a run that was killed.
        LOGS.mkdir(parents=True)
        try:
            yield
        finally:
            _sweep()


def isolating(module, *arguments, new_network=True):
    """The command that runs a Python module in new namespaces, which end with whoever started it."""
    kinds = (*KINDS, "net") if new_network else KINDS
    return [
        *("setpriv", "--pdeathsig", "KILL"),
        *("unshare", *(f"--{kind}" for kind in kinds), "--fork", "--kill-child", "--mount-proc"),
        *("catatonit", "--", sys.executable, "-m", "tests.e2e.isolate"),
        *(sys.executable, "-m", module, *map(str, arguments)),
    ]


def run_isolated(command, seconds):
    """The exit code of a module and its arguments. When it ends, or we do, so does every process inside."""
    folders = [each.current / f"sandfleet-e2e-{os.getpid()}" for each in cgroups.hierarchies()]
    CGROUP_LIST.write_text(json.dumps(list(map(str, folders))))
    for folder in folders:
        cgroups.create(folder)
    env = tools_environment() | {
        "LANG": "C.UTF-8",
        "SANDFLEET_CACHE_DIR": str(cache_directory()),
        "PYTHONDONTWRITEBYTECODE": "1",
    }
    with subprocess.Popen(
        isolating(*command),
        env=env,
        cwd=REPOSITORY,
        stdin=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=lambda: cgroups.join(folders),
    ) as outermost:
        try:
            return outermost.wait(seconds)
        except subprocess.TimeoutExpired:
            raise StackError(f"the run took more than {seconds} s") from None
        finally:
            outermost.kill()


def _sweep():
    if CGROUP_LIST.exists():
        for folder in json.loads(CGROUP_LIST.read_text()):
            cgroups.remove(Path(folder))
    if STATE.exists():
        shutil.rmtree(STATE)
