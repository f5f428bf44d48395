"""The firewall's own sockets."""

import asyncio
import errno
import socket
from collections.abc import Callable
from contextlib import ExitStack

# The ruleset lets whatever has this mark through. Setting it takes NET_ADMIN or NET_RAW.
OWN_MARK = 0x53460001
BACKLOG = 512
BIND_ATTEMPTS = 50


def marked_socket(family: int, kind: int = socket.SOCK_STREAM) -> socket.socket:
    """A non-blocking socket that the ruleset does not judge. Its user must ask the policy."""
    made = socket.socket(family, kind | socket.SOCK_NONBLOCK)
    try:
        made.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, OWN_MARK)
    except OSError:
        made.close()
        raise
    return made


def listen_on_loopback(port: int, *kinds: int) -> list[socket.socket]:
    """Sockets of each kind on one port, for IPv4 and, where the Pod has it, for IPv6."""
    hosts = ["127.0.0.1", *(["::1"] if _has_ipv6() else [])]
    return _on_free_port(port, [(host, kind) for host in hosts for kind in kinds], _plain_socket)


def listen_everywhere(port: int) -> socket.socket:
    return _on_free_port(port, [("::" if _has_ipv6() else "0.0.0.0", socket.SOCK_STREAM)], marked_socket)[0]


async def accept(listener: socket.socket) -> socket.socket:
    """It always yields to the loop, and waits out a lack of descriptors or memory."""
    await asyncio.sleep(0)
    while True:
        try:
            return (await asyncio.get_running_loop().sock_accept(listener))[0]
        except OSError:
            await asyncio.sleep(0.1)


def _plain_socket(family: int, kind: int) -> socket.socket:
    return socket.socket(family, kind | socket.SOCK_NONBLOCK)


def _on_free_port(
    preferred: int, places: list[tuple[str, int]], make: Callable[[int, int], socket.socket]
) -> list[socket.socket]:
    """User code may have taken the preferred port while the firewall restarted."""
    for port in (preferred, *[0] * BIND_ATTEMPTS):
        with ExitStack() as opened:
            bound = []
            try:
                for host, kind in places:
                    made = opened.enter_context(
                        make(socket.AF_INET6 if ":" in host else socket.AF_INET, kind)
                    )
                    _bind(made, host, port)
                    port = made.getsockname()[1]
                    bound.append(made)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            else:
                opened.pop_all()
                return bound
    raise OSError(errno.EADDRINUSE, "no port is free")


def _bind(made: socket.socket, host: str, port: int) -> None:
    if host == "::":
        made.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, False)
    if made.type == socket.SOCK_STREAM:  # For UDP, this option would let user code share the port.
        made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
    made.bind((host, port))
    if made.type == socket.SOCK_STREAM:
        made.listen(BACKLOG)


def _has_ipv6() -> bool:
    try:
        with socket.socket(socket.AF_INET6, socket.SOCK_DGRAM) as probe:
            probe.bind(("::1", 0))
    except OSError:
        return False
    return True
