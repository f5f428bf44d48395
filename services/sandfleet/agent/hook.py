"""`python -m sandfleet.agent.hook [COMMAND...]`: a postStart hook that leaves the agent running.

A hook has its container's user and environment, and runs at each start, whatever the image and its
entrypoint are. This one returns once the agent listens, after COMMAND if the template had a hook of its own.
"""

import ctypes
import os
import select
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from sandfleet.agent.loading import load_main
from sandfleet.envd.pod import INJECTED_VARIABLE

START_SECONDS = 120
RESTART_SECONDS = 1
CONTAINER_LOG = "/proc/1/fd/1"
PR_SET_CHILD_SUBREAPER = 36
STDIN, STDOUT, STDERR = range(3)


def main(command: list[str]) -> None:
    _undo_locale_coercion()
    listening, announce = os.pipe()
    if not (supervisor := os.fork()):
        os.close(listening)
        _supervise(announce)
    os.close(announce)
    answered = select.select([listening], [], [], START_SECONDS)[0]
    if not (answered and os.read(listening, 1)):
        os.killpg(supervisor, signal.SIGKILL)
        sys.exit(f"The agent {'ended before it listened' if answered else f'took over {START_SECONDS} s'}.")
    if command:
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, which exec would keep.
        try:
            os.execvp(command[0], command)
        except OSError as error:
            sys.exit(f"The template's postStart hook cannot run {command[0]}: {error.strerror}")


def _undo_locale_coercion() -> None:
    """Python may have set LC_CTYPE to a locale that its own libc has and the image's lacks."""
    entries = Path("/proc/self/environ").read_bytes().split(b"\0")
    os.environ.pop("LC_CTYPE", None)
    for name, _, value in (entry.partition(b"=") for entry in entries):
        if name == b"LC_CTYPE":
            os.environb[name] = value


def _supervise(announce: int | None) -> NoReturn:
    """The kubelet does not watch the agent, and the image's process 1 may not reap its orphans."""
    os.setsid()
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    os.environ.pop(INJECTED_VARIABLE, None)
    os.dup2(os.open(os.devnull, os.O_RDONLY), STDIN)
    os.dup2(_open_log(), STDOUT)
    while True:
        if not (agent := os.fork()):
            _run_agent(announce)
        if announce is not None:
            _let_go(announce)
            announce = None
        while (ended := os.wait())[0] != agent:
            pass
        code = os.waitstatus_to_exitcode(ended[1])
        with suppress(OSError):
            os.write(STDOUT, f"The agent ended with code {code}, and starts again.\n".encode())
        time.sleep(RESTART_SECONDS)


def _open_log() -> int:
    try:
        return os.open(CONTAINER_LOG, os.O_WRONLY | os.O_APPEND | os.O_NOCTTY)
    except OSError:  # Process 1 has become another user.
        return os.open(os.devnull, os.O_WRONLY)


def _run_agent(announce: int | None) -> NoReturn:
    """Until it listens, its errors are the hook's, which the Pod's events show."""

    def on_listening() -> None:
        if announce is not None:
            os.write(announce, b".")
            _let_go(announce)

    load_main()([], on_listening)


def _let_go(announce: int) -> None:
    """The runtime waits for all who hold the hook's output."""
    os.dup2(STDOUT, STDERR)
    os.close(announce)


if __name__ == "__main__":
    main(sys.argv[1:])
