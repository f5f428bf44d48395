"""Runs a module of the agent's in a child process, whatever the sandbox has done to `python3` since."""

import os
import sys

# Found as the agent starts. `sys.executable` leads there through links, which users replace.
_PROGRAM = os.path.realpath(sys.executable)


def command_for(module: str, *arguments: str) -> list[str]:
    """Calls the module's `main`. Without `site`, no .pth file that was installed meanwhile is run."""
    code = f"import sys; sys.path[:] = {sys.path!a}; from {module} import main; main(*sys.argv[1:])"
    return [_PROGRAM, "-I" if sys.flags.isolated else "-P", "-S", "-c", code, *arguments]
