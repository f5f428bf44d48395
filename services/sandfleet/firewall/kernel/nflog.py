"""Reads the packets that the ruleset logs. The layouts are those of linux/netfilter/nfnetlink_log.h."""

import errno
import os
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

NETLINK_NETFILTER = 12
REQUEST_WITH_ACK = 5
PACKET_MESSAGE, CONFIGURE_MESSAGE = 0x400, 0x401
COMMAND, MODE, QUEUE_THRESHOLD = 1, 2, 5
BIND, COPY_PACKET = 1, 2
MARK, PAYLOAD = 2, 9
COPIED_BYTES = 64
RECEIVE_BYTES = 2**16
PROTOCOLS = {1: "icmp", 6: "tcp", 17: "udp", 58: "icmp", 132: "sctp"}

_MESSAGE = struct.Struct("=IHHII")
_FAMILY = struct.Struct("!BBH")
_ATTRIBUTE = struct.Struct("=HH")


class Packet(NamedTuple):
    mark: int
    protocol: str
    address: str
    port: int | None


class PacketLog:
    def __init__(self, group: int) -> None:
        self.socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_NETFILTER)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**20)
        body = _FAMILY.pack(socket.AF_UNSPEC, 0, group) + b"".join(
            _ATTRIBUTE.pack(_ATTRIBUTE.size + len(value), kind) + value.ljust(_aligned(len(value)), b"\0")
            for kind, value in (
                (COMMAND, bytes([BIND])),
                (MODE, struct.pack("!IBx", COPIED_BYTES, COPY_PACKET)),
                (QUEUE_THRESHOLD, struct.pack("!I", 1)),
            )
        )
        self.socket.send(
            _MESSAGE.pack(_MESSAGE.size + len(body), CONFIGURE_MESSAGE, REQUEST_WITH_ACK, 0, 0) + body
        )
        if code := -struct.unpack_from("=i", self.socket.recv(RECEIVE_BYTES), _MESSAGE.size)[0]:
            raise OSError(code, f"cannot read the kernel's packet log: {os.strerror(code)}")
        self.socket.setblocking(False)

    def read(self) -> Iterator[Packet]:
        """Those that wait."""
        while True:
            try:
                data, (sender, _) = self.socket.recvfrom(RECEIVE_BYTES)
            except BlockingIOError:
                return
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    raise
                continue
            while data and sender == 0:
                length, kind, *_ = _MESSAGE.unpack_from(data)
                if kind == PACKET_MESSAGE:
                    yield _packet(dict(_attributes(data[_MESSAGE.size + _FAMILY.size : length])))
                data = data[_aligned(length) :]


def _attributes(data: bytes) -> Iterator[tuple[int, bytes]]:
    while data:
        length, kind = _ATTRIBUTE.unpack_from(data)
        yield kind, data[_ATTRIBUTE.size : length]
        data = data[_aligned(length) :]


def _packet(attributes: dict[int, bytes]) -> Packet:
    header = attributes[PAYLOAD]
    if header[0] >> 4 == 4:
        number, address, rest = header[9], socket.inet_ntoa(header[16:20]), header[(header[0] & 15) * 4 :]
    else:
        number, address, rest = header[6], socket.inet_ntop(socket.AF_INET6, header[24:40]), header[40:]
    protocol = PROTOCOLS.get(number, "other")
    port = int.from_bytes(rest[2:4]) if protocol not in ("icmp", "other") and len(rest) >= 4 else None
    return Packet(int.from_bytes(attributes[MARK]), protocol, address, port)


def _aligned(length: int) -> int:
    return (length + 3) & ~3
