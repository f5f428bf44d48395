"""An owner's events, for tenants, whose accounts cannot read the stream."""

import contextlib
import hashlib

import orjson

from sandfleet.bus import Bus
from sandfleet.bus.streams import next_message, stream_info
from sandfleet.claimer.state.nats_clock import NatsClock
from sandfleet.messages.replies import HistoryReply
from sandfleet.messages.requests import HistoryRequest
from sandfleet.messages.subjects import EVENTS, EVENTS_STREAM

PAGE_EVENTS = 200
PAGE_BYTES = 512 << 10
HISTORY_PUBLISHES = (f"$JS.API.STREAM.INFO.{EVENTS_STREAM}", f"$JS.API.STREAM.MSG.GET.{EVENTS_STREAM}")


async def history(bus: Bus, nats_clock: NatsClock, owner: str, request: HistoryRequest) -> HistoryReply:
    stream = await stream_info(bus, EVENTS_STREAM)
    epoch = hashlib.sha256(stream.created.encode()).hexdigest()[:8]
    if request.page_token:
        # The sequences of a stream that was lost mean nothing in the new one.
        token_epoch, sequence = request.page_token.split("-")
        after = int(sequence) if token_epoch == epoch else 0
    else:
        after = await _last_before(bus, nats_clock.now() - request.since_seconds, stream.last_sequence)
    reply, size = HistoryReply(events=[], next_page_token="", more=True), 0
    for _ in range(PAGE_EVENTS):
        stored = await next_message(bus, EVENTS_STREAM, f"{EVENTS}.{owner}.>", after)
        if stored is None:
            after, reply.more = max(after, stream.last_sequence), False
            break
        with contextlib.suppress(ValueError, TypeError):
            reply.events.append(dict(orjson.loads(stored.body)))
        after, size = stored.sequence, size + len(stored.body)
        if size > PAGE_BYTES:
            break
    reply.next_page_token = f"{epoch}-{after}"
    return reply


async def _last_before(bus: Bus, moment: float, newest: int) -> int:
    """By bisection, since only a consumer can seek by time, and a request should leave nothing behind."""
    low, high = 0, newest
    while low < high:
        middle = (low + high) // 2
        stored = await next_message(bus, EVENTS_STREAM, f"{EVENTS}.>", middle)
        low, high = (stored.sequence, high) if stored and stored.time < moment else (low, middle)
    return low
