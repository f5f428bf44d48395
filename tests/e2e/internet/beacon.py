"""Runs in a sandbox from its container's start, and keeps sending to each address in its arguments.

    beacon.py MARK PORT ADDRESS...

Each message has MARK, the Pod's name, and a time from before its socket was made.
"""

import contextlib
import itertools
import socket
import sys
import time

mark, port, *addresses = sys.argv[1:]
for turn in itertools.count():
    kind = socket.SOCK_DGRAM if turn % 5 else socket.SOCK_STREAM
    for address in addresses:
        message = f"{mark} {socket.gethostname()} {time.time()}\n".encode()
        with contextlib.suppress(OSError), socket.socket(type=kind) as connection:
            connection.settimeout(1)
            connection.connect((address, int(port)))
            connection.send(message)
    time.sleep(0.02)
