"""Tells the event stream what a service did and why."""

import asyncio
import contextlib
import secrets
from collections import deque
from collections.abc import Mapping
from datetime import UTC, datetime
from itertools import islice
from typing import NoReturn

import orjson
from prometheus_client import Counter

from sandfleet.bus import Bus, BusError
from sandfleet.messages import subjects
from sandfleet.messages.event_types import severity_of
from sandfleet.messages.streams import EventData

OUTBOX_SIZE = 10_000
BATCH = 256
GATHER_SECONDS = 0.02
RETRY_SECONDS = 0.5
MAX_MESSAGE_CHARS = 1000

DROPPED = Counter("sandfleet_events_dropped", "Events lost because NATS was away for too long.")

_DATA_FIELDS = frozenset(EventData.model_fields)
_Outgoing = tuple[str, bytes, dict[str, str]]


class Events:
    """Events wait in a bounded outbox, so that NATS's absence holds up no work."""

    def __init__(self, bus: Bus, service: str) -> None:
        self._bus = bus
        self._service = service
        self._outbox: deque[_Outgoing] = deque()
        self._pending = asyncio.Event()

    def emit(self, kind: str, message: str, **about: str | None) -> None:
        """`about` takes the fields of `EventData`, and the `severity` of a type of your own."""
        if len(self._outbox) >= OUTBOX_SIZE:
            DROPPED.inc()
            return
        self._outbox.append(self._build(kind, message, about))
        self._pending.set()

    async def emit_now(self, kind: str, message: str, **about: str | None) -> None:
        """Returns once the event is stored, for when it is the only trace of something."""
        subject, body, headers = self._build(kind, message, about)
        await self._bus.publish_acked(subject, body, headers=headers)

    async def run(self) -> NoReturn:
        try:
            while True:
                await self._pending.wait()
                await asyncio.sleep(GATHER_SECONDS)
                try:
                    await self._flush()
                except BusError:
                    await asyncio.sleep(RETRY_SECONDS)
        finally:
            with contextlib.suppress(BusError):
                await self._flush()

    async def _flush(self) -> None:
        while self._outbox:
            # The first acknowledgement shows that the stream is there and the last that the rest arrived.
            # A batch that is sent again is deduplicated by id.
            batch = list(islice(self._outbox, BATCH))
            for position, (subject, body, headers) in enumerate(batch):
                send = self._bus.publish_acked if position in (0, len(batch) - 1) else self._bus.publish
                await send(subject, body, headers=headers)
            for _ in batch:
                self._outbox.popleft()
        self._pending.clear()

    def _build(self, kind: str, message: str, about: dict[str, str | None]) -> _Outgoing:
        event_id, severity = secrets.token_hex(12), about.get("severity") or severity_of(self._service, kind)
        body = encode_event(event_id, self._service, kind, severity, datetime.now(UTC), message, about)
        subject = f"{subjects.EVENTS}.{owner_token(about.get('owner'))}.{self._service}.{kind}"
        return subject, body, {"Nats-Msg-Id": event_id}


def owner_token(owner: str | None) -> str:
    """An owner read from a label may be anything."""
    return owner if owner and subjects.is_identifier(owner) else subjects.NOBODY


def encode_event(
    event_id: str,
    service: str,
    kind: str,
    severity: str,
    at: datetime,
    message: str,
    about: Mapping[str, object],
) -> bytes:
    """An `Event`, without the cost of its model."""
    data = {name: value for name, value in about.items() if value is not None and name in _DATA_FIELDS}
    event = {
        "specversion": "1.0",
        "id": event_id,
        "source": f"sandfleet/{service}",
        "type": f"io.sandfleet.{kind}",
        "time": at,
        "datacontenttype": "application/json",
        "severity": severity,
        "data": {"message": message[:MAX_MESSAGE_CHARS], **data},
    }
    if subject := data.get("claim") or data.get("sandbox") or data.get("pool") or data.get("object"):
        event["subject"] = subject
    return orjson.dumps(event, option=orjson.OPT_UTC_Z)
