"""`network_holder.py ADDRESS...`, in a new network namespace, with a socket as its input.

It takes the addresses. Then it answers each two bytes, a family and a type, with a socket of that network.
"""

import socket
import sys

from sandfleet.devstack.node.sandbox.holder import set_up_loopback

set_up_loopback(sys.argv[1:])
channel = socket.socket(fileno=0)
while wanted := channel.recv(2):
    with socket.socket(*wanted) as made:
        socket.send_fds(channel, [wanted], [made.fileno()])
