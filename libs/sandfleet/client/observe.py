"""Reads the services' status, and the streams of events and objects."""

import asyncio
import contextlib
import heapq
import time
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass

from nats.aio.msg import Msg

from sandfleet.bus import Bus, BusError, Delivery, NoResponders, StreamReader
from sandfleet.bus.streams import stream_info, stream_names
from sandfleet.messages import subjects
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.internal import ServiceStatus

STATUS_SECONDS = 1
MAX_STATUS_SECONDS = 5
POLL_SECONDS = 0.05
RECONNECT_SECONDS = 0.5
DISCOVERY_SECONDS = 1
MAX_UNREAD_MESSAGES = 256


async def service_statuses(
    bus: Bus, is_any_missing: Callable[[list[ServiceStatus]], bool] = lambda _: False
) -> list[ServiceStatus]:
    """Returns the status of each replica that answers within a second, or 5 s while `is_any_missing`."""
    statuses: list[ServiceStatus] = []
    has_listeners = True

    async def receive(message: Msg) -> None:
        nonlocal has_listeners
        if message.data:
            statuses.append(ServiceStatus.model_validate_json(message.data))
        else:  # NATS itself says that nobody subscribes.
            has_listeners = False

    inbox, deadline = bus.new_inbox(), time.monotonic() + MAX_STATUS_SECONDS
    async with bus.subscription(inbox, receive), bus.unless_denied(subjects.STATUS):
        await bus.publish(subjects.STATUS, b"", reply=inbox)
        await asyncio.sleep(STATUS_SECONDS)
        while has_listeners and is_any_missing(statuses) and time.monotonic() < deadline:
            await asyncio.sleep(STATUS_SECONDS / 5)
    return sorted(statuses, key=lambda status: (status.service, status.instance))


@dataclass
class _Reader:
    """A place in one stream, which outlives connections. A stream made anew is read from its start."""

    bus: Bus
    stream: str
    subject_filter: str
    created: str | None = None
    since: float | None = None
    after: int | None = None

    async def start_at(self, since: float | None) -> None:
        """At that time, or else at the stream's end."""
        info = await stream_info(self.bus, self.stream)
        self.created, self.since = info.created, since
        self.after = info.last_sequence if since is None else None

    async def read(self, *, follow: bool) -> AsyncGenerator[Delivery]:
        """After a `BusError`, call it again to go on."""
        arrived: deque[Delivery] = deque()

        async def room() -> None:
            while arrived:
                await asyncio.sleep(POLL_SECONDS / 10)

        if (created := (await stream_info(self.bus, self.stream)).created) != self.created:
            self.created, self.since, self.after = created, None, None
        feed = StreamReader(
            self.bus,
            self.stream,
            self.subject_filter,
            arrived.append,
            since=self.since,
            after=self.after,
            room=room,
        )
        async with feed:
            finished = False
            while not finished:
                finished = not follow and await feed.is_caught_up()
                while arrived:
                    self.after = arrived[0].sequence
                    yield arrived.popleft()
                if follow:
                    await feed.follow_for(POLL_SECONDS)


async def tail(
    bus: Bus, stream: str, subject_filter: str, *, since: float | None, follow: bool
) -> AsyncGenerator[Delivery]:
    """Messages from `since`, or from now. Following rides out a restart of NATS or a lost stream."""
    reader = _Reader(bus, stream, subject_filter)
    try:
        await reader.start_at(since)
    except NoResponders:
        keeper = "a claimer" if stream == subjects.AUDIT_STREAM else "the watcher"
        raise SandfleetError(Code.UNAVAILABLE, f"there is no stream {stream}: is {keeper} running?") from None
    while True:
        with contextlib.suppress(BusError) if follow else contextlib.nullcontext():
            async with contextlib.aclosing(reader.read(follow=follow)) as messages:
                async for message in messages:
                    yield message
            return
        await asyncio.sleep(RECONNECT_SECONDS)


async def watched_clusters(bus: Bus) -> list[str]:
    """Those that have an objects stream."""
    prefix, streams = subjects.OBJECTS_STREAMS, await stream_names(bus)
    # A cluster's name is a DNS name, of which a token changes only the dots.
    return sorted(name.removeprefix(prefix).replace("_", ".") for name in streams if name.startswith(prefix))


def objects_subject(cluster: str, resources: str) -> str:
    """`resources` is the tokens for group, version and plural, each of which may be `*`."""
    return f"{subjects.OBJECTS}.{subjects.token(cluster)}.{resources}.>"


async def tail_objects(
    bus: Bus, cluster: str | None, resources: str, *, since: float | None, follow: bool
) -> AsyncGenerator[Delivery]:
    """As `tail`, for one cluster or for all, as they come and go. The past is in order of time."""
    readers: dict[str, _Reader] = {}

    async def present() -> list[_Reader]:
        names = [name for name in await watched_clusters(bus) if cluster in (None, name)]
        for name in set(names) - readers.keys():
            readers[name] = _Reader(bus, subjects.objects_stream(name), objects_subject(name, resources))
        return [readers[name] for name in names]

    if not (first := await present()):
        raise SandfleetError(Code.UNAVAILABLE, "there is no stream of objects: is the watcher running?")
    for reader in first:
        with contextlib.suppress(NoResponders):
            await reader.start_at(since)
    phases = [_in_order([_past(reader) for reader in first])] if since is not None else []
    for phase in [*phases, _live(present)] if follow else phases:
        async with contextlib.aclosing(phase):
            async for message in phase:
                yield message


async def _past(reader: _Reader) -> AsyncGenerator[Delivery]:
    while True:
        started_after = reader.after
        try:
            async with contextlib.aclosing(reader.read(follow=False)) as messages:
                async for message in messages:
                    yield message
            return
        except BusError:
            if reader.stream not in await stream_names(reader.bus):
                return
            # NATS drops a consumer that waits long for its turn, which is no failure.
            if reader.after == started_after:
                raise


async def _in_order(sources: list[AsyncGenerator[Delivery]]) -> AsyncGenerator[Delivery]:
    heads: list[tuple[float, int, Delivery]] = []

    async def advance(index: int) -> None:
        if message := await anext(sources[index], None):
            heapq.heappush(heads, (message.stored_at, index, message))

    async with contextlib.AsyncExitStack() as cleanup:
        for index, source in enumerate(sources):
            cleanup.push_async_callback(source.aclose)
            await advance(index)
        while heads:
            _, index, message = heapq.heappop(heads)
            yield message
            await advance(index)


async def _live(present: Callable[[], Awaitable[list[_Reader]]]) -> AsyncGenerator[Delivery]:
    arrived: asyncio.Queue[Delivery] = asyncio.Queue(MAX_UNREAD_MESSAGES)
    following: dict[str, asyncio.Task[None]] = {}

    async def follow(reader: _Reader) -> None:
        with contextlib.suppress(BusError):
            async with contextlib.aclosing(reader.read(follow=True)) as messages:
                async for message in messages:
                    await arrived.put(message)

    async def follow_the_unfollowed() -> None:
        for stream in [stream for stream, task in following.items() if task.done()]:
            following.pop(stream).result()
        with contextlib.suppress(BusError):
            for reader in await present():
                if reader.stream not in following:
                    following[reader.stream] = asyncio.create_task(follow(reader))

    try:
        while True:
            await follow_the_unfollowed()
            due = asyncio.get_running_loop().time() + DISCOVERY_SECONDS
            while message := await _next_before(arrived, due):
                yield message
    finally:
        for task in following.values():
            task.cancel()
        await asyncio.gather(*following.values(), return_exceptions=True)


async def _next_before(arrived: asyncio.Queue[Delivery], due: float) -> Delivery | None:
    if asyncio.get_running_loop().time() < due:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(due):
                return await arrived.get()
    return None
