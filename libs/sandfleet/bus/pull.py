"""Pulling from a JetStream consumer. nats-py's own loops can lose messages or stall without a word."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NoReturn

import orjson
from nats.aio.msg import Msg

from sandfleet.bus.connection import Bus
from sandfleet.bus.errors import BusError
from sandfleet.bus.streams import NANOSECONDS

PULL_SECONDS = 2
PULL_GRACE_SECONDS = 3
PULL_BYTES = 16 << 20


@dataclass(slots=True)
class Delivery:
    subject: str
    body: bytes
    headers: dict[str, str]
    ack_subject: str
    sequence: int
    consumer_sequence: int
    stored_at: float
    """By NATS's clock."""

    @classmethod
    def of(cls, message: Msg) -> "Delivery":
        tokens = message.reply.split(".")
        # Newer servers put a domain and an account before the stream.
        sequence, consumer_sequence, stored_at = map(int, tokens[5:8] if len(tokens) == 9 else tokens[7:10])
        headers = message.headers or {}
        return cls(
            message.subject,
            message.data,
            headers,
            message.reply,
            sequence,
            consumer_sequence,
            stored_at / NANOSECONDS,
        )


async def pull(
    bus: Bus,
    stream: str,
    consumer: str,
    receive: Callable[[Delivery], None],
    *,
    batch: int,
    room: Callable[[], Awaitable[object]] | None = None,
) -> NoReturn:
    """Hand over messages until the connection or the consumer is lost, which raises `BusError`.

    `room` is awaited before each batch, for back-pressure.
    """
    loop, inbox, interrupted = asyncio.get_running_loop(), bus.new_inbox(), bus.interrupted
    request = orjson.dumps({"batch": batch, "max_bytes": PULL_BYTES, "expires": PULL_SECONDS * NANOSECONDS})
    ended: asyncio.Future[None] = loop.create_future()
    failure: Exception | None = None
    remaining = 0

    def finish(error: Exception | None) -> None:
        nonlocal failure
        failure = failure or error
        if not ended.done():
            ended.set_result(None)

    async def on_message(message: Msg) -> None:
        nonlocal remaining
        if not message.reply.startswith("$JS.ACK."):
            status = " ".join((message.headers or {}).get(name, "") for name in ("Status", "Description"))
            if "batch completed" in status.lower():
                return None  # NATS 2.10 adds this to a full batch, which our own count has ended.
            is_routine = status.startswith(("404", "408")) or "maxbytes" in status.lower()
            return finish(None if is_routine else BusError(f"consumer of {stream}: {status}"))
        try:
            receive(Delivery.of(message))
        except Exception as error:
            return finish(error)
        remaining -= 1
        return finish(None) if remaining == 0 else None

    async with bus.subscription(inbox, on_message):
        while True:
            if room:
                await room()
            ended, remaining = loop.create_future(), batch
            await bus.publish(f"$JS.API.CONSUMER.MSG.NEXT.{stream}.{consumer}", request, reply=inbox)
            patience = PULL_SECONDS + PULL_GRACE_SECONDS
            await asyncio.wait([ended, interrupted], timeout=patience, return_when=asyncio.FIRST_COMPLETED)
            if failure or interrupted.done() or not ended.done():
                raise failure or BusError(f"lost the consumer of {stream}")
