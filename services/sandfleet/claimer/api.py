"""Request and reply on `sandfleet.api.<verb>.<owner>`."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import structlog
from nats.aio.msg import Msg
from prometheus_client import Counter

from sandfleet.bus import BusError
from sandfleet.claimer.intake import Intake
from sandfleet.claimer.settings import ClaimerSettings
from sandfleet.claimer.verbs import Verbs
from sandfleet.kube import HUB, KubeError
from sandfleet.messages import subjects
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.replies import ClaimResult, Reply
from sandfleet.messages.requests import (
    GetRequest,
    ListRequest,
    PoolsRequest,
    ReleaseRequest,
    Request,
    check_owner,
    claim_id_in,
)
from sandfleet.runtime.runtime import Runtime

QUEUE_GROUP = "claimers"
MAX_REQUESTS = 20_000
MAX_REQUESTS_PER_OWNER = 10_000
RUNNING_PER_OWNER = 32
MAX_REPLY_SUBJECT_CHARS = 1024

REQUESTS = Counter(
    "sandfleet_requests", "Requests on sandfleet.api: ok, or an error code.", ["verb", "result"]
)

log = structlog.get_logger()


@dataclass
class _Lane:
    requests: int = 0
    running: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(RUNNING_PER_OWNER))


class Api:
    """Each owner's requests queue in a lane of their own, so a busy owner holds up no other."""

    def __init__(self, runtime: Runtime[ClaimerSettings], verbs: Verbs, intake: Intake) -> None:
        self._runtime = runtime
        self._intake = intake
        self._verbs: dict[str, tuple[type[Request], Callable[[str, Any], Awaitable[Reply]]]] = {
            "get": (GetRequest, verbs.get),
            "list": (ListRequest, verbs.list_sandboxes),
            "release": (ReleaseRequest, verbs.release),
            "pools": (PoolsRequest, verbs.pools),
        }
        self._lanes: dict[str, _Lane] = {}
        self._requests = 0

    async def run(self) -> None:
        async with contextlib.AsyncExitStack() as subscriptions:
            for verb in ("claim", *self._verbs):
                subject, receive = f"{subjects.API}.{verb}.>", partial(self._receive, verb)
                await subscriptions.enter_async_context(
                    self._runtime.bus.subscription(subject, receive, QUEUE_GROUP)
                )
            await asyncio.Future()

    async def _receive(self, verb: str, message: Msg) -> None:
        # A caller picks its reply subject, and must not have us publish into our own streams.
        if message.reply.startswith(("sandfleet.", "$")) or len(message.reply) > MAX_REPLY_SUBJECT_CHARS:
            REQUESTS.labels(verb, Code.FORBIDDEN).inc()
            return
        self._runtime.spawn(self._answer(verb, message))

    async def _answer(self, verb: str, message: Msg) -> None:
        reply: Reply | None
        try:
            reply = await self._handle(verb, message.subject.split(".", 3)[3], message)
        except Exception as failure:
            error = _as_error(failure).info
            is_claim = verb == "claim"
            reply = (
                ClaimResult(id=claim_id_in(message.data), status="failed", error=error)
                if is_claim
                else Reply(error=error)
            )
        REQUESTS.labels(verb, reply.error.code if reply and reply.error else "ok").inc()
        if reply and message.reply:
            await self._runtime.bus.tell(message.reply, reply.encode())

    async def _handle(self, verb: str, owner: str, message: Msg) -> Reply | None:
        check_owner(owner)
        lane = self._lanes.get(owner) or _Lane()
        if self._requests >= MAX_REQUESTS or lane.requests >= MAX_REQUESTS_PER_OWNER:
            raise SandfleetError(Code.OVERLOADED, "too many requests are in progress")
        self._lanes[owner] = lane
        lane.requests += 1
        self._requests += 1
        try:
            if verb == "claim":
                await self._intake.forward(owner, message.data, message.reply)
                return None
            model, handle = self._verbs[verb]
            request, message.data = model.parse(message.data), b""
            if not self._runtime.loaded(HUB):
                raise SandfleetError(Code.UNAVAILABLE, "the claimer has not loaded its caches yet")
            async with lane.running:
                return await handle(owner, request)
        finally:
            self._requests -= 1
            lane.requests -= 1
            if not lane.requests:
                del self._lanes[owner]


def _as_error(failure: Exception) -> SandfleetError:
    if isinstance(failure, SandfleetError):
        return failure
    if isinstance(failure, KubeError | BusError):
        return SandfleetError(Code.UNAVAILABLE, str(failure))
    log.error("request failed unexpectedly", exc_info=failure)
    return SandfleetError(Code.UNAVAILABLE, f"internal error: {type(failure).__name__}")
