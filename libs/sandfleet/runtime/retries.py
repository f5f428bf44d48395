"""Keys whose reconcile failed wait in a JetStream work queue, which outlives this process."""

import asyncio
import random
import time
from collections.abc import Callable
from typing import NoReturn

from pydantic import ValidationError

from sandfleet.bus import Bus, BusError, Delivery, StreamSpec, WorkQueue
from sandfleet.bus.streams import last_message, next_message, stream_info
from sandfleet.kube import Key
from sandfleet.messages.internal import Retry
from sandfleet.messages.subjects import token

FIRST_DELAY_SECONDS = 0.25
MAX_DELAY_SECONDS = 60
ACK_SECONDS = 30
REOPEN_SECONDS = 0.5
MAX_ERROR_CHARS = 500
RETRIES_SHOWN = 10


def delay_after(attempts: int) -> float:
    return float(min(FIRST_DELAY_SECONDS * 2 ** min(attempts - 1, 20), MAX_DELAY_SECONDS))


class Retries:
    """One message per key. It carries the count of attempts, so each failure replaces it."""

    def __init__(self, bus: Bus, stream: str, prefix: str, replicas: int) -> None:
        spec = StreamSpec(name=stream, subjects=(f"{prefix}.>",), replicas=replicas, work_queue=True)
        self._bus = bus
        self._stream = stream
        self._prefix = prefix
        self._queue = WorkQueue(bus, spec, ACK_SECONDS)
        self._ack_subjects: dict[Key, str] = {}
        self._failing: set[Key] = set()

    async def run(self, enqueue: Callable[[Key], None]) -> NoReturn:
        early: asyncio.Queue[tuple[str, float]] = asyncio.Queue()

        def receive(delivery: Delivery) -> None:
            retry = _read(delivery.body)
            key = Key(*retry.key)
            self._ack_subjects[key] = delivery.ack_subject
            if retry.due > time.time():
                early.put_nowait((delivery.ack_subject, retry.due))
            else:
                enqueue(key)

        async def put_off_early_ones() -> NoReturn:
            while True:
                ack_subject, due = await early.get()
                await self._queue.give_back(ack_subject, max(due - time.time(), 0.01))

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(put_off_early_ones())
            while True:
                try:
                    await self._queue.open()
                    # The stream may be a new one, which knows nothing of these.
                    for key in list(self._failing):
                        enqueue(key)
                    await self._queue.consume(receive)
                except BusError:
                    await asyncio.sleep(REOPEN_SECONDS)

    async def failed(self, key: Key, error: str) -> int:
        """Returns the number of attempts so far. Raises `BusError` if the retry could not be stored."""
        self._failing.add(key)
        subject = ".".join([self._prefix, *map(token, key)])
        previous = await last_message(self._bus, self._stream, subject)
        attempts = _read(previous.body).attempts + 1 if previous else 1
        if previous:
            if key not in self._ack_subjects:
                return attempts  # Its message is still on the way to us, and will bring it up again.
            await self._bus.request(self._ack_subjects.pop(key), b"+ACK")
        due = time.time() + delay_after(attempts) * random.uniform(0.8, 1)
        retry = Retry(key=key, attempts=attempts, error=error[:MAX_ERROR_CHARS], due=due)
        await self._bus.store(subject, retry.encode(), after=0)
        return attempts

    async def passed(self, key: Key) -> None:
        self._failing.discard(key)
        if ack_subject := self._ack_subjects.pop(key, None):
            await self._queue.finish(ack_subject)

    def step_down(self) -> None:
        self._failing.clear()
        self._ack_subjects.clear()

    @property
    def failing(self) -> int:
        return len(self._failing)

    async def backlog(self) -> tuple[int, list[Retry]]:
        """The number of keys that wait, and the first few."""
        retries: list[Retry] = []
        try:
            count, sequence = (await stream_info(self._bus, self._stream)).messages, 0
            while len(retries) < min(count, RETRIES_SHOWN):
                message = await next_message(self._bus, self._stream, f"{self._prefix}.>", sequence)
                if message is None:
                    break
                retries.append(_read(message.body))
                sequence = message.sequence
        except BusError:
            return self.failing, retries
        return count, retries


def _read(body: bytes) -> Retry:
    try:
        return Retry.model_validate_json(body)
    except ValidationError:
        return Retry(key=("", "", ""), attempts=0, error="unreadable", due=0)
