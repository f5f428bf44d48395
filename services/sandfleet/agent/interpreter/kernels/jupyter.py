"""Starts one of Jupyter's kernels, and speaks Jupyter's protocol to it."""

import os
import queue
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import zmq
from jupyter_client.blocking.client import BlockingKernelClient
from jupyter_client.connect import write_connection_file

from . import lines
from .assignments import ASSIGNMENTS, assignments
from .bridge import POLL_SECONDS, STDIN, Cell, Output, Start, interrupt_group, serve
from .launch import command

# Anyone who can connect can read a kernel's output. Previews reach 127.0.0.1 and ::1, but not this.
UNEXPOSED_ADDRESS = "127.0.0.2"
BIND_SECONDS = 20
REPLY_SECONDS = 1
FOLDER_PREFIX = ".sandfleet-k"  # Snapshots leave such a folder out, since it holds the kernel's key.
MAX_FOLDER_BYTES = 65  # The path of a Unix socket has at most 107.
# Only our own kernel waits for its reader. The others drop what does not fit.
QUEUED_MESSAGES_OF_OTHERS = 100_000
IPYTHON_ARGUMENTS = ("-f", "{connection_file}", "--HistoryManager.hist_file=:memory:")


class JupyterBridge:
    def __init__(self, start: Start) -> None:
        """With no `argv`, the kernel is our own IPython."""
        self._start = start
        self._is_ours = not start.argv
        # Without NO_COLOR, a result's text may hold a terminal's colours.
        self._environment = os.environ | ({} if self._is_ours else {"NO_COLOR": "1"} | start.variables)
        parent = None if len(os.fsencode(tempfile.gettempdir())) <= MAX_FOLDER_BYTES else "/tmp"
        with tempfile.TemporaryDirectory(
            prefix=FOLDER_PREFIX, dir=parent
        ) as folder:  # Connections outlast it.
            connection = self._launch(folder, "ipc", f"{folder}/socket")
            if not (self._is_ours or self._has_bound(Path(f"{folder}/socket-{connection['shell_port']}"))):
                self._kernel.kill()
                self._kernel.wait()
                connection = self._launch(folder, "tcp", UNEXPOSED_ADDRESS)
            self._connect(connection)

    def discard_until_input(self) -> None:
        output, poller = self._client.iopub_channel.socket, zmq.Poller()
        for source in (STDIN, output):
            poller.register(source, zmq.POLLIN)
        while STDIN not in dict(poller.poll()):
            output.recv_multipart()

    def interrupt(self) -> None:
        if self._start.interrupts_by_message:
            self._client.control_channel.send(self._client.session.msg("interrupt_request", {}))
        else:
            interrupt_group()

    def run(self, cell: Cell) -> None:
        output, language = Output(), self._start.language
        names = [] if self._is_ours else list(cell.cell_variables)
        if names and language not in ASSIGNMENTS:
            reason = f"a cell in {language} cannot have variables of its own; give them to the sandbox"
            output.write(lines.error_line("ValueError", reason))
            return
        if names:
            self._execute_silently(assignments(language, cell.cell_variables))
        settings = {"variables": cell.variables, "cell_variables": cell.cell_variables}
        for line in self._execute(cell.code, settings if self._is_ours else {}):
            output.write(line)
        if names:
            self._execute_silently(
                assignments(language, {name: self._environment.get(name) for name in names})
            )

    def _launch(self, folder: str, transport: str, address: str) -> Any:
        path, connection = write_connection_file(
            f"{folder}/{transport}.json", transport=transport, ip=address, key=secrets.token_hex(32).encode()
        )
        argv = self._start.argv or command(sys.executable, "ipython", *IPYTHON_ARGUMENTS)
        if argv[0] in ("python", "python3"):  # Jupyter takes these for its own Python.
            argv = [sys.executable, *argv[1:]]
        self._kernel = subprocess.Popen(
            [word.replace("{connection_file}", path) for word in argv],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,  # It echoes what cells print, which belongs in no log.
            stderr=subprocess.DEVNULL,
            env=self._environment | {"JPY_PARENT_PID": str(os.getpid())},
        )
        return connection

    def _has_bound(self, socket: Path) -> bool:
        """No kernelspec says whether its kernel knows Unix sockets."""
        deadline = time.monotonic() + BIND_SECONDS
        while not socket.exists() and self._kernel.poll() is None and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS / 10)
        return socket.exists()

    def _connect(self, connection: Any) -> None:
        """Output is lost until our subscription has reached the kernel, so ask until some arrives."""
        context = zmq.Context()
        context.setsockopt(zmq.RCVHWM, lines.QUEUED_MESSAGES if self._is_ours else QUEUED_MESSAGES_OF_OTHERS)
        self._client = BlockingKernelClient(context=context)
        self._client.load_connection_info(connection)
        self._client.start_channels(stdin=False, hb=False, control=self._start.interrupts_by_message)
        self._client.kernel_info()
        while not self._receive(self._client.shell_channel):
            pass
        while not self._receive(self._client.iopub_channel):
            self._client.kernel_info()

    def _execute_silently(self, code: str) -> None:
        for _ in self._execute(code, {}, silent=True):
            pass

    def _execute(self, code: str, metadata: dict[str, Any], *, silent: bool = False) -> Iterator[bytes]:
        """Yields the cell's lines, and an empty one for each pause."""
        content = {"code": code, "silent": silent, "store_history": not silent, "user_expressions": {}}
        content |= {"allow_stdin": False, "stop_on_error": False}
        request = self._client.session.msg("execute_request", content, metadata=metadata)
        self._client.shell_channel.send(request)
        has_failed = False
        while True:
            message = self._receive(self._client.iopub_channel)
            if not message or message["parent_header"].get("msg_id") != request["msg_id"]:
                yield b""
            elif message["content"].get("execution_state") == "idle":
                break
            else:
                has_failed |= message["msg_type"] == "error"
                yield lines.line_for(message["msg_type"], message["content"])
        reply = self._reply_to(request["msg_id"])
        if reply.get("status") == "error" and not has_failed:  # Some kernels say so only here.
            yield lines.line_for("error", reply)

    def _reply_to(self, request_id: str) -> dict[str, Any]:
        with suppress(queue.Empty):
            while True:
                message = self._client.shell_channel.get_msg(timeout=REPLY_SECONDS)
                if message["parent_header"].get("msg_id") == request_id:
                    return dict(message["content"])
        return {}

    def _receive(self, channel: Any) -> dict[str, Any] | None:
        with suppress(queue.Empty):
            return dict(channel.get_msg(timeout=POLL_SECONDS))
        if (code := self._kernel.poll()) is not None:
            sys.exit(f"A kernel has ended with code {code}")
        return None


def main() -> None:
    serve(JupyterBridge)
