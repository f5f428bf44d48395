"""Runs the bridge for Jupyter's kernels on this Python if it can, and else on the next that is named."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec

from .bridge import refuse
from .launch import command


def main() -> None:
    if find_spec("ipykernel") and find_spec("jupyter_client"):
        import_module(".jupyter", __package__).main()
    elif others := sys.argv[1:]:
        os.execv(others[0], command(others[0], "jupyter_launch", *others[1:]))
    else:
        refuse("to run Python or a Jupyter kernel, the sandbox's python3 needs the package ipykernel")
