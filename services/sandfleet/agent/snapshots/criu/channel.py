"""What the agent and its supervisor share: a folder that only root can enter, and a socket in it."""

import json
import os
import shutil
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sandfleet.envd.pod import CRIU_DIRECTORY

FOLDER = Path(CRIU_DIRECTORY)
DUMP = FOLDER / "dump"
SOCKET = str(FOLDER / "socket")
ANSWER_SECONDS = 30
MAX_MESSAGE_BYTES = 2**16
MAX_DESCRIPTORS = 2

Message = dict[str, Any]


def new_socket() -> socket.socket:
    made = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    made.settimeout(ANSWER_SECONDS)
    return made


def send(connection: socket.socket, message: Message, sockets: Sequence[int] = ()) -> None:
    socket.send_fds(connection, [json.dumps(message).encode()], sockets)


def receive(connection: socket.socket) -> tuple[Message, list[socket.socket]]:
    text, descriptors, _, _ = socket.recv_fds(connection, MAX_MESSAGE_BYTES, MAX_DESCRIPTORS)
    if not text:
        raise ConnectionResetError("the channel between the agent and its supervisor has closed")
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return json.loads(text), [socket.socket(fileno=each) for each in descriptors]


def clear_dump() -> None:
    shutil.rmtree(DUMP, ignore_errors=True)
    DUMP.mkdir(0o700, exist_ok=True)
