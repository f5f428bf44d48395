"""Process 1 of a sandbox with CRIU. It runs the agent, and dumps or replaces it when that asks.

**A dump.** The agent hands over its listening socket, which is bound to this Pod's address, and stops itself.
Once it is continued it asks for the outcome, and gets the socket back.

**A restore.** The agent hands over its socket and the caller's connection, and is killed with all that it
runs. The restored agent is where the dump left it, so it asks for the outcome too, and gets the new socket.
"""

import json
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from sandfleet.agent.snapshots.criu import channel
from sandfleet.agent.snapshots.criu.program import Criu
from sandfleet.agent.snapshots.criu.tree import exit_code, start_tree
from sandfleet.agent.snapshots.errors import Refusal
from sandfleet.agent.snapshots.freezer import read_process
from sandfleet.envd.pod import CRIU_SUPERVISED_VARIABLE

FORWARDED = (
    *(signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH),
)
POLL_SECONDS = 0.002
# It has some of what every sandbox has: another user, threads, sockets, a terminal and a file in memory.
TRIAL = """
import ctypes, os, signal, socket, threading
os.setuid(1000)
kept = socket.create_server(("127.0.0.1", 0)), socket.socketpair(), os.openpty()
ctypes.CDLL(None).memfd_create(b"trial", 0)
threading.Thread(target=signal.pause, daemon=True).start()
os.kill(os.getpid(), signal.SIGSTOP)
"""


def supervise() -> NoReturn:
    try:
        if os.getpid() != 1:
            raise Refusal("the agent must be the container's first process, so start it with exec")
        channel.FOLDER.chmod(0o700)  # A dump holds the claim's tokens.
        criu = Criu()
        _try_out(criu)
        supervisor = Supervisor(criu)
    except (Refusal, OSError) as error:
        sys.exit(f"The agent cannot start: its pool has agent.criu, but {error}")
    supervisor.run()


def _try_out(criu: Criu) -> None:
    """So that the Pod never gets ready where a pause would fail. `criu check` passes in such places."""
    channel.clear_dump()
    trial = start_tree(lambda: _spawn([sys.executable, "-I", "-S", "-c", TRIAL], {}))
    _wait_until_stopped(trial.main)
    criu.dump(trial)
    os.kill(trial.main, signal.SIGKILL)
    os.waitpid(trial.root, 0)
    restored = criu.restore()
    _wait_until_stopped(restored.main)
    os.kill(restored.main, signal.SIGCONT)
    if code := exit_code(os.waitpid(restored.root, 0)[1]):
        raise Refusal(f"a process that criu restored ended with code {code}")
    channel.clear_dump()


class Supervisor:
    def __init__(self, criu: Criu) -> None:
        self._criu = criu
        self._requests = channel.new_socket()
        with suppress(FileNotFoundError):
            os.unlink(channel.SOCKET)
        self._requests.bind(channel.SOCKET)
        self._requests.listen()
        # Signals wait in a pipe, so that none reaches the agent in the middle of a dump.
        self._signals, wake_up = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake_up)
        for number in (*FORWARDED, signal.SIGCHLD):
            signal.signal(number, lambda *_: None)
        self._start_agent()

    def run(self) -> NoReturn:
        while True:
            ready, _, _ = select.select([self._signals, self._requests.fileno()], [], [])
            self._reap()
            if self._signals in ready:
                for number in filter(FORWARDED.__contains__, os.read(self._signals, 256)):
                    with suppress(ProcessLookupError):
                        os.kill(self._tree.main, number)
            if self._requests.fileno() in ready:
                self._serve()

    def _start_agent(self) -> None:
        command = [sys.executable, *sys.orig_argv[1:]]
        self._tree = start_tree(lambda: _spawn(command, {CRIU_SUPERVISED_VARIABLE: "true"}))

    def _reap(self) -> None:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == self._tree.root:
                sys.exit(exit_code(ended[1]))

    def _serve(self) -> None:
        with self._requests.accept()[0] as connection:
            connection.settimeout(channel.ANSWER_SECONDS)
            request, sockets = channel.receive(connection)
        if request["action"] == "dump":
            self._dump(*sockets)
        else:
            self._replace_agent(request, *sockets)

    def _dump(self, listener: socket.socket) -> None:
        failure = None
        try:
            _wait_until_stopped(self._tree.main)
            channel.clear_dump()
            self._criu.dump(self._tree)
        except (Refusal, OSError) as error:
            failure = str(error)
        with listener:
            self._continue_agent({"failure": failure}, listener)

    def _replace_agent(
        self, request: channel.Message, listener: socket.socket, caller: socket.socket
    ) -> None:
        failure = None
        with listener:
            try:
                _kill_all_others()
                self._tree = self._criu.restore()
                _wait_until_stopped(self._tree.main)
                channel.clear_dump()
                self._continue_agent({"boot": request["boot"]}, listener)
            except (Refusal, OSError, ValueError, KeyError) as error:
                failure = f"the sandbox's processes could not be restored: {error}"
        if failure:
            _kill_all_others()
            channel.clear_dump()
            self._start_agent()
        with caller, suppress(OSError):
            caller.settimeout(channel.ANSWER_SECONDS)
            caller.sendall(http_answer(request["headers"], failure))

    def _continue_agent(self, outcome: channel.Message, listener: socket.socket) -> None:
        """Returns once it serves again."""
        os.kill(self._tree.main, signal.SIGCONT)
        with self._requests.accept()[0] as connection:
            connection.settimeout(channel.ANSWER_SECONDS)
            channel.send(connection, outcome, [listener.fileno()])
            channel.receive(connection)


def http_answer(headers: dict[str, str], failure: str | None) -> bytes:
    """To a restore, in place of the agent that took the request."""
    status, body = "204 No Content", b""
    if failure:
        status, body = "400 Bad Request", json.dumps({"code": 400, "message": failure}).encode()
        headers = headers | {"Content-Type": "application/json", "Content-Length": str(len(body))}
    lines = [f"HTTP/1.1 {status}", *map(": ".join, headers.items()), "Connection: close", "", ""]
    return "\r\n".join(lines).encode() + body


def _spawn(command: list[str], variables: dict[str, str]) -> int:
    """In a session of its own."""
    if not (pid := os.fork()):
        os.setsid()
        os.execve(command[0], command, os.environ | variables)
    return pid


def _kill_all_others() -> None:
    def are_gone() -> bool:
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        try:
            os.kill(-1, signal.SIGKILL)
        except ProcessLookupError:
            return True
        return False

    assert os.getpid() == 1  # Then they are those of this container's PID namespace.
    _wait_until(are_gone, "the new Pod's own processes did not end")


def _wait_until_stopped(pid: int) -> None:
    def is_stopped() -> bool:
        if not (process := read_process(pid)) or process.state == b"Z":
            raise Refusal(f"process {pid} has ended")
        return bool(process.state == b"T")

    _wait_until(is_stopped, f"process {pid} did not stop")


def _wait_until(is_done: Callable[[], bool], problem: str) -> None:
    deadline = time.monotonic() + channel.ANSWER_SECONDS
    while not is_done():
        if time.monotonic() > deadline:
            raise Refusal(f"{problem} within {channel.ANSWER_SECONDS} s")
        time.sleep(POLL_SECONDS)
