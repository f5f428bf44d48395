"""Keys whose reconcile failed wait in a JetStream work queue, which outlives this process."""

import asyncio
import contextlib
import random
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import NamedTuple, NoReturn

from nats.aio.msg import Msg
from pydantic import ValidationError

from sandfleet.bus import Bus, BusError, Delivery, StreamSpec, WorkQueue
from sandfleet.bus.streams import last_message, next_message, stream_info
from sandfleet.kube import Key
from sandfleet.messages.internal import Retry
from sandfleet.messages.subjects import token
from sandfleet.runtime.backoff import backoff_seconds

FIRST_DELAY_SECONDS = 0.25
MAX_DELAY_SECONDS = 60
ACK_SECONDS = 30
REOPEN_SECONDS = 0.5
MAX_ERROR_CHARS = 500
RETRIES_SHOWN = 10
FINISHED_KEPT = 1000
ACK_HEADER = "Sandfleet-Ack"


def delay_after(attempts: int) -> float:
    return backoff_seconds(attempts - 1, first=FIRST_DELAY_SECONDS, longest=MAX_DELAY_SECONDS)


class Receiver(NamedTuple):
    """A running reconciler, as the queue sees it."""

    enqueue: Callable[[Key], None]
    takes: Callable[[Key], bool] | None = None
    """Whether a key is this shard's, where the service's own rule does not apply."""


class Retries:
    """One message for each reconciler and key. It counts the attempts, so each failure replaces it."""

    def __init__(
        self,
        bus: Bus,
        stream: str,
        prefix: str,
        replicas: int,
        tasks: asyncio.TaskGroup,
        takes: Callable[[Key], bool] = lambda _: True,
    ) -> None:
        """Shards share the queue. A shard that is given another shard's key passes it on to all shards."""
        spec = StreamSpec(
            name=stream, subjects=(f"{prefix}.>",), replicas=replicas, work_queue=True, latest_only=True
        )
        self._bus = bus
        self._stream = stream
        self._prefix = prefix
        self._takes = takes
        self._tasks = tasks
        self._receivers: dict[str, Receiver] = {}
        self._consuming: asyncio.Task[NoReturn] | None = None
        self._queue = WorkQueue(bus, spec, ACK_SECONDS)
        self._delivered: dict[tuple[str, Key], tuple[Retry, str]] = {}  # with its ack subject
        # A cluster removes an acknowledged message only a moment later, and it must not count meanwhile.
        self._finished: deque[Retry] = deque(maxlen=FINISHED_KEPT)
        self._failing: set[tuple[str, Key]] = set()

    @contextlib.contextmanager
    def delivering(self, controller: str, receiver: Receiver) -> Iterator[None]:
        """Hands a reconciler its due keys. The queue is read only while some reconciler runs."""
        self._receivers[controller] = receiver
        self._consuming = self._consuming or self._tasks.create_task(self._consume())
        try:
            yield
        finally:
            del self._receivers[controller]
            self._failing = {each for each in self._failing if each[0] != controller}
            self._delivered = {each: held for each, held in self._delivered.items() if each[0] != controller}
            if not self._receivers:
                self._consuming.cancel()
                self._consuming = None

    def _is_ours(self, retry: Retry) -> bool:
        receiver = self._receivers.get(retry.controller or "")
        return ((receiver and receiver.takes) or self._takes)(Key(*retry.key))

    async def _consume(self) -> NoReturn:
        sends: asyncio.Queue[Callable[[], Awaitable[None]]] = asyncio.Queue()

        def take(retry: Retry, ack_subject: str) -> None:
            controller, key, wait = retry.controller or "", Key(*retry.key), retry.due - time.time()
            if controller not in self._receivers:
                # It is switched off, or another release's. A reconciler starts with all of its keys anyway.
                sends.put_nowait(partial(self._queue.finish, ack_subject))
                return
            self._delivered[controller, key] = retry, ack_subject
            if wait > 0:
                sends.put_nowait(partial(self._queue.give_back, ack_subject, max(wait, 0.01)))
            else:
                self._receivers[controller].enqueue(key)

        def receive(delivery: Delivery) -> None:
            retry = _read(delivery.body)
            if self._is_ours(retry):
                take(retry, delivery.ack_subject)
            else:
                # If its shard has no leader, the queue offers it again after ACK_SECONDS.
                headers = {ACK_HEADER: delivery.ack_subject}
                sends.put_nowait(
                    partial(self._bus.publish_best_effort, self._prefix, delivery.body, headers=headers)
                )

        async def receive_passed_on(message: Msg) -> None:
            retry = _read(message.data)
            if self._is_ours(retry) and (ack_subject := (message.headers or {}).get(ACK_HEADER)):
                take(retry, ack_subject)

        async def run_sends() -> NoReturn:
            while True:
                await (await sends.get())()

        async with asyncio.TaskGroup() as tasks, self._bus.subscription(self._prefix, receive_passed_on):
            tasks.create_task(run_sends())
            while True:
                try:
                    await self._queue.open()
                    # The stream may be a new one, which knows nothing of these.
                    for controller, key in list(self._failing):
                        self._receivers[controller].enqueue(key)
                    await self._queue.consume(receive)
                except BusError:
                    await asyncio.sleep(REOPEN_SECONDS)

    async def failed(self, controller: str, key: Key, error: str) -> int:
        """Returns the number of attempts so far. Raises `BusError` if the retry could not be stored."""
        self._failing.add((controller, key))
        subject = ".".join([self._prefix, *map(token, (*key, controller) if controller else key)])
        stored = await last_message(self._bus, self._stream, subject)
        previous = _read(stored.body) if stored else None
        attempts = previous.attempts + 1 if previous and previous not in self._finished else 1
        due = time.time() + delay_after(attempts) * random.uniform(0.8, 1)
        retry = Retry(
            controller=controller or None, key=key, attempts=attempts, error=error[:MAX_ERROR_CHARS], due=due
        )
        await self._finish(controller, key)
        await self._bus.publish_acked(subject, retry.encode())
        return attempts

    async def passed(self, controller: str, key: Key) -> None:
        self._failing.discard((controller, key))
        await self._finish(controller, key)

    async def _finish(self, controller: str, key: Key) -> None:
        if (controller, key) in self._delivered:
            retry, ack_subject = self._delivered.pop((controller, key))
            self._finished.append(retry)
            await self._queue.finish(ack_subject)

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
