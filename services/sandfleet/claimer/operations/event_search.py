"""The verbs `events` and `admin.events`: one page of a stream's events, filtered, from either end."""

import contextlib
import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from pydantic import ValidationError

from sandfleet.bus import Bus, Delivery, StreamReader
from sandfleet.bus.streams import next_message, stream_info
from sandfleet.claimer.state.nats_clock import NatsClock
from sandfleet.messages import subjects
from sandfleet.messages.event_queries import AdminEventsRequest, EventsReply, EventsRequest
from sandfleet.messages.streams import Event
from sandfleet.runtime.audit.log import AuditLog

PAGE_BYTES = 512 << 10
# What one request may read, so that a rare filter holds up no claim. Its caller asks again for more.
MAX_READ = 8192
FIRST_SPAN = 512
SPAN_GROWTH = 8


@dataclass(frozen=True)
class EventSearch:
    bus: Bus
    nats_clock: NatsClock
    audit_log: AuditLog

    async def of_owner(self, owner: str, request: EventsRequest) -> EventsReply:
        if request.audit:
            await self.audit_log.catch_up()
            stream, prefix = subjects.AUDIT_STREAM, subjects.AUDIT
            narrowed = (request.namespace and subjects.token(request.namespace), request.sandbox)
        else:
            stream, prefix = subjects.EVENTS_STREAM, subjects.EVENTS
            narrowed = (request.service, None)
        wanted = ".".join((prefix, owner, *(token or "*" for token in narrowed)))
        search = _Search(self.bus, stream, f"{wanted}.>" if request.audit else wanted, request)
        return await search.run(self.nats_clock.now)

    async def of_all(self, _: str, request: AdminEventsRequest) -> EventsReply:
        return await self.of_owner(request.owner or "*", request)


class _Search:
    """A page's token is the sequence up to which the stream has been read, in the page's direction."""

    def __init__(self, bus: Bus, stream: str, subject_filter: str, request: EventsRequest) -> None:
        self._bus = bus
        self._stream = stream
        self._filter = subject_filter
        self._request = request
        self._found: list[Event] = []
        self._bytes = 0
        # Most events can be ruled out without parsing them.
        self._words = [word.encode() for word in (request.sandbox, request.claim, request.pool) if word]

    async def run(self, now: Callable[[], float]) -> EventsReply:
        request, info = self._request, await stream_info(self._bus, self._stream)
        epoch, last = hashlib.sha256(info.created.encode()).hexdigest()[:8], info.last_sequence
        token_epoch, _, sequence = request.page_token.partition("-")
        # The sequences of a stream that was lost mean nothing in the new one.
        place = None if not sequence else min(int(sequence), last) if token_epoch == epoch else 0
        floor = 0
        if request.since_seconds is not None and (place is None or request.order == "newest"):
            floor = await self._last_before(now() - request.since_seconds, last)
        if request.order == "oldest":
            place = await self._forwards(floor if place is None else place, last)
            more = place < last
        else:
            place, more = await self._backwards(floor, last if place is None else place)
        return EventsReply(events=self._found, next_page_token=f"{epoch}-{place}", more=more)

    async def _forwards(self, after: int, last: int) -> int:
        if after >= last or not await next_message(self._bus, self._stream, self._filter, after):
            return last
        messages = await self._read(after, last)
        if filled_at := self._take(messages):
            return filled_at
        return messages[-1].sequence if len(messages) >= MAX_READ else last

    async def _backwards(self, floor: int, high: int) -> tuple[int, bool]:
        """NATS reads only forwards, so this reads spans, which grow while they hold few matches."""
        first = await next_message(self._bus, self._stream, self._filter, floor)
        floor, span, read = first.sequence - 1 if first else high, FIRST_SPAN, 0
        while high > floor and read < MAX_READ:
            low = max(floor, high - span)
            messages = await self._read(low, high)
            if len(messages) >= MAX_READ:
                span = min(span, high - low) // SPAN_GROWTH
                continue
            if filled_at := self._take(reversed(messages)):
                return filled_at - 1, filled_at - 1 > floor
            high, read = low, read + len(messages)
            if len(messages) * SPAN_GROWTH < MAX_READ:
                span *= SPAN_GROWTH
        return high, high > floor

    async def _read(self, after: int, last: int) -> list[Delivery]:
        """The first `MAX_READ` of the messages between the two."""
        messages: list[Delivery] = []
        is_over = False

        def receive(message: Delivery) -> None:
            nonlocal is_over
            is_over = is_over or message.sequence > last or len(messages) >= MAX_READ
            if not is_over:
                messages.append(message)

        async with StreamReader(self._bus, self._stream, self._filter, receive, after=after) as reader:
            await reader.catch_up(unless=lambda: is_over)
        return messages

    def _take(self, messages: Iterable[Delivery]) -> int | None:
        """Returns the sequence at which the page became full, if it did."""
        for message in messages:
            if not all(word in message.body for word in self._words):
                continue
            with contextlib.suppress(ValidationError):
                if self._request.admits(event := Event.model_validate_json(message.body)):
                    self._found.append(event)
                    self._bytes += len(message.body)
            if len(self._found) >= self._request.limit or self._bytes > PAGE_BYTES:
                return message.sequence
        return None

    async def _last_before(self, moment: float, newest: int) -> int:
        """By bisection, since only a consumer can seek by time."""
        low, high = 0, newest
        while low < high:
            middle = (low + high) // 2
            stored = await next_message(self._bus, self._stream, ">", middle)
            low, high = (stored.sequence, high) if stored and stored.time < moment else (low, middle)
        return low
