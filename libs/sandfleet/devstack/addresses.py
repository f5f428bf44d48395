"""Ports and pod addresses. Each stack takes a slot: a block of ports and one 127.x.0.0/16 network.

A stack owns its slot for as long as its guard listens on the block's first port, so the kernel
arbitrates between stacks, and the port of a stopped part stays reserved.
"""

import random
import socket
from ipaddress import IPv4Network
from pathlib import Path

from sandfleet.devstack.errors import StackError

LOOPBACK = "127.0.0.1"
FIRST_PORT = 10_000
PORTS_PER_SLOT = 128
SLOTS = 150
FIRST_OCTET = 64
MAX_MEMBERS = 8


def slot_ports(slot: int) -> range:
    return range(FIRST_PORT + slot * PORTS_PER_SLOT, FIRST_PORT + (slot + 1) * PORTS_PER_SLOT)


def pod_network(slot: int, cluster_index: int) -> IPv4Network:
    """The hub (index 0) has the lower half of the slot's network, and members share the upper."""
    if cluster_index == 0:
        return IPv4Network(f"127.{FIRST_OCTET + slot}.0.0/17")
    return IPv4Network(f"127.{FIRST_OCTET + slot}.{128 + 16 * (cluster_index - 1)}.0/20")


def slots_outside(ephemeral: range) -> list[int]:
    """Slots whose ports the kernel never gives to an outgoing connection; all, if there are none."""
    safe = [
        slot
        for slot in range(SLOTS)
        if slot_ports(slot).stop <= ephemeral.start or slot_ports(slot).start >= ephemeral.stop
    ]
    return safe or list(range(SLOTS))


def take_free_slot() -> tuple[int, socket.socket]:
    """A slot whose ports are all free, and the socket that holds it."""
    low, high = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    slots = slots_outside(range(low, high + 1))
    random.shuffle(slots)
    for slot in slots:
        if holder := hold_slot(slot):
            if all(is_free(port) for port in slot_ports(slot)[1:]):
                return slot, holder
            holder.close()
    raise StackError(f"no block of {PORTS_PER_SLOT} free ports from {FIRST_PORT} up; stop some stacks")


def hold_slot(slot: int) -> socket.socket | None:
    return _listen(slot_ports(slot)[0])


def is_free(port: int) -> bool:
    if listener := _listen(port):
        listener.close()
    return listener is not None


def _listen(port: int) -> socket.socket | None:
    try:
        return socket.create_server((LOOPBACK, port))
    except OSError:
        return None
