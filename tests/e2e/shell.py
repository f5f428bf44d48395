"""Running a program to its end."""

import shlex
import subprocess
import time
from contextlib import contextmanager

from sandfleet.devstack.errors import StackError

TAIL_CHARS = 4000


def run(*command, seconds=120, check=True, **options):
    """Its standard output. Options are those of `subprocess.run`."""
    words = [str(word) for word in command]
    if "input" not in options:
        options["stdin"] = subprocess.DEVNULL
    try:
        done = subprocess.run(words, capture_output=True, text=True, timeout=seconds, **options)
    except FileNotFoundError:
        raise StackError(f"{words[0]} is not on PATH") from None
    except subprocess.TimeoutExpired:
        raise StackError(f"`{shlex.join(words)}` took more than {seconds} s") from None
    if check and done.returncode:
        output = done.stdout[-TAIL_CHARS:] + done.stderr[-TAIL_CHARS:]
        raise StackError(f"`{shlex.join(words)}` ended with code {done.returncode}:\n{output}")
    return done.stdout


@contextmanager
def step(what):
    print(f"{what}...", end=" ", flush=True)
    began = time.monotonic()
    try:
        yield
    finally:
        print(f"{time.monotonic() - began:.0f} s", flush=True)
