"""The other shards: which there are, and the messages between them."""

import asyncio
import contextlib
import itertools
import json
import math
import time
from collections.abc import Callable
from enum import IntEnum
from functools import partial
from typing import TypeVar

import orjson
from nats.aio.msg import Msg
from prometheus_client import Counter

from sandfleet import tracing
from sandfleet.bus import Bus, BusError, NoResponders
from sandfleet.claimer.sharding.model.coverage import WHOLE, address_of, cover, holder_of
from sandfleet.messages import subjects
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.labels import Selector
from sandfleet.messages.replies import Reply
from sandfleet.runtime.shard_scope import holds
from sandfleet.runtime.tasks import wait_for_event

SUBJECTS = f"{subjects.INTERNAL}.claimer-shards"
HERE, WHO_IS_THERE, TO = f"{SUBJECTS}.here", f"{SUBJECTS}.who", f"{SUBJECTS}.to"
QUEUE_GROUP = "claimers"
ROLL_CALL_SECONDS = 0.25
FIND_SECONDS = 1
ASK_SECONDS = 3
# NATS says at once that nobody listens.
BOUNCE_SECONDS = 2
MAX_SHARDS = 1024

PASSED = Counter("sandfleet_requests_passed", "Requests that this claimer has passed to another shard.")

R = TypeVar("R", bound=Reply)
T = TypeVar("T")


class Stage(IntEnum):
    """How far a request has come. Each pass raises it, so none goes round in circles."""

    NEW = 0
    GUESSED = 1
    """It was sent by its sandbox's route, which may be wrong."""
    PLACED = 2
    PART = 3
    """Every shard has got it, and the sender merges their replies."""


Receiver = Callable[[Msg, Stage], object]


class NoShard(SandfleetError):
    def __init__(self, message: str) -> None:
        super().__init__(Code.UNAVAILABLE, message)


class Shards:
    """Replicas name their shard when they start and when they are asked, and nothing is sent at rest.

    What is known here may be out of date. That is harmless: a shard that has gone has no subscriber.
    """

    def __init__(self, bus: Bus, own: str) -> None:
        self._bus = bus
        self.own = own
        self._known: tuple[str, ...] = ()
        """In the order of preference: the latest first, and a replica that has everything last."""
        self._heard = asyncio.Event()
        self._called_at = -math.inf
        self._receivers: dict[str, Receiver] = {}
        self._bounces = bus.new_inbox()
        self._numbers = itertools.count()
        self._on_bounce: dict[str, tuple[str, Callable[[], object]]] = {}

    def on(self, kind: str, receive: Receiver) -> None:
        self._receivers[kind] = receive

    async def run(self) -> None:
        bus = self._bus
        async with contextlib.AsyncExitStack() as subscriptions:
            enter = subscriptions.enter_async_context
            await enter(bus.listening(f"{TO}.{address_of(self.own)}", self._receive, QUEUE_GROUP))
            await enter(bus.subscription(WHO_IS_THERE, self._announce))
            if self.own != WHOLE:
                await enter(bus.subscription(HERE, self._note))
                await enter(bus.subscription(f"{self._bounces}.*", self._bounced))
                await bus.publish_best_effort(WHO_IS_THERE, b"")
            await self._announce()
            await asyncio.Future()

    def known_holder(self, namespace: str) -> str | None:
        return self.own if holds(self.own, namespace) else holder_of(namespace, self._known)

    async def holder(self, namespace: str, seconds: float = FIND_SECONDS) -> str:
        problem = f"no claimer is running for the shard of namespace {namespace}"
        return await self._find(partial(self.known_holder, namespace), seconds, problem)

    async def pass_on(
        self, shard: str, kind: str, message: Msg, stage: Stage, on_bounce: Callable[[], object]
    ) -> None:
        """That shard then answers the caller itself. `on_bounce` is called if it turns out to have gone."""
        reply = f"{self._bounces}.{next(self._numbers)}"
        self._on_bounce[reply] = shard, on_bounce
        asyncio.get_running_loop().call_later(BOUNCE_SECONDS, self._on_bounce.pop, reply, None)
        envelope = _envelope(kind, stage, message, message.reply)
        await self._bus.publish(
            f"{TO}.{address_of(shard)}", b"%b\n%b" % (envelope, message.data), reply=reply
        )
        PASSED.inc()

    async def ask_all(
        self,
        kind: str,
        body_for: Callable[[tuple[str, ...]], bytes],
        reply_type: type[R],
        seconds: float = ASK_SECONDS,
        *,
        like: Msg | None = None,
        but_own: bool = False,
        patience: float = FIND_SECONDS,
    ) -> list[R]:
        """Raises `SandfleetError` unless every namespace is answered for, or with the first shard's error.

        `body_for` gets the shards that answer for some of the asked shard's namespaces. `patience` is how
        long to wait for a shard that has no replica. With `like`, a caller's request, the question has its
        subject and headers, and no shard's answer is dropped, since the shard may have acted on it.
        """
        envelope = _envelope(kind, Stage.PART, like, None)
        answers: dict[tuple[str, bytes], bytes | None] = {}
        while True:
            problem = "no claimer is running for one of the shards; `sandfleet shards` names it"
            shards = await self._find(lambda: cover((self.own, *self._known)), patience, problem)
            needed = [
                (shard, b"%b\n%b" % (envelope, body_for(earlier)))
                for shard, earlier in shards.items()
                if not (but_own and shard == self.own)
            ]
            due = [each for each in needed if not answers.get(each)]
            answers |= zip(
                due, await asyncio.gather(*(self._ask(*each, seconds) for each in due)), strict=True
            )
            if all(map(answers.get, needed)):
                kept = answers.values() if like else map(answers.get, needed)
                return [_read(answer, reply_type) for answer in kept if answer]

    async def _ask(self, shard: str, body: bytes, seconds: float) -> bytes | None:
        """None if the shard has gone."""
        try:
            return await self._bus.request(f"{TO}.{address_of(shard)}", body, timeout=seconds)
        except BusError as error:
            self._forget(shard)
            if isinstance(error, NoResponders) and shard != self.own:
                return None
            return Reply(error=NoShard(f"one of the claimers' shards does not answer: {error}").info).encode()

    async def _find(self, look: Callable[[], T | None], seconds: float, problem: str) -> T:
        give_up_at = time.monotonic() + seconds
        while (found := look()) is None:
            heard, now = self._heard, time.monotonic()
            if now > self._called_at + ROLL_CALL_SECONDS:
                self._called_at = now
                await self._bus.publish(WHO_IS_THERE, b"")
            if now >= give_up_at:
                raise NoShard(problem)
            await wait_for_event(heard, ROLL_CALL_SECONDS)
        return found

    async def _announce(self, _: Msg | None = None) -> None:
        await self._bus.publish_best_effort(HERE, self.own.encode())

    async def _note(self, message: Msg) -> None:
        if (shard := message.data.decode()) not in (self.own, *self._known):
            Selector.parse(shard)  # A stray message fails here, and not in every later request.
            self._known = ((*self._known, shard) if shard == WHOLE else (shard, *self._known))[:MAX_SHARDS]
            self._heard.set()
            self._heard = asyncio.Event()

    def _forget(self, shard: str) -> None:
        self._known = tuple(each for each in self._known if each != shard)

    async def _bounced(self, message: Msg) -> None:
        if sent := self._on_bounce.pop(message.subject, None):
            shard, on_bounce = sent
            self._forget(shard)
            on_bounce()

    def _receive(self, message: Msg) -> None:
        """Turns the message back into the one that was passed on."""
        envelope, _, message.data = message.data.partition(b"\n")
        kind, stage, message.subject, reply, message.headers = json.loads(envelope)[:5]
        message.reply = message.reply if reply is None else reply
        if receive := self._receivers.get(kind):
            receive(message, Stage(stage))


def _envelope(kind: str, stage: Stage, original: Msg | None, reply: str | None) -> bytes:
    """One line. A caller's headers need not be UTF-8, which orjson would refuse."""
    subject, headers = (original.subject, original.headers) if original else ("", None)
    if traced := tracing.headers():  # The trace may have begun here.
        headers = (headers or {}) | traced
    return json.dumps([kind, stage, subject, reply, headers], default=str).encode()


def _read(answer: bytes, reply_type: type[R]) -> R:
    fields = orjson.loads(answer)
    if error := fields.get("error"):
        raise SandfleetError(error["code"], error["message"], error["retryable"])
    return reply_type.model_validate(fields)
