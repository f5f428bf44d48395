"""Starts one kernel and speaks Jupyter's protocol to it, so that results never pass through the agent whole.

It writes `lines.END` when the kernel is ready. Then, for each line of input, `{"code", "settings"}`, it
writes that cell's lines and `lines.END`. It ends with its input or with the kernel.
"""

import json
import os
import queue
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from typing import Any

import zmq
from jupyter_client.blocking.client import BlockingKernelClient
from jupyter_client.connect import write_connection_file

from sandfleet.agent.interpreter import lines

POLL_SECONDS = 0.2
KEEPALIVE_SECONDS = 20
KERNEL_COMMAND = (
    *(sys.executable, "-P", "-Xfrozen_modules=off", "-m", "sandfleet.agent.interpreter.kernel_app"),
    *("-f", "./connection.json", "--HistoryManager.hist_file=:memory:"),
)


class Bridge:
    def __init__(self) -> None:
        """The kernel's sockets are files in the working directory, so that no port takes code."""
        _, connection = write_connection_file(
            "connection.json", transport="ipc", ip="kernel", key=secrets.token_hex(32).encode()
        )
        self._kernel = subprocess.Popen(
            KERNEL_COMMAND,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,  # It echoes what cells print, which belongs in no log.
            stderr=subprocess.DEVNULL,
            env=os.environ | {"JPY_PARENT_PID": str(os.getpid())},
        )
        context = zmq.Context()
        context.setsockopt(zmq.RCVHWM, lines.QUEUED_MESSAGES)
        self._client = BlockingKernelClient(context=context)
        self._client.load_connection_info(connection)
        self._client.start_channels(stdin=False, hb=False, control=False)

    def wait_ready(self) -> None:
        """Output is lost until our subscription has reached the kernel, so ask until some arrives."""
        self._client.kernel_info()
        while not self._receive(self._client.shell_channel):
            pass
        while not self._receive(self._client.iopub_channel):
            self._client.kernel_info()

    def next_request(self) -> bytes:
        """Discards what threads and servers print between cells, or they would stall on a full queue."""
        output, poller = self._client.iopub_channel.socket, zmq.Poller()
        for source in (sys.stdin.fileno(), output):
            poller.register(source, zmq.POLLIN)
        while sys.stdin.fileno() not in dict(poller.poll()):
            output.recv_multipart()
        return sys.stdin.buffer.readline()

    def run(self, code: str, settings: dict[str, Any]) -> None:
        content = {"code": code, "silent": False, "allow_stdin": False, "stop_on_error": False}
        request = self._client.session.msg("execute_request", content, metadata=settings)
        self._client.shell_channel.send(request)
        written_at = time.monotonic()
        while True:
            message = self._receive(self._client.iopub_channel)
            output = lines.KEEPALIVE if time.monotonic() - written_at > KEEPALIVE_SECONDS else b""
            if message and message["parent_header"].get("msg_id") == request["msg_id"]:
                if message["content"].get("execution_state") == "idle":
                    break
                output += lines.line_for(message["msg_type"], message["content"])
            if output:
                _write(output)
                written_at = time.monotonic()
        while self._client.shell_channel.msg_ready():  # Replies only repeat what the output has said.
            self._client.shell_channel.get_msg()

    def _receive(self, channel: Any) -> dict[str, Any] | None:
        with suppress(queue.Empty):
            return dict(channel.get_msg(timeout=POLL_SECONDS))
        if (code := self._kernel.poll()) is not None:
            sys.exit(f"A kernel has ended with code {code}")
        return None


def _write(output: bytes) -> None:
    sys.stdout.buffer.write(output)
    sys.stdout.buffer.flush()


def main() -> None:
    signal.signal(signal.SIGINT, lambda *_: None)  # An interrupt goes to the group but is for the kernel.
    with tempfile.TemporaryDirectory(prefix="kernel-") as directory:  # Connected sockets outlast it.
        os.chdir(directory)
        bridge = Bridge()
        bridge.wait_ready()
    _write(lines.END)
    while request := bridge.next_request():
        bridge.run(**json.loads(request))
        _write(lines.END)


if __name__ == "__main__":
    main()
