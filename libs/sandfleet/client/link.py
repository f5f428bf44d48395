"""One owner's connection to NATS."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator
from typing import TypeVar

import orjson
from nats.aio.msg import Msg

from sandfleet import tracing
from sandfleet.bus import Bus, BusError, Denied, NatsSecurity, NoResponders, Refused
from sandfleet.client.connection import as_sandfleet_error, connect
from sandfleet.messages import subjects
from sandfleet.messages.activity import PoolActivityReply, PoolActivityRequest
from sandfleet.messages.actors import VOUCHER_HEADER
from sandfleet.messages.announcements import AnnouncementsReply, AnnouncementsRequest
from sandfleet.messages.errors import Code, SandfleetError, queue_refusal
from sandfleet.messages.placeholders import check_placeholders, literals_in, with_values
from sandfleet.messages.replies import ClaimResult, ListReply, PoolsReply, ReleaseReply, Reply, SandboxInfo
from sandfleet.messages.reports import BatchesReply, BatchesRequest, ReportReply, ReportRequest
from sandfleet.messages.requests import (
    ClaimRequest,
    ListRequest,
    PoolsRequest,
    ReleaseRequest,
    Request,
    WaitingRequest,
    check_size,
)
from sandfleet.messages.secrets import SealReply, SealRequest, SecretsReply, SecretsRequest
from sandfleet.messages.snapshots import ForkRequest, SnapshotsReply, SnapshotsRequest
from sandfleet.messages.templates import AdminTemplatesRequest, BuildsReply, PagedRequest, TemplatesReply
from sandfleet.messages.verbs import service_of, subject_of

# Past a claim's own timeout: time for another claimer to take over from one that died.
ANSWER_GRACE_SECONDS = 15
RESEND_SECONDS = 30
RETRY_SECONDS = 0.25
PATIENCE_SECONDS = 5
FULL_QUEUE_SECONDS = 1
# A request that a frozen claimer took is sent again, and may then reach another.
REQUEST_SECONDS = (3, 10, 30)

R = TypeVar("R", bound=Reply)
P = TypeVar(
    "P",
    bound=ListReply
    | PoolsReply
    | PoolActivityReply
    | SnapshotsReply
    | TemplatesReply
    | BuildsReply
    | AnnouncementsReply
    | SecretsReply
    | ReportReply
    | BatchesReply,
)
WithRules = TypeVar("WithRules", ClaimRequest, ForkRequest)

log = logging.getLogger("sandfleet.client")


class Link:
    """Sends an owner's requests and claims, and repeats them after a restart or a lost message."""

    def __init__(
        self,
        nats_url: str | None,
        owner: str,
        borrowed: Bus | None = None,
        security: NatsSecurity | None = None,
        voucher: str | None = None,
    ) -> None:
        self._voucher = voucher
        self._security = security
        self.owner = owner
        self._borrowed = borrowed
        self._nats_url = nats_url
        self._bus: Bus | None = None
        self._connecting = asyncio.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._last_result_at = 0.0

    @property
    def is_open(self) -> bool:
        return self._bus is not None

    async def close(self) -> None:
        bus, self._bus = self._bus, None
        if bus and self._loop is asyncio.get_running_loop():
            await bus.close()

    async def connected(self) -> Bus:
        if self._borrowed:
            return self._borrowed
        if self._loop is not asyncio.get_running_loop():  # A second asyncio.run, or a fork.
            self._loop, self._bus, self._connecting = asyncio.get_running_loop(), None, asyncio.Lock()
        if self._bus is None or self._bus.closed.done():
            async with self._connecting:
                if self._bus is None or self._bus.closed.done():
                    self._bus = await connect(self._nats_url, self._security)
        return self._bus

    async def claim(
        self, request: ClaimRequest, *, is_repeatable: bool, was_served: bool = False
    ) -> ClaimResult:
        """If it is cancelled, so is the claim, unless an earlier caller has its sandbox."""
        bus, request = await self.connected(), await self.sealed(request)
        try:
            with client_span("claim") as span:
                async with asyncio.timeout(request.timeout_seconds + ANSWER_GRACE_SECONDS):
                    result = await self._submit(bus, request)
                if result.error:
                    span.fail(result.error.code)
                return result
        except Denied as error:
            raise as_sandfleet_error(error) from None
        except asyncio.CancelledError:
            if not was_served:
                await self._withdraw(bus, request.id)
            raise
        except TimeoutError:
            if not is_repeatable:  # Nobody could ask for it again.
                await self._withdraw(bus, request.id)
            message = f"claim {request.id} got no answer. Is a claimer ready? See `sandfleet status`."
            raise SandfleetError(Code.UNAVAILABLE, message) from None

    async def sealed(self, request: WithRules) -> WithRules:
        """With placeholders for its headers' literal values, since a claim is stored in a stream."""
        if request.network and (literals := literals_in(request.network)):
            reply = await self.ask("seal", SealRequest.check({"values": literals}), SealReply)
            network = with_values(request.network, dict(zip(literals, reply.placeholders, strict=True)))
            request = request.model_copy(update={"network": network})
        check_placeholders(request.network)
        return request

    async def pages(
        self,
        verb: str,
        request: ListRequest
        | PoolsRequest
        | PoolActivityRequest
        | AdminTemplatesRequest
        | SnapshotsRequest
        | PagedRequest
        | AnnouncementsRequest
        | SecretsRequest
        | ReportRequest
        | BatchesRequest,
        reply_type: type[P],
    ) -> AsyncIterator[P]:
        while True:
            yield (page := await self.ask(verb, request, reply_type))
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    async def list_all(self, verb: str, request: ListRequest) -> list[SandboxInfo]:
        return [info async for page in self.pages(verb, request, ListReply) for info in page.sandboxes]

    async def release_all(self, verb: str, request: ReleaseRequest) -> ReleaseReply:
        """Each answer names only what its own request ended, so late answers count too."""
        overdue: list[asyncio.Task[bytes]] = []
        try:
            replies = [await self.ask(verb, request, ReleaseReply, overdue)]
            while replies[-1].more:
                replies.append(await self.ask(verb, request, ReleaseReply, overdue))
            if overdue:
                await asyncio.wait(overdue, timeout=REQUEST_SECONDS[0])
        finally:
            for unanswered in overdue:
                unanswered.cancel()
            late = await asyncio.gather(*overdue, return_exceptions=True)
        replies += [ReleaseReply.model_validate_json(each) for each in late if isinstance(each, bytes)]
        return ReleaseReply(
            released=list(dict.fromkeys(id_ for reply in replies for id_ in reply.released)),
            cancelled=list(dict.fromkeys(id_ for reply in replies for id_ in reply.cancelled)),
        )

    async def ask(
        self,
        verb: str,
        request: Request,
        reply_type: type[R],
        overdue: list[asyncio.Task[bytes]] | None = None,
        patience_seconds: float = PATIENCE_SECONDS,
    ) -> R:
        """Sends a request and returns its reply. Every verb is safe to repeat, so it retries on silence."""
        with client_span(verb):
            return await self._ask(verb, request, reply_type, overdue, patience_seconds)

    async def _ask(
        self,
        verb: str,
        request: Request,
        reply_type: type[R],
        overdue: list[asyncio.Task[bytes]] | None,
        patience_seconds: float,
    ) -> R:
        bus, body = await self.connected(), _encode(request)
        waits = request.timeout_seconds if isinstance(request, WaitingRequest) else 0
        give_up_at, timeouts = time.monotonic() + patience_seconds, (waits + s for s in REQUEST_SECONDS)
        timeout: float | None = next(timeouts)
        while True:
            sent_at = time.monotonic()
            try:
                assert timeout
                subject = subject_of(verb, self.owner)
                answer = await _request(bus, subject, body, self._headers(), timeout, overdue)
                _raise_if_failed(Reply.model_validate_json(answer))
                return reply_type.model_validate_json(answer)
            except SandfleetError as error:
                if error.code not in (Code.UNAVAILABLE, Code.OVERLOADED) or not error.retryable:
                    raise
                failure = error
            except Denied as error:
                raise as_sandfleet_error(error) from None
            except NoResponders:
                failure = SandfleetError(Code.UNAVAILABLE, f"no {service_of(verb)} is running")
            except BusError as error:
                failure = SandfleetError(Code.UNAVAILABLE, str(error))
            if timeout and time.monotonic() - sent_at > timeout - RETRY_SECONDS:
                timeout = next(timeouts, None)
            elif time.monotonic() > give_up_at:
                timeout = None
            if timeout is None:
                raise failure
            await asyncio.sleep(RETRY_SECONDS)

    def _headers(self) -> dict[str, str] | None:
        headers = tracing.headers()
        return {**(headers or {}), VOUCHER_HEADER: self._voucher} if self._voucher else headers

    async def _submit(self, bus: Bus, request: ClaimRequest) -> ClaimResult:
        """Sends it again whenever NATS may have lost it or its result (G3). The id makes that safe."""
        body = _encode(request)
        tag, answer = subjects.request_tag(body), asyncio.get_running_loop().create_future()
        began_at, was_accepted = time.monotonic(), False
        deadline = began_at + request.timeout_seconds

        async def receive(message: Msg) -> None:
            # Somebody else may have sent another body under this id, and be getting their `conflict`.
            if (message.headers or {}).get(subjects.REQUEST_TAG_HEADER, tag) == tag and not answer.done():
                answer.set_result(message.data)
                self._last_result_at = time.monotonic()

        async with bus.subscription(f"{subjects.RESULT}.{self.owner}.{request.id}", receive):
            while not answer.done():
                interrupted, pause = bus.interrupted, float(RESEND_SECONDS)
                try:
                    await bus.publish_acked(f"{subjects.SUBMIT}.{self.owner}", body, headers=self._headers())
                    was_accepted = True
                    if deadline - time.monotonic() < RESEND_SECONDS + PATIENCE_SECONDS:
                        # A copy that crossed the claim's failure would be tried afresh, for nobody.
                        pause += PATIENCE_SECONDS + ANSWER_GRACE_SECONDS
                except Refused as error:
                    # While our other claims get results, the queue is making room.
                    give_up_at = min(deadline, max(began_at, self._last_result_at) + PATIENCE_SECONDS)
                    if not was_accepted and time.monotonic() >= give_up_at:
                        raise queue_refusal(self.owner, error) from None
                    if not was_accepted:
                        pause = FULL_QUEUE_SECONDS
                except Denied:
                    raise
                except BusError:
                    pause = RETRY_SECONDS
                await asyncio.wait([answer, interrupted], timeout=pause, return_when=asyncio.FIRST_COMPLETED)
        return ClaimResult.model_validate_json(answer.result())

    async def _withdraw(self, bus: Bus, claim: str) -> None:
        """If no claimer answers, the release waits in the queue behind its claim."""
        body, give_up_at = _encode(ReleaseRequest(claim=claim)), time.monotonic() + PATIENCE_SECONDS
        while True:
            with contextlib.suppress(BusError):
                subject = subject_of("release", self.owner)
                answer = await bus.request(subject, body, headers=self._headers(), timeout=REQUEST_SECONDS[0])
                refusal = Reply.model_validate_json(answer).error
                if refusal is None or not refusal.retryable:
                    return
            try:
                await bus.publish_acked(f"{subjects.RELEASE}.{self.owner}", body, headers=self._headers())
                return
            except BusError as error:
                if time.monotonic() > give_up_at:
                    log.warning("could not cancel claim %s, which may still get a sandbox: %s", claim, error)
                    return
            await asyncio.sleep(RETRY_SECONDS)


def client_span(name: str) -> contextlib.AbstractContextManager[tracing.Span]:
    tracing.start_for_client()
    return tracing.span(name, kind="client")


async def _request(
    bus: Bus,
    subject: str,
    body: bytes,
    headers: dict[str, str] | None,
    timeout: float,
    overdue: list[asyncio.Task[bytes]] | None,
) -> bytes:
    """With `overdue`, a request that has no answer in time is left there, still listening."""
    if overdue is None:
        return await bus.request(subject, body, headers=headers, timeout=timeout)
    answer = asyncio.create_task(bus.request(subject, body, headers=headers, timeout=sum(REQUEST_SECONDS)))
    overdue.append(answer)
    if not (await asyncio.wait([answer], timeout=timeout))[0]:
        raise BusError(f"{subject}: no answer in {timeout:g} s")
    overdue.remove(answer)
    return answer.result()


def _encode(request: Request) -> bytes:
    # Only what the caller set, so that an older claimer meets no field that it would reject.
    try:
        body = orjson.dumps(request.model_dump(exclude_unset=True))
    except orjson.JSONEncodeError as error:
        raise SandfleetError(Code.INVALID, f"body: {error}") from None
    check_size(body, request.max_bytes)
    return body


def _raise_if_failed(reply: Reply) -> None:
    if reply.error:
        raise SandfleetError(reply.error.code, reply.error.message, reply.error.retryable)
