"""Request and reply on `sandfleet.api.<verb>.<owner>` and `sandfleet.admin.<verb>`."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import structlog
from nats.aio.msg import Msg
from prometheus_client import Counter

from sandfleet import tracing
from sandfleet.bus import Bus, BusError
from sandfleet.claimer.frontends.claim_queue import ClaimQueueConsumer
from sandfleet.claimer.operations.lifecycle import PendingReply
from sandfleet.claimer.sharding.model.places import Shared, place_of
from sandfleet.claimer.sharding.router import Router
from sandfleet.claimer.sharding.shards import QUEUE_GROUP, Stage
from sandfleet.claimer.state.clusters import ClusterSelection
from sandfleet.claimer.state.shares import Trimmer
from sandfleet.kube import KubeError
from sandfleet.messages import subjects
from sandfleet.messages.actors import ADMINISTRATOR
from sandfleet.messages.errors import Code, ErrorInfo, SandfleetError
from sandfleet.messages.placeholders import check_placeholders
from sandfleet.messages.replies import ClaimResult, Reply
from sandfleet.messages.requests import ClaimRequest, check_owner, claim_id_in
from sandfleet.messages.verbs import ALL_VERBS, VERBS_BY_SERVICE, is_for_admin, may_reply_to, subject_of
from sandfleet.runtime.audit.callers import Callers, current_actor, voucher_in
from sandfleet.runtime.tasks import Spawn

MAX_REQUESTS = 20_000
MAX_REQUESTS_PER_OWNER = 10_000
RUNNING_PER_OWNER = 32
# These can ask the hub's API server instead. Caches do not load while NATS's disk is full.
WORK_WITHOUT_CACHES = ("get", "release", "admin.release")
NO_CACHES = "the claimer has not loaded its caches yet"

REQUESTS = Counter("sandfleet_requests", "Requests by verb: ok, or an error code.", ["verb", "result"])

Handler = Callable[[str, Any], Awaitable[Reply | PendingReply]]
"""Answers one verb, given the owner and the request."""
OnAnswer = Callable[[ErrorInfo | None], None]

log = structlog.get_logger()


@dataclass
class _OwnerQueue:
    requests: int = 0
    running: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(RUNNING_PER_OWNER))
    routing: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(RUNNING_PER_OWNER))


@dataclass(eq=False)
class NatsApi:
    """Hands each request to its verb's handler. Each owner has its own queue, so none holds up another."""

    bus: Bus
    spawn: Spawn
    has_caches: Callable[[], bool]
    stale_seconds: float
    handlers: Mapping[str, Handler]
    queue: ClaimQueueConsumer
    clusters: ClusterSelection
    events_trimmer: Trimmer
    callers: Callers
    router: Router | None
    retiring: asyncio.Event
    watch_call: Callable[[str, str, bytes], OnAnswer | None]
    """Given a verb, its owner and its body, says who is to hear of the outcome."""

    def __post_init__(self) -> None:
        self._by_owner: dict[str, _OwnerQueue] = {}
        self._requests = 0
        self._caches_due_at = time.monotonic() + self.stale_seconds

    async def run(self) -> None:
        async with contextlib.AsyncExitStack() as subscriptions:
            for verb in VERBS_BY_SERVICE["claimer"]:
                subject, receive = subject_of(verb, ">"), partial(self.receive, verb, stage=Stage.NEW)
                await subscriptions.enter_async_context(self.bus.listening(subject, receive, QUEUE_GROUP))
            await asyncio.Future()

    def receive(self, verb: str, message: Msg, stage: Stage) -> None:
        """From a caller, or from another shard."""
        if not may_reply_to(message.reply):
            REQUESTS.labels(verb, Code.FORBIDDEN).inc()
            return
        self.spawn(self._answer(verb, message, stage))

    async def _answer(self, verb: str, message: Msg, stage: Stage) -> None:
        reply: Reply | None
        on_answer: OnAnswer | None = None
        try:
            owner = _owner_in(verb, message.subject)
            if self.has_caches():
                on_answer = self.watch_call(verb, owner, message.data)
            with tracing.span(f"receive {verb}", tracing.parent_in(message.headers), "server") as span:
                span.describe(owner=owner)
                reply = await self._handle(verb, owner, message, stage)
        except asyncio.CancelledError:
            if self.retiring.is_set() and message.reply and verb != "claim":  # So that it is sent again soon.
                moving = SandfleetError(Code.UNAVAILABLE, "the claimers' shards are moving; send this again")
                await self.bus.publish_best_effort(message.reply, Reply(error=moving.info).encode())
            raise
        except Exception as failure:
            error = _as_error(failure).info
            if verb == "claim":
                reply = ClaimResult(id=claim_id_in(message.data), status="failed", error=error)
            else:
                reply = Reply(error=error)
        if stage is not Stage.PART and (reply or verb == "claim"):  # Otherwise another shard counts it.
            REQUESTS.labels(verb, reply.error.code if reply and reply.error else "ok").inc()
        if reply and on_answer:
            on_answer(reply.error)
        if reply and message.reply:
            await self.bus.publish_best_effort(message.reply, reply.encode())

    async def _handle(self, verb: str, owner: str, message: Msg, stage: Stage) -> Reply | None:
        queue = self._by_owner.get(owner) or _OwnerQueue()
        if self._requests >= MAX_REQUESTS or queue.requests >= MAX_REQUESTS_PER_OWNER:
            raise SandfleetError(Code.OVERLOADED, "too many requests are in progress")
        self._by_owner[owner] = queue
        queue.requests += 1
        self._requests += 1
        try:
            if verb == "claim":
                if b"headers" in message.data:  # Before a key that is not sealed reaches the stream.
                    check_placeholders(ClaimRequest.parse(message.data).network)
                await self.queue.forward(owner, message.data, message.reply, voucher_in(message.headers))
                return None
            self.events_trimmer.note(owner)
            voucher = voucher_in(message.headers)
            current_actor.set(
                ADMINISTRATOR if is_for_admin(verb) else await self.callers.actor(owner, voucher)
            )
            model, _ = ALL_VERBS[verb]
            request = model.parse(message.data)
            if self.router and stage < Stage.PLACED:
                place, again = place_of(owner, request), partial(self.receive, verb, message, stage)
                async with queue.routing:
                    if place is Shared.EVERY_SHARD:
                        return await self.router.gather(verb, request, message)
                    if place is not Shared.ANY_SHARD and await self.router.pass_on(
                        place, verb, message, stage, again
                    ):
                        return None
            message.data = b""
            if self.has_caches():
                await self.clusters.wait_after_start()
                handle = self.handlers[verb]
            else:
                handle = partial(self._handle_without_caches, verb)
            async with queue.running:
                outcome = await handle(owner, request)
            return outcome if isinstance(outcome, Reply) else await outcome()
        finally:
            self._requests -= 1
            queue.requests -= 1
            if not queue.requests:
                del self._by_owner[owner]

    async def _handle_without_caches(self, verb: str, owner: str, request: Any) -> Reply | PendingReply:
        """Only the caches know of member clusters, so no answer may say that there is nothing else."""
        if verb not in WORK_WITHOUT_CACHES or time.monotonic() < self._caches_due_at:
            raise SandfleetError(Code.UNAVAILABLE, NO_CACHES)
        try:
            reply = await self.handlers[verb](owner, request)
        except SandfleetError as error:
            if error.code == Code.NOT_FOUND:
                raise SandfleetError(Code.UNAVAILABLE, NO_CACHES) from error
            raise
        if not (request.sandbox or request.claim):
            message = f"released those in the hub, but {NO_CACHES}; send this again later for any in members"
            raise SandfleetError(Code.UNAVAILABLE, message)
        return reply


def _owner_in(verb: str, subject: str) -> str:
    if is_for_admin(verb):
        return subjects.NOBODY
    owner = subject.split(".", 3)[3]
    check_owner(owner)
    return owner


def _as_error(failure: Exception) -> SandfleetError:
    if isinstance(failure, SandfleetError):
        return failure
    if isinstance(failure, KubeError | BusError):
        return SandfleetError(Code.UNAVAILABLE, str(failure))
    log.error("request failed unexpectedly", exc_info=failure)
    return SandfleetError(Code.UNAVAILABLE, f"internal error: {type(failure).__name__}")
