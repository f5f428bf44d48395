"""Looking on: the services' status, and the event and object streams."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncGenerator

from nats.aio.msg import Msg

from sandfleet.bus import Bus, BusError, Delivery, Feed, NobodyThere
from sandfleet.bus.streams import stream_info
from sandfleet.messages import subjects
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.internal import ServiceStatus

STATUS_SECONDS = 1
POLL_SECONDS = 0.05
RECONNECT_SECONDS = 0.5


async def service_statuses(bus: Bus) -> list[ServiceStatus]:
    """Of every replica that answers within a second."""
    statuses: list[ServiceStatus] = []

    async def receive(message: Msg) -> None:
        if message.data:
            statuses.append(ServiceStatus.model_validate_json(message.data))

    inbox = bus.new_inbox()
    async with bus.subscription(inbox, receive):
        await bus.publish(subjects.STATUS, b"", reply=inbox)
        await asyncio.sleep(STATUS_SECONDS)
    return sorted(statuses, key=lambda status: (status.service, status.instance))


async def tail(
    bus: Bus, stream: str, subject_filter: str, *, since: float | None, follow: bool
) -> AsyncGenerator[Delivery]:
    """Messages from `since`, or from now. Following rides out a restart of NATS or a lost stream."""
    try:
        info = await stream_info(bus, stream)
    except NobodyThere:
        raise SandfleetError(
            Code.UNAVAILABLE, f"there is no stream {stream}: is the watcher running?"
        ) from None
    created, after = info.created, info.last_sequence if since is None else None
    arrived: deque[Delivery] = deque()

    async def room() -> None:
        while arrived:
            await asyncio.sleep(POLL_SECONDS / 10)

    while True:
        with contextlib.suppress(BusError) if follow else contextlib.nullcontext():
            if (now_created := (await stream_info(bus, stream)).created) != created:
                created, after, since = now_created, None, None
            arrived.clear()
            async with Feed(
                bus, stream, subject_filter, arrived.append, since=since, after=after, room=room
            ) as feed:
                finished = False
                while not finished:
                    finished = not follow and await feed.is_caught_up()
                    while arrived:
                        after = arrived[0].sequence
                        yield arrived.popleft()
                    if follow:
                        await feed.follow_for(POLL_SECONDS)
                return
        await asyncio.sleep(RECONNECT_SECONDS)
