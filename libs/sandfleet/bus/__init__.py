"""NATS and JetStream, with their traps handled once."""

from sandfleet.bus.connection import Bus
from sandfleet.bus.errors import BusError, Denied, Mismatch, NobodyThere, Refused
from sandfleet.bus.feed import Feed
from sandfleet.bus.pull import Delivery
from sandfleet.bus.queue import WorkQueue
from sandfleet.bus.security import NatsSecurity
from sandfleet.bus.streams import StreamSpec
from sandfleet.bus.table import Table

__all__ = [
    "Bus",
    "BusError",
    "Delivery",
    "Denied",
    "Feed",
    "Mismatch",
    "NatsSecurity",
    "NobodyThere",
    "Refused",
    "StreamSpec",
    "Table",
    "WorkQueue",
]
