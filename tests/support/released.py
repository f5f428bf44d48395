"""The code of the released commit, taken from the repository's history."""

import io
import subprocess
import sys
import tarfile
from pathlib import Path

from sandfleet.devstack.processes import inherited_env

RELEASE = "f902f58"
REPOSITORY = Path(__file__).parents[2]
# The installed entry points are today's, and name more than these.
SERVICES = (
    *("watcher", "pool-scaler", "pod-keeper", "claimer", "route-keeper", "gateway", "e2b-api"),
    *("cluster-synchro", "search", "reflector", "sharder"),
)


def source_of(directory, commit=RELEASE):
    """Unpacks it, and returns the variable that puts it ahead of ours."""
    archive = subprocess.check_output(["git", "archive", commit, "libs", "services"], cwd=REPOSITORY)
    with tarfile.open(fileobj=io.BytesIO(archive)) as source:
        source.extractall(directory, filter="data")
    return {"PYTHONPATH": f"{directory}/libs:{directory}/services"}


def released_runner(directory, nats_program=None, commit=RELEASE):
    """A function that runs Python with the released source ahead of ours, and returns its output."""
    source = source_of(directory, commit)

    def run(*arguments, env=None):
        env = inherited_env() | (env or {}) | source
        if nats_program:
            env["PATH"] = f"{Path(nats_program).parent}:{env['PATH']}"
        env.pop("PYTHONDONTWRITEBYTECODE", None)
        done = subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run
