"""Starts Sandfleet's programs by forking a process that has already imported the libraries.

Those imports take a second of CPU, and the tests start services and the command a thousand times. What is
forked is a process like any other, which can be killed or frozen. The demos start every service afresh.
"""

import asyncio
import functools
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

# No service is among them, since each would bring its metrics into all the others.
PRELOADED = (
    "sandfleet.cli.main",
    "sandfleet.runtime.main",
    "sandfleet.inventory.store",
    "kubernetes.utils",
    "uvloop",
)
# These take effect as Python starts or imports, which is too early for a fork.
START_VARIABLES = ("PYTHONPATH", "SSL_CERT_FILE")
MAX_REQUEST_BYTES = 200_000


@functools.cache
def _server():
    """Its socket. It ends when this process does."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, "-P", "-u", __file__]
        process = subprocess.Popen(command, stdin=theirs, stdout=subprocess.DEVNULL, start_new_session=True)
    return ours, process


def can_fork(env):
    return all(env.get(name) == os.environ.get(name) for name in START_VARIABLES)


def start(module, arguments, env, cwd, stdout, stderr):
    """Like `python -m`. Returns the pid, and a file in which a line with the exit code will appear."""
    request = {"module": module, "arguments": list(map(str, arguments)), "env": dict(env), "cwd": str(cwd)}
    ours, theirs = socket.socketpair()
    with ours, theirs:
        descriptors = [theirs.fileno(), stdout.fileno(), stderr.fileno()]
        socket.send_fds(_server()[0], [json.dumps(request).encode()], descriptors)
        report = ours.makefile()
    return int(report.readline()), report


async def run(module, arguments, env):
    """The exit code, standard output and standard error."""
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        pid, report = await asyncio.to_thread(start, module, arguments, env, Path.cwd(), out, err)
        with report:
            try:
                code = int(await asyncio.to_thread(report.readline))
            except BaseException:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
                raise
        out.seek(0)
        err.seek(0)
        return code, out.read(), err.read()


def _serve():
    """Returns only in a forked process, with the request that it is to run."""
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=0) as requests:
        while True:
            request, descriptors, *_ = socket.recv_fds(requests, MAX_REQUEST_BYTES, 3)
            if not request:
                sys.exit()
            if os.fork() == 0:
                break
            for descriptor in descriptors:
                os.close(descriptor)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    report, stdout, stderr = descriptors
    for source, target in ((os.open(os.devnull, os.O_RDONLY), 0), (stdout, 1), (stderr, 2)):
        os.dup2(source, target)
        os.set_inheritable(target, True)
    if pid := os.fork():
        # This process stays only to collect the exit code, which a service's starter does not wait for.
        with suppress(BrokenPipeError):
            os.write(report, b"%d\n" % pid)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        with suppress(BrokenPipeError):
            os.write(report, b"%d\n" % code)
        os._exit(0)
    for descriptor in descriptors:
        os.close(descriptor)
    return json.loads(request)


def _become(module, arguments, env, cwd):
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _become(**_serve())
