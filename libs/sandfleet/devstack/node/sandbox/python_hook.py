"""Puts the stack's packages behind a sandbox's own. Each start of the sandbox's Python imports a copy."""

import site
import sys

AGENT_MODULES = (
    "sandfleet.agent",
    "sandfleet.agent.csi.call",
    "sandfleet.agent.snapshots.worker",
    "sandfleet.cli",
)


def add(site_directories: list[str], paths: list[str]) -> None:
    site.PREFIXES.clear()  # The machine's packages are let in only so that pip allows --user.
    options = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
    if sys.argv[0] == "-m" and options[-1] in AGENT_MODULES:
        # The agent sees nothing that the sandbox installs, so no install can break it.
        del sys.path[sys.path.index(__file__.rpartition("/")[0]) :]
        site.ENABLE_USER_SITE = False
    else:
        site.addsitedir(site.getusersitepackages())
    for directory in site_directories:
        site.addsitedir(directory)
    sys.path += [path for path in paths if path not in sys.path]
