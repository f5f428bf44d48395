"""The reading end of a work-queue stream."""

import hashlib
from collections.abc import Awaitable, Callable
from typing import NoReturn

import orjson

from sandfleet.bus.connection import Bus
from sandfleet.bus.pull import Delivery, pull
from sandfleet.bus.streams import NANOSECONDS, StreamSpec, ensure_stream

BATCH = 64


class WorkQueue:
    """A message that is neither finished nor kept within `ack_seconds` is delivered again."""

    def __init__(self, bus: Bus, spec: StreamSpec, ack_seconds: float) -> None:
        self._bus = bus
        self._spec = spec
        self._ack_seconds = ack_seconds
        self._consumer = ""

    async def open(self) -> None:
        info = await ensure_stream(self._bus, self._spec)
        # A new stream gets a new consumer name. Sequences restart in it, and under the old name a late
        # acknowledgement would remove somebody else's message. A work queue admits only one consumer, so
        # replicas that start together must arrive at the same name.
        name = f"workers-{hashlib.sha256(info.created.encode()).hexdigest()[:8]}"
        existing = (await self._bus.jetstream_request(f"$JS.API.CONSUMER.NAMES.{self._spec.name}"))[
            "consumers"
        ]
        self._consumer = existing[0] if existing else name
        config = {
            "durable_name": self._consumer,
            "ack_policy": "explicit",
            "ack_wait": int(self._ack_seconds * NANOSECONDS),
            # Parked and delayed messages each hold a slot, and the default of 1,000 would stall the rest.
            "max_ack_pending": -1,
        }
        await self._bus.jetstream_request(
            f"$JS.API.CONSUMER.DURABLE.CREATE.{self._spec.name}.{self._consumer}",
            orjson.dumps({"stream_name": self._spec.name, "config": config}),
        )

    async def consume(
        self, receive: Callable[[Delivery], None], room: Callable[[], Awaitable[object]] | None = None
    ) -> NoReturn:
        await pull(self._bus, self._spec.name, self._consumer, receive, batch=BATCH, room=room)

    async def finish(self, ack_subject: str) -> None:
        await self._bus.publish_best_effort(ack_subject, b"+ACK")

    async def keep(self, ack_subject: str) -> None:
        await self._bus.publish_best_effort(ack_subject, b"+WPI")

    async def give_back(self, ack_subject: str, delay_seconds: float = 0) -> None:
        await self._bus.publish_best_effort(
            ack_subject, b'-NAK {"delay": %d}' % int(delay_seconds * NANOSECONDS)
        )
