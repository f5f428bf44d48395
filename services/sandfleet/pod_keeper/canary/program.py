"""What the canary's Pods run. A Pod gets this file's text, so it imports only the standard library.

The listener serves two ports alike. The probe may reach the first, and the policy must keep it from the
second. It dials no other address than the one that it is given.
"""

import contextlib
import select
import socket
import sys
import time
from pathlib import Path
from typing import NoReturn

ENFORCED = "enforced"
OPEN = "open"
UNREACHABLE = "unreachable"

GREETING = b"sandfleet-canary"
CONNECT_SECONDS = 0.7
GREETING_SECONDS = 5
PAUSE_SECONDS = 0.25
ROUNDS = 3


def listen(address: str, allowed_port: int, denied_port: int) -> NoReturn:
    """It greets on the allowed port only while the denied one takes connections at the same address."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    denied = socket.create_server((address, denied_port), family=family)
    allowed = socket.create_server((address, allowed_port), family=family)
    while True:
        ready = select.select([denied, allowed], [], [])[0][0]
        with contextlib.suppress(OSError), ready.accept()[0] as caller:
            if ready is allowed:
                socket.create_connection((address, denied_port), CONNECT_SECONDS).close()
            caller.sendall(GREETING)


def is_greeted(address: str, port: int) -> bool | None:
    """None if something takes the connection and stays silent. A mesh's proxy may take it and hang up."""
    try:
        connection = socket.create_connection((address, port), CONNECT_SECONDS)
    except OSError:
        return False
    with connection:
        connection.settimeout(GREETING_SECONDS)
        try:
            return connection.recv(len(GREETING), socket.MSG_WAITALL) == GREETING
        except TimeoutError:
            return None
        except OSError:
            return False


def probe(address: str, allowed_port: int, denied_port: int, patience_seconds: float) -> str:
    """A plugin may program a new Pod's policy late, and until then let through everything or nothing."""
    deadline, denials, outcome = time.monotonic() + patience_seconds, 0, UNREACHABLE
    while denials or time.monotonic() < deadline:
        was_reachable = is_greeted(address, allowed_port)
        got_through = is_greeted(address, denied_port)
        if was_reachable and got_through is False and is_greeted(address, allowed_port):
            denials += 1
            if denials == ROUNDS:
                return ENFORCED
        else:
            denials, outcome = 0, OPEN if got_through else UNREACHABLE
            time.sleep(PAUSE_SECONDS)
    return outcome


if __name__ == "__main__":
    role, host, first, second, *more = sys.argv[1:]
    if role == "listener":
        listen(host, int(first), int(second))
    Path(more[1]).write_text(probe(host, int(first), int(second), float(more[0])))
