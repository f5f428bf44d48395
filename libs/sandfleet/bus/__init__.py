"""NATS and JetStream, with their traps handled once."""

from sandfleet.bus.connection import Bus
from sandfleet.bus.errors import BusError, Denied, NoResponders, Refused, SequenceConflict
from sandfleet.bus.latest_values import LatestValueWriter
from sandfleet.bus.pull import Delivery
from sandfleet.bus.queue import WorkQueue
from sandfleet.bus.security import NatsSecurity
from sandfleet.bus.stream_reader import StreamReader
from sandfleet.bus.streams import StreamSpec

__all__ = [
    "Bus",
    "BusError",
    "Delivery",
    "Denied",
    "LatestValueWriter",
    "NatsSecurity",
    "NoResponders",
    "Refused",
    "SequenceConflict",
    "StreamReader",
    "StreamSpec",
    "WorkQueue",
]
