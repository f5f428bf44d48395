"""Prints which of the rights that get around a firewall its caller has. It changes nothing."""

import os
import socket
import struct

NETLINK_NETFILTER, GET_GENERATION, REQUEST, ERROR = 12, 0x0A10, 1, 2


def nftables():
    """The kernel asks the same right for this question as for any change."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_NETFILTER) as netlink:
        netlink.send(struct.pack("IHHII4x", 20, GET_GENERATION, REQUEST, 1, 0))
        kind, number = struct.unpack_from("4xH10xi", netlink.recv(4096))
        if kind == ERROR:
            raise OSError(-number, os.strerror(-number))


def mark():
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, 1)


def raw():
    socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW).close()


def packet():
    socket.socket(socket.AF_PACKET, socket.SOCK_RAW).close()


for attempt in (nftables, mark, raw, packet):
    try:
        attempt()
    except PermissionError:
        continue
    print(attempt.__name__)
