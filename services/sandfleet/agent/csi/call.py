"""One call to a CSI node plugin, in a process of its own so that gRPC does not stay in the agent's memory.

Arguments: the socket and the method. Input: the request in JSON. Output: gRPC's status code and its details.
"""

import json
import os
import sys
from pathlib import Path

import grpc

from sandfleet.agent.csi.messages import encode_request
from sandfleet.envd.messages import MOUNT_SECONDS

OPTIONS = (
    ("grpc.default_authority", "localhost"),  # Some servers refuse a socket's path as the authority.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
)


def call(socket: Path, method: str, request: bytes) -> str:
    os.chdir(socket.parent)  # A socket's address holds only 107 bytes.
    with grpc.insecure_channel(f"unix:{socket.name}", OPTIONS) as channel:
        send: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(f"/csi.v1.Node/{method}")
        try:
            send(request, timeout=MOUNT_SECONDS, wait_for_ready=True)
        except grpc.RpcError as error:
            return f"{error.code().name} {error.details()}"
    return "OK"


if __name__ == "__main__":
    socket, method = sys.argv[1:]
    outcome = call(Path(socket), method, encode_request(method, json.load(sys.stdin.buffer)))
    sys.stdout.buffer.write(outcome.encode(errors="replace"))
