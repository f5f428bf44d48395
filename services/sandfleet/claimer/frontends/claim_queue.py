"""From the claim queue to results: every accepted request ends in a result or an event (G3)."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Any, NoReturn

from nats.aio.msg import Msg

from sandfleet import tracing
from sandfleet.bus import Bus, BusError, Delivery, Refused, StreamSpec, WorkQueue
from sandfleet.bus.streams import keep_limits, stream_info
from sandfleet.claimer.allocation.active_claims import ActiveClaims
from sandfleet.claimer.audit.wiring import Audit
from sandfleet.claimer.frontends.queue_routing import QueueRouting
from sandfleet.claimer.metrics import CLAIMS
from sandfleet.claimer.model.record import ClaimKey
from sandfleet.claimer.model.request import SubmittedClaim
from sandfleet.claimer.operations.release import Releases
from sandfleet.claimer.scheduling.wait_limits import WaitLimits
from sandfleet.claimer.settings import MAX_QUEUED_BYTES, ClaimerSettings
from sandfleet.claimer.sharding.router import Router
from sandfleet.claimer.sharding.shards import Stage
from sandfleet.claimer.state.nats_clock import NatsClock
from sandfleet.claimer.state.record_store import RecordStore
from sandfleet.claimer.state.shares import Trimmer
from sandfleet.kube import KubeError
from sandfleet.messages import subjects
from sandfleet.messages.actors import VOUCHER_HEADER
from sandfleet.messages.errors import Code, SandfleetError, queue_refusal
from sandfleet.messages.placeholders import check_placeholders
from sandfleet.messages.replies import ClaimResult
from sandfleet.messages.requests import (
    ClaimRequest,
    GetRequest,
    ReleaseRequest,
    check_owner,
    check_size,
    claim_id_in,
)
from sandfleet.resources.keys.signing import Keyring
from sandfleet.runtime.audit.callers import current_actor, voucher_in
from sandfleet.runtime.signals import Signal
from sandfleet.runtime.tasks import Spawn, race
from sandfleet.runtime.telemetry.event_stream import Events

REPLY_HEADER = "Sandfleet-Reply-To"
MAX_REPEATS = 16
# Longer than any that is valid.
MAX_VOUCHER_CHARS = 128
# Requests in hand that are not waiting for stock. Past this, the queue holds the rest.
MAX_BUSY = 512
KEEPS_AT_ONCE = 500
NO_ROOM_SECONDS = 2
BUSY_SECONDS = 0.5
CHECK_LIMITS_SECONDS = 5


@dataclass(slots=True)
class _QueuedMessage:
    """One message in the queue, without its body."""

    ack_subject: str | None
    """None for a copy that has left the queue already."""
    identity: tuple[int, float]
    submitted_at: float
    size: int
    tag: str
    reply: str | None
    trace: str | None
    voucher: str | None


@dataclass(eq=False)
class ClaimQueueConsumer:
    """Takes claims and releases from the work queue, merges repeats, and publishes the results."""

    settings: ClaimerSettings
    bus: Bus
    events: Events
    spawn: Spawn
    wait_for_caches: Callable[[], Awaitable[None]]
    claims: ActiveClaims
    releases: Releases
    records: RecordStore
    limits: WaitLimits
    keys: Keyring
    nats_clock: NatsClock
    results_trimmer: Trimmer
    events_trimmer: Trimmer
    audit: Audit
    router: Router | None

    def __post_init__(self) -> None:
        settings = self.settings
        self._stream = StreamSpec(
            name=subjects.CLAIMS_STREAM,
            subjects=(f"{subjects.SUBMIT}.>", f"{subjects.RELEASE}.>", f"{subjects.FORWARDED_CLAIMS}.>"),
            replicas=settings.stream_replicas,
            work_queue=True,
            refuses_when_full=True,
            max_bytes=settings.queue_bytes,
            first_bytes=settings.stream_bytes,
            max_per_subject=settings.max_queued,
            max_message_bytes=MAX_QUEUED_BYTES,
        )
        self._queue = WorkQueue(self.bus, self._stream, settings.redelivery_seconds)
        self._open: dict[ClaimKey, dict[str, list[_QueuedMessage]]] = {}
        """By id and body. Repeats are answered in order, and share one place in the pool's queue."""
        self._in_hand = 0
        self._has_room = asyncio.Event()
        self._has_loaded = False
        self._routing = self.router and QueueRouting(
            self.router, self._queue, self.records, self.nats_clock, self._start, self._take
        )
        self.rejected: Signal[[str, bytes, SandfleetError]] = Signal()
        """With the owner and the body of a claim that cannot be read."""

    async def forward(self, owner: str, body: bytes, reply: str, voucher: str | None) -> None:
        """`api.claim` goes through the same queue, with its reply address, so any claimer can answer it."""
        check_size(body)
        try:
            headers = (tracing.headers() or {}) | ({REPLY_HEADER: reply} if reply else {})
            if voucher:
                headers[VOUCHER_HEADER] = voucher[:MAX_VOUCHER_CHARS]
            await self.bus.publish_acked(
                f"{subjects.FORWARDED_CLAIMS}.{owner}", body, headers=headers or None
            )
        except Refused as error:
            raise queue_refusal(owner, error) from error

    async def consume(self, ready: Callable[[], object]) -> None:
        await self._queue.open()
        await self.nats_clock.read()
        ready()
        await race(self._queue.consume(self._receive, self._room), self._keep_limits())

    async def _keep_limits(self) -> NoReturn:
        while True:
            await asyncio.sleep(CHECK_LIMITS_SECONDS)
            with contextlib.suppress(BusError):  # A loss of the queue ends the consuming too.
                await keep_limits(self.bus, self._stream, await stream_info(self.bus, self._stream.name))

    async def _room(self) -> None:
        # With no picture of the stock yet, every pool would look empty.
        await self.wait_for_caches()
        self._has_loaded = True
        while self._is_busy():
            self._has_room.clear()
            await self._has_room.wait()

    def _is_busy(self) -> bool:
        return self._in_hand - self.limits.claims >= MAX_BUSY

    def review_room(self) -> None:
        """Call this when a request has finished, or has begun to wait."""
        self._has_room.set()

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        async def counted() -> None:
            try:
                await work
            finally:
                self._in_hand -= 1
                self.review_room()

        self._in_hand += 1
        self.spawn(counted())

    def receive_passed_on(self, message: Msg, stage: Stage) -> None:
        """From the shard that pulled it. Without room for it, it goes back into the queue."""
        if not self._has_loaded or self._is_busy():
            self.spawn(self._queue.give_back(message.reply, BUSY_SECONDS))
        else:
            self._receive(Delivery.of(message), stage)

    def _receive(self, delivery: Delivery, stage: Stage = Stage.NEW) -> None:
        if self._routing:
            self._routing.receive(delivery, stage)
        else:
            self._take(delivery)

    def _take(self, delivery: Delivery, refusal: SandfleetError | None = None) -> None:
        owner = delivery.subject.split(".", 3)[3]
        if subjects.is_identifier(owner):
            self.events_trimmer.note(owner)
        if delivery.subject.startswith(subjects.RELEASE):
            self._start(self._release(owner, delivery))
            return
        # Only claimers may publish forwarded claims, so nobody else can aim a reply.
        reply = delivery.headers.get(REPLY_HEADER) if delivery.subject.startswith(subjects.INTERNAL) else None
        identity, tag = (delivery.sequence, delivery.stored_at), subjects.request_tag(delivery.body)
        sent = _QueuedMessage(
            delivery.ack_subject,
            identity,
            delivery.stored_at,
            len(delivery.body),
            tag,
            reply,
            tracing.parent_in(delivery.headers),
            voucher_in(delivery.headers),
        )
        try:
            check_owner(owner)
            request = ClaimRequest.parse(delivery.body)
            check_placeholders(request.network)
            if refusal:
                raise refusal
        except SandfleetError as error:
            self.rejected.emit(owner, delivery.body, error)
            self._start(self._reject(owner, claim_id_in(delivery.body), sent, error))
            return
        key, digest = ClaimKey(owner, request.id), request.digest()
        repeats = self._open.setdefault(key, {}).setdefault(digest, [])
        if held := next((other for other in repeats if other.identity == identity), None):
            held.ack_subject = sent.ack_subject
        elif len(repeats) >= MAX_REPEATS:
            self._start(self._shed(key, sent))
        else:
            is_copy = bool(repeats and repeats[0].ack_subject and repeats[0].tag == tag)
            if is_copy and not reply and self.claims.is_waiting(key):
                # If we die, the first is delivered again, and its result answers both. So the copies that a
                # client sends while it waits need no place in its owner's share of the queue.
                self.spawn(self._queue.finish(delivery.ack_subject))
                sent.ack_subject = None
            repeats.append(sent)
            if len(repeats) == 1:
                self._start(self._serve(key, request, digest, repeats))

    async def _serve(
        self, key: ClaimKey, request: ClaimRequest, digest: str, repeats: list[_QueuedMessage]
    ) -> None:
        # The digest ends up on the Sandbox, where a plain one would let its readers guess at envVars.
        own, *others = self.keys.conceal(digest) if request.env_vars else [digest]
        try:
            while repeats:
                sent = repeats[0]
                claim = SubmittedClaim(
                    key.owner,
                    request,
                    own,
                    sent.size,
                    sent.submitted_at,
                    other_digests=tuple(others),
                    actor=await self.audit.callers.actor(key.owner, sent.voucher),
                    trace=sent.trace,
                )
                result = await self.claims.outcome(claim)
                if result is None:
                    await self._give_back(repeats.pop(0), NO_ROOM_SECONDS)
                    continue
                is_conflict = result.error is not None and result.error.code == Code.CONFLICT
                if result.error and is_conflict:
                    CLAIMS.labels(Code.CONFLICT).inc()
                    about = {"owner": key.owner, "claim": key.id, "reason": result.error.code}
                    self.events.emit("claim_rejected", result.error.message, **about)
                await self._answer(key.owner, sent, result, stored=not is_conflict)
                repeats.pop(0)
        except asyncio.CancelledError:
            for sent in repeats:  # Shutting down: let another claimer have them now.
                await self._give_back(sent)
            raise
        finally:
            del self._open[key][digest]
            if not self._open[key]:
                del self._open[key]

    async def _reject(
        self, owner: str, claim_id: str | None, sent: _QueuedMessage, error: SandfleetError
    ) -> None:
        result = ClaimResult(id=claim_id, status="failed", error=error.info)
        about = {"owner": owner[:63], "claim": claim_id, "reason": error.code}
        CLAIMS.labels(error.code).inc()
        try:
            if claim_id and subjects.is_identifier(owner):
                record = (await self.records.load(ClaimKey(owner, claim_id))).record
                self.events.emit("claim_rejected", error.message, **about)
                await self._answer(
                    owner, sent, result, stored=not (record and (record.pending or record.sandbox))
                )
                return
            if sent.reply:
                await self.bus.publish_best_effort(sent.reply, result.encode())
            await self.events.emit_now("claim_rejected", error.message, **about)
            await self._finish(sent)
        except BusError:
            pass  # It is delivered again.

    async def _release(self, owner: str, delivery: Delivery) -> None:
        """Nobody waits for an answer, so only a bad request leaves word."""
        with contextlib.suppress(BusError, KubeError):  # It is delivered again.
            try:
                check_owner(owner)
                # No selector: delivered again, it would match sandboxes that were claimed since.
                target = GetRequest.parse(delivery.body)
                current_actor.set(await self.audit.callers.actor(owner, voucher_in(delivery.headers)))
                await self.releases.release(owner, ReleaseRequest(sandbox=target.sandbox, claim=target.claim))
            except SandfleetError as error:
                if error.code == Code.INVALID:
                    about = {"owner": owner[:63], "reason": error.code}
                    await self.events.emit_now("release_rejected", error.message, **about)
            await self._queue.finish(delivery.ack_subject)

    async def _shed(self, key: ClaimKey, sent: _QueuedMessage) -> None:
        """The earlier copies will publish the result, so only a caller that awaits a reply must be told."""
        if sent.reply:
            error = SandfleetError(
                Code.OVERLOADED, f"{MAX_REPEATS} copies of claim {key.id} are waiting already"
            )
            await self.bus.publish_best_effort(
                sent.reply, ClaimResult(id=key.id, status="failed", error=error.info).encode()
            )
        await self._finish(sent)

    async def _answer(self, owner: str, sent: _QueuedMessage, result: ClaimResult, *, stored: bool) -> None:
        body, subject = result.encode(), f"{subjects.RESULT}.{owner}.{result.id}"
        headers = {subjects.REQUEST_TAG_HEADER: sent.tag}
        if sent.reply:
            await self.bus.publish_best_effort(sent.reply, body)
        with contextlib.suppress(BusError):  # Unfinished, it is delivered again, and the record answers.
            if stored:
                self.results_trimmer.note(owner, len(subject) + len(body))
                await self.bus.publish_acked(subject, body, headers=headers)
            elif not sent.reply:
                # Subscribers get it and the stream refuses it, so the claim's own result stands.
                await self.bus.publish(subject, body, headers=headers | {"Nats-Expected-Stream": "none"})
            if result.sandbox:  # For its audit event, which a second delivery would make again.
                await self.audit.log.catch_up()
            await self._finish(sent)

    async def _finish(self, sent: _QueuedMessage) -> None:
        if sent.ack_subject:
            await self._queue.finish(sent.ack_subject)

    async def _give_back(self, sent: _QueuedMessage, delay_seconds: float = 0) -> None:
        if sent.ack_subject:
            await self._queue.give_back(sent.ack_subject, delay_seconds)

    async def keep_parked_messages(self) -> NoReturn:
        while True:
            await asyncio.sleep(self.settings.redelivery_seconds / 3)
            parked = [
                sent for bodies in self._open.values() for repeats in bodies.values() for sent in repeats
            ]
            for count, sent in enumerate(parked, 1):
                if sent.ack_subject:
                    await self._queue.keep(sent.ack_subject)
                if count % KEEPS_AT_ONCE == 0:
                    await asyncio.sleep(0.001)
