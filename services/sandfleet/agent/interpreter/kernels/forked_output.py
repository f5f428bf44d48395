"""Takes the output of a cell's forked children on a Unix socket. Jupyter would listen on 127.0.0.1."""

import os
from typing import Any

import zmq
from ipykernel.iostream import IOPubThread
from zmq.eventloop.zmqstream import ZMQStream

LINGER_MILLISECONDS = 3000


class UnixIOPubThread(IOPubThread):
    def _setup_pipe_in(self) -> None:
        self._pipe_uuid = os.urandom(16)  # A message that lacks it is dropped.
        self._address = f"ipc://@kernel-{os.urandom(8).hex()}"  # An abstract socket leaves no file behind.
        socket = self.socket.context.socket(zmq.PULL)
        socket.linger = 0
        socket.bind(self._address)
        self._pipe_in = ZMQStream(socket, self.io_loop)
        self._pipe_in.on_recv(self._handle_pipe_msg)

    def _setup_pipe_out(self) -> tuple[Any, Any]:
        context = zmq.Context()
        socket = context.socket(zmq.PUSH)
        socket.linger = LINGER_MILLISECONDS
        socket.connect(self._address)
        return context, socket
