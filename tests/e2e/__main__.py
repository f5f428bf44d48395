"""`make e2e`: downloads what is missing, then runs pytest on tests/e2e in throwaway namespaces."""

import argparse
import os
import shutil
import signal
import sys
from pathlib import Path

from sandfleet.devstack.errors import StackError
from tests.e2e.downloads import download_everything
from tests.e2e.namespaces import fresh_state, run_isolated
from tests.e2e.places import LOGS

RUN_SECONDS = 5400


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.e2e", epilog="Other arguments go to pytest.", allow_abbrev=False
    )
    parser.add_argument("--logs", type=Path, help="a folder that gets the logs of the node and its pods")
    parser.add_argument("--layers", type=Path, help="a folder that keeps image layers for the next run")
    options, for_pytest = parser.parse_known_args()
    if sys.platform != "linux" or os.geteuid():
        sys.exit("A real kubelet needs Linux and root.")
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    os.umask(0o022)
    command = ["pytest", "tests/e2e", "-p", "no:cacheprovider", "-v", *for_pytest]
    if options.layers:
        command.append(f"--layers={options.layers.resolve()}")
    with fresh_state():
        try:
            download_everything()
            return run_isolated(command, RUN_SECONDS)
        finally:
            if options.logs:
                shutil.copytree(LOGS, options.logs, dirs_exist_ok=True)


try:
    sys.exit(main())
except StackError as error:
    sys.exit(f"Error: {error}")
except KeyboardInterrupt:
    sys.exit(130)
