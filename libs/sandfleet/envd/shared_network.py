"""Keeps a local Pod that shares the machine's network apart from the machine's own servers.

Such a Pod has an address in 127/8, where every server that listens on all addresses answers too.
"""

import socket

_UNUSED_ADDRESS = "127.0.0.254"


def may_be_the_machines(pod_address: str, port: int) -> bool:
    """For a port that has just taken a connection at the address of a Pod in this process's network."""
    if not pod_address.startswith("127."):
        return False
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((_UNUSED_ADDRESS, port))
        except OSError:  # A server has it on all addresses, or it is privileged, and so no Pod's.
            return True
    return False


def wildcard_problem(port: int) -> str:
    return (
        f"the server on port {port} listens on all addresses, so it may be this machine's own: "
        "a sandbox that shares the machine's network must listen on $POD_IP"
    )
