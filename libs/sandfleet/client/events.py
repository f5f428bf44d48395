"""The calls that read events and audit events."""

import asyncio
import builtins
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from typing import Annotated, Any, TypedDict, Unpack

from sandfleet.client.blocking import blocking
from sandfleet.client.link import Link
from sandfleet.client.options import Text, documented_like, documents_options, request_fields
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.event_queries import MAX_PAGE_EVENTS, AdminEventsRequest, EventsReply, EventsRequest
from sandfleet.messages.streams import Event

POLL_SECONDS = 0.5


class EventFilters(TypedDict, total=False):
    audit: Annotated[bool | None, "Audit events, in place of the others."]
    severity: Annotated[Text, "The least severity: info, warning or error."]
    types: Annotated[list[str] | None, "Only these types, such as claimed."]
    service: Annotated[Text, "Only this service's events."]
    cluster: Annotated[Text, "Only those about this cluster."]
    namespace: Annotated[Text, "Only those about this namespace."]
    pool: Annotated[Text, "Only those about this pool."]
    claim: Annotated[Text, "Only those about this claim."]
    sandbox: Annotated[Text, "Only those about this sandbox, which may have ended."]
    since_seconds: Annotated[float | None, "Start this long ago."]
    owner: Annotated[Text, "Only this owner's. It is for `admin.events` alone."]


@documents_options
class AsyncEvents:
    """The owner's events, or for the administrator everybody's."""

    def __init__(self, link: Link, *, of_all_owners: bool = False) -> None:
        self._link = link
        self._verb = "admin.events" if of_all_owners else "events"
        self._request_type = AdminEventsRequest if of_all_owners else EventsRequest

    async def list(
        self, *, limit: int = 100, oldest_first: bool = False, **options: Unpack[EventFilters]
    ) -> builtins.list[Event]:
        """Returns up to `limit` stored events, the newest first unless `oldest_first` is set."""
        if not isinstance(limit, int) or limit < 1:
            raise SandfleetError(Code.INVALID, "limit: must be a whole number of at least 1")
        request, found = self._request(options, oldest_first=oldest_first), builtins.list[Event]()
        while True:
            request.limit = min(limit - len(found), MAX_PAGE_EVENTS)
            page = await self._link.ask(self._verb, request, EventsReply)
            found += page.events
            if not page.more or len(found) >= limit:
                return found
            request.page_token = page.next_page_token

    async def follow(
        self, *, stop_at_end: bool = False, **options: Unpack[EventFilters]
    ) -> AsyncGenerator[Event]:
        """Yields events in order, from now or from `since_seconds` ago, for ever unless `stop_at_end` is set.

        Once it has begun, it rides out a restart of NATS or of the claimers, and misses nothing.
        """
        request = self._request(options, oldest_first=True)
        request.since_seconds, request.limit = request.since_seconds or 0, MAX_PAGE_EVENTS
        while True:
            try:
                page = await self._link.ask(self._verb, request, EventsReply)
            except SandfleetError as error:
                if stop_at_end or not (error.retryable and request.page_token):
                    raise
                continue
            request.page_token = page.next_page_token
            for event in page.events:
                yield event
            if not page.more:
                if stop_at_end:
                    return
                await asyncio.sleep(POLL_SECONDS)

    def _request(self, options: EventFilters, *, oldest_first: bool) -> EventsRequest:
        fields = request_fields(options, EventFilters) | {"order": "oldest" if oldest_first else "newest"}
        return self._request_type.check(fields)


@documented_like(AsyncEvents)
class Events:
    """Like `AsyncEvents`."""

    def __init__(
        self,
        run: Callable[..., object],
        iterate: Callable[[AsyncIterator[Any]], Iterator[Any]],
        events: AsyncEvents,
    ) -> None:
        self._run = run
        self._iterate = iterate
        self._async = events

    def follow(self, *, stop_at_end: bool = False, **options: Unpack[EventFilters]) -> Iterator[Event]:
        return self._iterate(self._async.follow(stop_at_end=stop_at_end, **options))

    list = blocking(AsyncEvents.list)
