"""Request and reply on `sandfleet.api.<verb>.<owner>`, for the verbs of templates."""

import asyncio
import contextlib
from collections import Counter as Tally
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import structlog
from nats.aio.msg import Msg
from prometheus_client import Counter

from sandfleet import tracing
from sandfleet.bus import Bus, BusError
from sandfleet.kube import Forbidden, KubeError, Rejected
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.replies import Reply
from sandfleet.messages.requests import check_owner
from sandfleet.messages.templates import TEMPLATE_VERBS, AdminTemplatesRequest, BuildRequest, CatalogRequest
from sandfleet.messages.verbs import VERBS_BY_SERVICE, is_for_admin, may_reply_to, subject_of
from sandfleet.runtime.audit.callers import Callers, current_actor, voucher_in
from sandfleet.template_builder.catalog.changes import Changes
from sandfleet.template_builder.catalog.namespaces import DefaultNamespaces
from sandfleet.template_builder.catalog.queries import Queries

QUEUE_GROUP = "template-builders"
VERBS = VERBS_BY_SERVICE["template-builder"]
SUBSCRIBES = tuple(subject_of(verb, ">") for verb in VERBS)
# NATS puts this in place of the reply subject of a request from another account.
TENANT_REPLY_PREFIX = "_R_."
PUBLISHES = (f"{TENANT_REPLY_PREFIX}>",)
MAX_REQUESTS = 4000
MAX_REQUESTS_PER_OWNER = 2000
MAX_BYTES_PER_OWNER = 32 << 20

REQUESTS = Counter(
    "sandfleet_template_requests",
    "Requests about templates by verb: ok, or an error code.",
    ["verb", "result"],
)

Handler = Callable[[str, Any], Awaitable[Reply]]

log = structlog.get_logger()


class Api:
    def __init__(self, bus: Bus, queries: Queries, changes: Changes, can_write: Callable[[], bool]) -> None:
        self._bus = bus
        self._state = queries.state
        self._namespaces = DefaultNamespaces(queries.state, bus)
        self._can_write = can_write
        self._callers = Callers(bus)
        self._templates_of_all = queries.templates_of_all
        self._reads: dict[str, Handler] = {
            "build-status": queries.build_status,
            "builds": queries.builds,
            "templates": queries.templates,
            "template": queries.template,
            "tags": queries.tags,
        }
        self._writes: dict[str, Handler] = {
            "register-build": changes.register_build,
            "start-build": changes.start_build,
            "cancel-build": changes.cancel_build,
            "delete-template": changes.delete_template,
            "assign-tags": changes.assign_tags,
            "remove-tags": changes.remove_tags,
        }
        self._requests: Tally[str] = Tally()
        self._bytes: Tally[str] = Tally()

    async def serve(self) -> None:
        """Only the leader does, so that limits are exact and each request sees the one before."""
        async with asyncio.TaskGroup() as tasks, contextlib.AsyncExitStack() as subscriptions:

            async def receive(verb: str, message: Msg) -> None:
                if may_reply_to(message.reply):
                    tasks.create_task(self._answer(verb, message))

            for verb in VERBS:
                subscription = self._bus.subscription(
                    subject_of(verb, ">"), partial(receive, verb), QUEUE_GROUP
                )
                await subscriptions.enter_async_context(subscription)
            await asyncio.Future()

    async def _answer(self, verb: str, message: Msg) -> None:
        try:
            reply = await self._within_limits(verb, message)
        except Exception as failure:
            reply = Reply(error=_as_error(failure).info)
        REQUESTS.labels(verb, reply.error.code if reply.error else "ok").inc()
        if message.reply:
            await self._bus.publish_best_effort(message.reply, reply.encode())

    async def _within_limits(self, verb: str, message: Msg) -> Reply:
        if is_for_admin(verb):
            return await self._templates_of_all(AdminTemplatesRequest.parse(message.data))
        owner, body = message.subject.split(".", 3)[3], message.data
        check_owner(owner)
        is_full = self._requests[owner] >= MAX_REQUESTS_PER_OWNER or self._bytes[owner] > MAX_BYTES_PER_OWNER
        if is_full or self._requests.total() >= MAX_REQUESTS:
            raise SandfleetError(Code.OVERLOADED, "too many requests about templates are in progress")
        self._requests[owner] += 1
        self._bytes[owner] += len(body)
        try:
            with tracing.span(f"receive {verb}", tracing.parent_in(message.headers), "server") as span:
                span.describe(owner=owner)
                return await self._handle(verb, owner, message)
        finally:
            self._requests[owner] -= 1
            self._bytes[owner] -= len(body)
            if not self._requests[owner]:
                del self._requests[owner], self._bytes[owner]

    async def _handle(self, verb: str, owner: str, message: Msg) -> Reply:
        request = TEMPLATE_VERBS[verb][0].parse(message.data)
        assert isinstance(request, CatalogRequest)
        self._state.check_access(owner, request.namespace)
        if not isinstance(request, BuildRequest):  # Its build has passed this, and it is polled.
            is_tenant = not message.reply or message.reply.startswith(TENANT_REPLY_PREFIX)
            await self._namespaces.check(owner, request.namespace, is_tenant=is_tenant)
        if verb in self._reads:
            return await self._reads[verb](owner, request)
        if not self._can_write():
            raise SandfleetError(Code.UNAVAILABLE, "the template builder is out of touch with the hub")
        current_actor.set(await self._callers.actor(owner, voucher_in(message.headers)))
        return await self._writes[verb](owner, request)


def _as_error(failure: Exception) -> SandfleetError:
    if isinstance(failure, SandfleetError):
        return failure
    if isinstance(failure, Forbidden | Rejected):
        code = Code.FORBIDDEN if isinstance(failure, Forbidden) else Code.INVALID
        return SandfleetError(code, f"the cluster refused it: {failure}")
    if isinstance(failure, KubeError | BusError):
        return SandfleetError(Code.UNAVAILABLE, str(failure))
    log.error("request failed unexpectedly", exc_info=failure)
    return SandfleetError(Code.UNAVAILABLE, f"internal error: {type(failure).__name__}")
