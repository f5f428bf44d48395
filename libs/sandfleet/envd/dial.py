"""How a caller is given its connection to a Pod, where it cannot dial the Pod's address itself."""

import socket
from collections.abc import Awaitable, Callable

Dial = Callable[[str, int], Awaitable[socket.socket]]
"""From an address and a port to a connected, non-blocking socket. It raises `OSError`."""
