"""From the claim queue to results: every accepted request ends in a result or an event (G3)."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NoReturn

import structlog

from sandfleet.bus import BusError, Delivery, Refused, StreamSpec, WorkQueue
from sandfleet.claimer.claim import Claim, NoRoomForCopy, Parts
from sandfleet.claimer.janitor import Janitor
from sandfleet.claimer.locks import Claimable
from sandfleet.claimer.metrics import CLAIMS
from sandfleet.claimer.records import ClaimKey
from sandfleet.claimer.verbs import Verbs
from sandfleet.kube import HUB, KubeError
from sandfleet.messages import subjects
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.replies import ClaimResult
from sandfleet.messages.requests import (
    ClaimRequest,
    GetRequest,
    ReleaseRequest,
    check_owner,
    check_size,
    claim_id_in,
)

REPLY_HEADER = "Sandfleet-Reply-To"
MAX_REPEATS = 16
# Requests in hand that are not waiting for stock. Past this, the queue holds the rest.
MAX_BUSY = 512
ROOM_CHECK_SECONDS = 0.005
KEEPS_AT_ONCE = 500
NO_ROOM_SECONDS = 2

log = structlog.get_logger()


@dataclass(slots=True)
class _Sent:
    """One message in the queue, without its body."""

    ack_subject: str
    identity: tuple[int, float]
    submitted_at: float
    size: int
    tag: str
    reply: str | None


@dataclass
class _Repeats:
    """The messages of one id and body. They are answered in order, and share one place in line."""

    sent: deque[_Sent] = field(default_factory=deque)
    claim: Claim | None = None


class Intake:
    def __init__(self, parts: Parts, verbs: Verbs) -> None:
        runtime, settings = parts.runtime, parts.runtime.settings
        stream = StreamSpec(
            name=subjects.CLAIMS_STREAM,
            subjects=(f"{subjects.SUBMIT}.>", f"{subjects.RELEASE}.>", f"{subjects.FORWARDED_CLAIMS}.>"),
            replicas=settings.stream_replicas,
            work_queue=True,
            max_bytes=settings.stream_megabytes << 20,
        )
        self._parts = parts
        self._verbs = verbs
        self._runtime = runtime
        self._bus = runtime.bus
        self._queue = WorkQueue(runtime.bus, stream, settings.redelivery_seconds)
        self._open: dict[ClaimKey, dict[str, _Repeats]] = {}
        self._in_hand = 0
        self._janitor = Janitor(parts, self._open.__contains__)
        parts.holdings.cache.on_change(self._on_sandbox_change)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._janitor.loop.run())
            tasks.create_task(self._runtime.persist(f"stream {subjects.RECORDS_STREAM}", self._keep_records))
            tasks.create_task(self._keep_parked_messages())
            tasks.create_task(self._runtime.persist(f"stream {subjects.CLAIMS_STREAM}", self._consume))

    def wake(self, key: ClaimKey) -> None:
        for repeats in self._open.get(key, {}).values():
            if repeats.claim:
                repeats.claim.wake.set()

    async def forward(self, owner: str, body: bytes, reply: str) -> None:
        """`api.claim` goes through the same queue, with its reply address, so any claimer can answer it."""
        check_size(body)
        try:
            headers = {REPLY_HEADER: reply} if reply else None
            await self._bus.store(f"{subjects.FORWARDED_CLAIMS}.{owner}", body, headers=headers)
        except Refused as error:
            raise SandfleetError(Code.OVERLOADED, f"the claim queue is full: {error}") from error

    async def _keep_records(self, ready: Callable[[], object]) -> NoReturn:
        def opened() -> None:
            ready()
            for key in self._open:  # Each writes its record again, if that was lost.
                self.wake(key)

        await self._parts.records.keep(self._parts.holdings.learn_locks, opened)

    async def _consume(self, ready: Callable[[], object]) -> NoReturn:
        await self._queue.open()
        ready()
        await self._queue.consume(self._receive, self._room)

    async def _room(self) -> None:
        # With no picture of the stock yet, every pool would look empty.
        while self._in_hand - self._parts.room.claims >= MAX_BUSY or not self._runtime.loaded(HUB):
            await asyncio.sleep(ROOM_CHECK_SECONDS)

    def _receive(self, delivery: Delivery) -> None:
        owner = delivery.subject.split(".", 3)[3]
        if delivery.subject.startswith(subjects.RELEASE):
            self._in_hand += 1
            return self._runtime.spawn(self._release(owner, delivery))
        # Only claimers may publish forwarded claims, so nobody else can aim a reply.
        reply = delivery.headers.get(REPLY_HEADER) if delivery.subject.startswith(subjects.INTERNAL) else None
        identity, tag = (delivery.sequence, delivery.stored_at), subjects.request_tag(delivery.body)
        sent = _Sent(delivery.ack_subject, identity, delivery.stored_at, len(delivery.body), tag, reply)
        try:
            check_owner(owner)
            request = ClaimRequest.parse(delivery.body)
        except SandfleetError as error:
            self._in_hand += 1
            return self._runtime.spawn(self._reject(owner, claim_id_in(delivery.body), sent, error))
        key, digest = ClaimKey(owner, request.id), request.digest()
        repeats = self._open.setdefault(key, {}).setdefault(digest, _Repeats())
        if held := next((other for other in repeats.sent if other.identity == identity), None):
            held.ack_subject = sent.ack_subject
        elif len(repeats.sent) >= MAX_REPEATS:
            self._in_hand += 1
            self._runtime.spawn(self._shed(key, sent))
        else:
            repeats.sent.append(sent)
            if len(repeats.sent) == 1:
                self._in_hand += 1
                self._runtime.spawn(self._serve(key, request, digest, repeats))
        return None

    async def _serve(self, key: ClaimKey, request: ClaimRequest, digest: str, repeats: _Repeats) -> None:
        handed_out = None
        try:
            while repeats.sent:
                sent = repeats.sent[0]
                repeats.claim = Claim(self._parts, key.owner, request, digest, sent.size, sent.submitted_at)
                result = await self._outcome(repeats.claim, key)
                if result is None:
                    await self._queue.give_back(repeats.sent.popleft().ack_subject, NO_ROOM_SECONDS)
                    continue
                handed_out = result.sandbox.id if result.sandbox else None
                is_conflict = result.error is not None and result.error.code == Code.CONFLICT
                if result.error and is_conflict:
                    CLAIMS.labels(Code.CONFLICT).inc()
                    about = {"owner": key.owner, "claim": key.id, "reason": result.error.code}
                    self._runtime.events.emit("claim_rejected", result.error.message, **about)
                await self._answer(key.owner, sent, result, stored=not is_conflict)
                repeats.sent.popleft()
        except asyncio.CancelledError:
            for sent in repeats.sent:  # Shutting down: let another claimer have them now.
                await self._queue.give_back(sent.ack_subject)
            raise
        finally:
            self._in_hand -= 1
            del self._open[key][digest]
            if not self._open[key]:
                del self._open[key]
        self._janitor.review(key, handed_out)

    async def _outcome(self, claim: Claim, key: ClaimKey) -> ClaimResult | None:
        try:
            return await claim.run()
        except NoRoomForCopy:
            return None
        except Exception as error:
            # Ending the process would hand the same request to the next claimer, and end that too.
            log.exception("claim failed unexpectedly", owner=key.owner, claim=key.id)
            failure = SandfleetError(Code.UNAVAILABLE, f"internal error: {type(error).__name__}")
            return ClaimResult(id=key.id, status="failed", error=failure.info)

    async def _reject(self, owner: str, claim_id: str | None, sent: _Sent, error: SandfleetError) -> None:
        result = ClaimResult(id=claim_id, status="failed", error=error.info)
        about = {"owner": owner[:63], "claim": claim_id, "reason": error.code}
        CLAIMS.labels(error.code).inc()
        try:
            if claim_id and subjects.is_identifier(owner):
                record = (await self._parts.records.load(ClaimKey(owner, claim_id))).record
                self._runtime.events.emit("claim_rejected", error.message, **about)
                await self._answer(
                    owner, sent, result, stored=not (record and (record.pending or record.sandbox))
                )
                return
            if sent.reply:
                await self._bus.tell(sent.reply, result.encode())
            await self._runtime.events.emit_now("claim_rejected", error.message, **about)
            await self._queue.finish(sent.ack_subject)
        except BusError:
            pass  # It is delivered again.
        finally:
            self._in_hand -= 1

    async def _release(self, owner: str, delivery: Delivery) -> None:
        """Nobody waits for an answer, so only a bad request leaves word."""
        try:
            with contextlib.suppress(BusError, KubeError):  # It is delivered again.
                try:
                    check_owner(owner)
                    # No selector: delivered again, it would match sandboxes that were claimed since.
                    target = GetRequest.parse(delivery.body)
                    await self._verbs.release(
                        owner, ReleaseRequest(sandbox=target.sandbox, claim=target.claim)
                    )
                except SandfleetError as error:
                    if error.code == Code.INVALID:
                        about = {"owner": owner[:63], "reason": error.code}
                        await self._runtime.events.emit_now("release_rejected", error.message, **about)
                await self._queue.finish(delivery.ack_subject)
        finally:
            self._in_hand -= 1

    async def _shed(self, key: ClaimKey, sent: _Sent) -> None:
        """The earlier copies will publish the result, so only a caller that awaits a reply must be told."""
        if sent.reply:
            error = SandfleetError(
                Code.OVERLOADED, f"{MAX_REPEATS} copies of claim {key.id} are waiting already"
            )
            await self._bus.tell(
                sent.reply, ClaimResult(id=key.id, status="failed", error=error.info).encode()
            )
        await self._queue.finish(sent.ack_subject)
        self._in_hand -= 1

    async def _answer(self, owner: str, sent: _Sent, result: ClaimResult, *, stored: bool) -> None:
        body, subject = result.encode(), f"{subjects.RESULT}.{owner}.{result.id}"
        headers = {subjects.REQUEST_TAG_HEADER: sent.tag}
        if sent.reply:
            await self._bus.tell(sent.reply, body)
        with contextlib.suppress(BusError):  # Unfinished, it is delivered again, and the record answers.
            if stored:
                await self._bus.store(subject, body, headers=headers)
            elif not sent.reply:
                # Subscribers get it and the stream refuses it, so the claim's own result stands.
                await self._bus.publish(subject, body, headers=headers | {"Nats-Expected-Stream": "none"})
            await self._queue.finish(sent.ack_subject)

    async def _keep_parked_messages(self) -> NoReturn:
        while True:
            await asyncio.sleep(self._runtime.settings.redelivery_seconds / 3)
            parked = [
                sent for bodies in self._open.values() for repeats in bodies.values() for sent in repeats.sent
            ]
            for count, sent in enumerate(parked, 1):
                await self._queue.keep(sent.ack_subject)
                if count % KEEPS_AT_ONCE == 0:
                    await asyncio.sleep(0.001)

    def _on_sandbox_change(self, _: Claimable | None, new: Claimable | None) -> None:
        if new and new.holder:  # Another claimer may have served a copy of a claim that waits here.
            self.wake(new.holder.claim)
