"""`client_launcher.py CHANNEL ADDRESS... -- COMMAND...`, in a new network namespace.

Binds a name server's socket and a listener on each address, sends them out over the channel, and becomes the
command. A socket stays in its namespace, so the process at the channel's other end can serve them.
"""

import fcntl
import os
import socket
import struct
import sys

SIOCSIFFLAGS, IFF_UP = 0x8914, 1

split = sys.argv.index("--")
(channel_number, *addresses), command = sys.argv[1:split], sys.argv[split + 1 :]

names = socket.socket(type=socket.SOCK_DGRAM)
fcntl.ioctl(names, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
names.bind(("127.0.0.1", 53))
listeners = [
    socket.create_server((host, int(port))) for host, port in (each.split(":") for each in addresses)
]
with socket.socket(fileno=int(channel_number)) as channel:
    socket.send_fds(channel, [b"."], [each.fileno() for each in (names, *listeners)])
os.execv(command[0], command)
