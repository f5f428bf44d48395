"""Pulling from a JetStream consumer. nats-py's own loops can lose messages or stall without a word."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NoReturn

import orjson
from nats.aio.msg import Msg

from sandfleet.bus.connection import Bus
from sandfleet.bus.errors import BusError
from sandfleet.bus.streams import NANOSECONDS
from sandfleet.bus.ticks import until_tick

PULL_SECONDS = 2.5
RENEWAL_SHARE = 0.8
SILENCE_SECONDS = 5
PULL_BYTES = 16 << 20
REST_SECONDS = 60


@dataclass(slots=True)
class Delivery:
    """A message from a stream, with its place in the stream."""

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


class Rest:
    """An idle consumer is then pulled once a minute. Its reader must learn elsewhere when it is behind."""

    def __init__(self) -> None:
        self.is_wanted = True
        self.wake: Callable[[], None] | None = None

    def interrupt(self) -> None:
        """A message is overdue, so the pull or the consumer may be lost. Short pulls find that out."""
        self.is_wanted = False
        if self.wake:
            self.wake()


def _request(batch: int, seconds: float) -> bytes:
    return orjson.dumps({"batch": batch, "max_bytes": PULL_BYTES, "expires": int(seconds * NANOSECONDS)})


async def pull(
    bus: Bus,
    stream: str,
    consumer: str,
    receive: Callable[[Delivery], None],
    *,
    batch: int,
    room: Callable[[], Awaitable[object]] | None = None,
    rest: Rest | None = None,
) -> NoReturn:
    """Hand over messages until the connection or the consumer is lost, which raises `BusError`.

    `room` is awaited before each batch, for back-pressure.
    """
    loop, inbox, interrupted = asyncio.get_running_loop(), bus.new_inbox(), bus.interrupted
    subject, request = f"$JS.API.CONSUMER.MSG.NEXT.{stream}.{consumer}", _request(batch, PULL_SECONDS)
    spent: asyncio.Future[None] = loop.create_future()
    failure: Exception | None = None
    unanswered_since: float | None = None
    remaining = 0

    def end_batch(error: Exception | None = None) -> None:
        nonlocal failure
        failure = failure or error
        if not spent.done():
            spent.set_result(None)

    def on_message(message: Msg) -> None:
        nonlocal remaining, unanswered_since
        unanswered_since = None
        if message.reply.startswith("$JS.ACK."):
            try:
                receive(Delivery.of(message))
            except Exception as error:
                end_batch(error)
            remaining -= 1
            if remaining == 0:
                end_batch()
            return
        status = " ".join((message.headers or {}).get(name, "") for name in ("Status", "Description"))
        if "maxbytes" in status.lower():
            end_batch()
        elif not status.lower().startswith(("404", "408", "409 batch completed")):
            end_batch(BusError(f"consumer of {stream}: {status}"))

    async with bus.listening(inbox, on_message):
        is_idle = False
        while True:
            if room:
                await room()
            spent, unanswered_since = loop.create_future(), unanswered_since or loop.time()
            if is_resting := bool(rest and rest.is_wanted and is_idle):
                # For one message, so that no long pull is left over to defeat the back-pressure.
                remaining, renewal = 1, REST_SECONDS * random.uniform(RENEWAL_SHARE, 1)
            else:
                remaining, renewal = batch, until_tick(PULL_SECONDS * RENEWAL_SHARE)
            if rest:
                rest.is_wanted, rest.wake = True, end_batch if is_resting else None
            asked = remaining
            # Pulls overlap, so that one that is lost, as when a server of a cluster dies, stalls nothing.
            await bus.publish(subject, _request(1, renewal + 1) if is_resting else request, reply=inbox)
            await asyncio.wait([spent, interrupted], timeout=renewal, return_when=asyncio.FIRST_COMPLETED)
            is_idle = remaining == asked and unanswered_since is None and not spent.done()
            if is_resting:
                unanswered_since = None
            is_silent = unanswered_since is not None and loop.time() - unanswered_since > SILENCE_SECONDS
            if failure or interrupted.done() or is_silent:
                raise failure or BusError(f"lost the consumer of {stream}")
