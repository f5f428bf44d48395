"""`python -m sandfleet.devstack.which PROGRAM` prints where it is, and fetches it if need be."""

import sys
import tempfile
from functools import partial
from pathlib import Path

from sandfleet.devstack.errors import StackError
from sandfleet.devstack.programs import PACKAGES, find_programs


def which(program: str) -> str:
    packages = [package for package in PACKAGES.values() if program in package.programs]
    if not packages:
        raise StackError(f"no known package has the program {program!r}")
    with tempfile.TemporaryDirectory() as scratch:
        found = find_programs(packages, Path(scratch, "fetch.log"), partial(print, file=sys.stderr))
    return found[program]


if __name__ == "__main__":
    try:
        print(which(sys.argv[1]))
    except StackError as error:
        sys.exit(str(error))
