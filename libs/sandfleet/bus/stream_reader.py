"""Reading a stream from its start, in order and without gaps, and then following it."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Any, NoReturn, Self

import orjson

from sandfleet.bus.connection import Bus
from sandfleet.bus.errors import BusError
from sandfleet.bus.pull import Delivery, Rest, pull
from sandfleet.bus.slots import Slots
from sandfleet.bus.streams import NANOSECONDS, leader_in, stream_info

BATCH = 512
ABANDONED_AFTER_SECONDS = 30
RECOUNT_SECONDS = 0.25
STALL_SECONDS = 10
MAX_PLACEMENTS = 50
# NATS hangs up on a client that has 64 MiB unsent.
REPLAYS_AT_ONCE = 4
REPLAY_SLOT_SECONDS = 5


def replay_slots() -> Slots:
    """For the readers of one connection to share."""
    return Slots(REPLAYS_AT_ONCE, REPLAY_SLOT_SECONDS)


class StreamReader:
    """Never resumes: after any gap every wait raises `BusError`, and the reader opens a new one."""

    def __init__(
        self,
        bus: Bus,
        stream: str,
        subject_filter: str,
        receive: Callable[[Delivery], None],
        *,
        since: float | None = None,
        after: int | None = None,
        room: Callable[[], Awaitable[object]] | None = None,
        slots: Slots | None = None,
        rests: bool = False,
    ) -> None:
        """With `slots`, it waits for one, and holds it until it has read what the stream held then.

        With `rests`, an idle reader may notice a lost consumer only when it is next told what to `reach`.
        """
        self._slots = slots
        self._give_back: Callable[[], None] = lambda: None
        self._pending_at_start = 0
        self._rest = Rest() if rests else None
        self._bus = bus
        self._stream = stream
        self._receive = receive
        self._room = room
        self._name = ""
        self._config: dict[str, Any] = {
            "filter_subject": subject_filter,
            "deliver_policy": "all",
            "ack_policy": "none",
            "mem_storage": True,
            "num_replicas": 1,
            "inactive_threshold": ABANDONED_AFTER_SECONDS * NANOSECONDS,
        }
        if after is not None:
            self._config |= {"deliver_policy": "by_start_sequence", "opt_start_seq": after + 1}
        elif since is not None:
            start = datetime.fromtimestamp(since, UTC).isoformat()
            self._config |= {"deliver_policy": "by_start_time", "opt_start_time": start}
        self._received = 0
        self._progress = asyncio.Event()
        self._stall: tuple[int, float] | None = None
        """How many NATS had delivered, and when, as it was first seen to leave an open pull unserved."""
        self.stream_created = ""
        self._last_at_start = 0
        self.position = 0
        """Once caught up: every message up to this stream sequence has been received or superseded."""

    async def __aenter__(self) -> Self:
        if self._slots:
            self._give_back = await self._slots.take()
        try:
            info = await stream_info(self._bus, self._stream)
            self.stream_created, self._last_at_start = info.created, info.last_sequence
            await self._create_consumer(on=info.leader)
        finally:
            if not self._pending_at_start:
                self._give_back()
        pulling = pull(
            self._bus, self._stream, self._name, self._accept, batch=BATCH, room=self._room, rest=self._rest
        )
        self._task = asyncio.create_task(pulling)
        self._task.add_done_callback(lambda _: self._progress.set())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._give_back()
        self._task.cancel()
        await asyncio.gather(self._task, return_exceptions=True)
        await self._delete_consumer()

    async def catch_up(self, unless: Callable[[], bool] = bool) -> None:
        while not (unless() or await self.is_caught_up(unless)):
            pass

    async def is_caught_up(self, unless: Callable[[], bool] = bool) -> bool:
        """Only the consumer's own count shows this: a subject overwritten meanwhile moves to the end."""
        info = await self._bus.jetstream_request(f"$JS.API.CONSUMER.INFO.{self._stream}.{self._name}")
        delivered = info["delivered"]["consumer_seq"]
        self._check_stall(delivered, is_owed=bool(info["num_pending"] and info["num_waiting"]))
        expected = delivered + info["num_pending"]
        await self._until(lambda: self._received >= expected or unless(), RECOUNT_SECONDS)
        if self._received < expected or info["num_pending"]:
            return False
        self.position = max(self.position, self._last_at_start)
        self._give_back()
        return True

    async def reach(self, sequence: int, seconds: float) -> bool:
        return await self._until(lambda: self.position >= sequence, seconds)

    async def follow_for(self, seconds: float) -> None:
        await asyncio.wait([self._task], timeout=seconds)
        self._check()

    async def follow_until(self, ended: asyncio.Future[None]) -> None:
        """`ended` is cancelled if this ends first."""
        either: list[asyncio.Future[Any]] = [self._task, ended]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            ended.cancel()
        self._check()

    async def follow(self) -> NoReturn:
        await asyncio.shield(self._task)
        raise AssertionError("pulling ends only in an error")

    async def _create_consumer(self, *, on: str | None) -> None:
        """On the stream's leader. A replica that is behind would report that nothing is pending.

        NATS picks among a stream's servers at random and takes no preference, so this may take a few tries.
        """
        if on == "":
            raise BusError(f"{self._stream} has no leader")
        for _ in range(MAX_PLACEMENTS):
            self._name = secrets.token_hex(10)
            consumer = await self._bus.jetstream_request(
                f"$JS.API.CONSUMER.CREATE.{self._stream}.{self._name}.{self._config['filter_subject']}",
                orjson.dumps({"stream_name": self._stream, "config": self._config | {"name": self._name}}),
            )
            if on is None or leader_in(consumer) == on:
                self._pending_at_start = consumer["num_pending"]
                return
            await self._delete_consumer()
        raise BusError(f"NATS puts no consumer of {self._stream} on its leader, {on}")

    async def _delete_consumer(self) -> None:
        with contextlib.suppress(BusError):
            subject = f"$JS.API.CONSUMER.DELETE.{self._stream}.{self._name}"
            await self._bus.publish(subject, b"", reply=self._bus.new_inbox())

    async def _until(self, reached: Callable[[], bool], seconds: float) -> bool:
        if self._rest and not reached():
            self._rest.interrupt()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not reached() and not self._task.done():
                    self._progress.clear()
                    await self._progress.wait()
        self._check()
        return reached()

    def _check(self) -> None:
        if self._task.done():
            self._task.result()

    def _check_stall(self, delivered: int, *, is_owed: bool) -> None:
        """NATS counts a message that it cannot read from disk as pending for ever, and tells only its log."""
        if not is_owed:
            self._stall = None
        elif self._stall is None or self._stall[0] != delivered:
            self._stall = delivered, time.monotonic()
        elif time.monotonic() - self._stall[1] > STALL_SECONDS:
            raise BusError(f"NATS holds messages of {self._stream} that it does not deliver")

    def _accept(self, delivery: Delivery) -> None:
        if delivery.consumer_sequence != self._received + 1:
            raise BusError(f"missed a message of {self._stream}")
        self._receive(delivery)
        self._received += 1
        if self._received == self._pending_at_start:
            self._give_back()
        self.position = max(self.position, delivery.sequence)
        self._progress.set()
