"""How a container gets a listener from the local stack's node, whose network its Pod does not share."""

import os
import socket

from sandfleet.envd.pod import AGENT_PORT, LISTENER_VARIABLE

WAIT_SECONDS = 30


def listener_from_node(variable: str = LISTENER_VARIABLE, port: int = AGENT_PORT) -> socket.socket | None:
    """None on any other node."""
    if not (name := os.environ.get(variable)):
        return None
    with socket.socket(socket.AF_UNIX) as node:
        node.settimeout(WAIT_SECONDS)
        node.connect(f"\0{name}")
        _, descriptors, _, _ = socket.recv_fds(node, 1, 1)
    if not descriptors:
        raise OSError(f"the node cannot listen on port {port} of the Pod's address; its log says why")
    os.set_inheritable(descriptors[0], False)
    return socket.socket(fileno=descriptors[0])
