"""The tree of processes that CRIU dumps. Its root only adopts orphans, and ends with the main process.

Without that root, a server that was left in the background would be process 1's, and outside the tree. CRIU
makes such orphans again before it gives a process the right to adopt them. So each restore runs under a new
root, which then ends the restored one.
"""

import ctypes
import json
import os
import signal
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from sandfleet.agent.snapshots.errors import Refusal

PR_SET_CHILD_SUBREAPER = 36
FIRST_OWN_DESCRIPTOR = 3


class ProcessTree(NamedTuple):
    root: int
    main: int


def start_tree(start_main: Callable[[], int]) -> ProcessTree:
    """`start_main` runs in the root, which is our child, and returns a pid."""
    reading, writing = os.pipe()
    if not (root := os.fork()):
        try:
            _be_root(start_main, writing)
        finally:
            os._exit(1)
    os.close(writing)
    with open(reading, "rb") as report:
        outcome = json.loads(report.read() or b'"the root of its processes has ended"')
    if isinstance(outcome, str):
        os.waitpid(root, 0)
        raise Refusal(outcome)
    return ProcessTree(root, outcome)


def exit_code(status: int) -> int:
    """As a shell reports it."""
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code


def _be_root(start_main: Callable[[], int], report: int) -> NoReturn:
    signal.set_wakeup_fd(-1)
    os.setsid()
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        main = start_main()
    except (Refusal, OSError) as error:
        os.write(report, json.dumps(str(error)).encode())
        os._exit(1)
    os.write(report, json.dumps(main).encode())
    os.closerange(FIRST_OWN_DESCRIPTOR, max(map(int, os.listdir("/proc/self/fd"))) + 1)
    while (ended := os.wait())[0] != main:
        pass
    os._exit(exit_code(ended[1]))
