"""Keys whose reconcile failed wait in a JetStream work queue, which outlives this process."""

import asyncio
import random
import time
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NoReturn

from nats.aio.msg import Msg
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
FINISHED_KEPT = 1000
ACK_HEADER = "Sandfleet-Ack"


def delay_after(attempts: int) -> float:
    return float(min(FIRST_DELAY_SECONDS * 2 ** min(attempts - 1, 20), MAX_DELAY_SECONDS))


class Retries:
    """One message per key. It carries the count of attempts, so each failure replaces it."""

    def __init__(
        self, bus: Bus, stream: str, prefix: str, replicas: int, takes: Callable[[Key], bool] = lambda _: True
    ) -> None:
        """Shards share the queue. One that is given another's key passes it on to them all."""
        spec = StreamSpec(
            name=stream, subjects=(f"{prefix}.>",), replicas=replicas, work_queue=True, latest_only=True
        )
        self._bus = bus
        self._stream = stream
        self._prefix = prefix
        self._takes = takes
        self._queue = WorkQueue(bus, spec, ACK_SECONDS)
        self._delivered: dict[Key, tuple[Retry, str]] = {}  # with its ack subject
        # A cluster removes an acknowledged message only a moment later, and it must not count meanwhile.
        self._finished: deque[Retry] = deque(maxlen=FINISHED_KEPT)
        self._failing: set[Key] = set()

    async def run(self, enqueue: Callable[[Key], None]) -> NoReturn:
        errands: asyncio.Queue[Callable[[], Awaitable[None]]] = asyncio.Queue()

        def take(retry: Retry, ack_subject: str) -> None:
            key, wait = Key(*retry.key), retry.due - time.time()
            self._delivered[key] = retry, ack_subject
            if wait > 0:
                errands.put_nowait(partial(self._queue.give_back, ack_subject, max(wait, 0.01)))
            else:
                enqueue(key)

        def receive(delivery: Delivery) -> None:
            retry = _read(delivery.body)
            if self._takes(Key(*retry.key)):
                take(retry, delivery.ack_subject)
            else:
                # If its shard has no leader, the queue offers it again after ACK_SECONDS.
                headers = {ACK_HEADER: delivery.ack_subject}
                errands.put_nowait(partial(self._bus.tell, self._prefix, delivery.body, headers=headers))

        async def receive_passed_on(message: Msg) -> None:
            retry = _read(message.data)
            if self._takes(Key(*retry.key)) and (ack_subject := (message.headers or {}).get(ACK_HEADER)):
                take(retry, ack_subject)

        async def run_errands() -> NoReturn:
            while True:
                await (await errands.get())()

        async with asyncio.TaskGroup() as tasks, self._bus.subscription(self._prefix, receive_passed_on):
            tasks.create_task(run_errands())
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
        stored = await last_message(self._bus, self._stream, subject)
        previous = _read(stored.body) if stored else None
        attempts = previous.attempts + 1 if previous and previous not in self._finished else 1
        due = time.time() + delay_after(attempts) * random.uniform(0.8, 1)
        retry = Retry(key=key, attempts=attempts, error=error[:MAX_ERROR_CHARS], due=due)
        await self._finish(key)
        await self._bus.store(subject, retry.encode())
        return attempts

    async def passed(self, key: Key) -> None:
        self._failing.discard(key)
        await self._finish(key)

    async def _finish(self, key: Key) -> None:
        if key in self._delivered:
            retry, ack_subject = self._delivered.pop(key)
            self._finished.append(retry)
            await self._queue.finish(ack_subject)

    def step_down(self) -> None:
        self._failing.clear()
        self._delivered.clear()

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
