"""The verbs `events` and `admin.events`."""

from typing import Annotated, Literal

from pydantic import Field

from sandfleet.messages.event_types import SeverityName, is_at_least
from sandfleet.messages.replies import Reply
from sandfleet.messages.requests import Identifier, ObjectName, Request
from sandfleet.messages.streams import Event

MAX_PAGE_EVENTS = 1000


class EventsRequest(Request):
    """Asks for one page of the owner's events. An event must pass every filter."""

    audit: bool = False
    """Audit events, in place of the others."""
    severity: SeverityName = "info"
    """The least severity."""
    types: Annotated[list[Identifier], Field(max_length=64)] | None = None
    service: Identifier | None = None
    cluster: ObjectName | None = None
    namespace: ObjectName | None = None
    pool: ObjectName | None = None
    claim: Identifier | None = None
    sandbox: Identifier | None = None
    since_seconds: float | None = Field(default=None, ge=0, le=10**10)
    """Only those that were stored this recently."""
    order: Literal["newest", "oldest"] = "newest"
    """Which come first."""
    limit: int = Field(default=100, ge=1, le=MAX_PAGE_EVENTS)
    page_token: Annotated[str, Field(pattern=r"^([0-9a-f]{8}-[0-9]{1,18})?$")] = ""
    """The `nextPageToken` of the page before."""

    def admits(self, event: Event) -> bool:
        data = event.data
        pairs = (
            (self.service, event.service),
            (self.cluster, data.cluster),
            (self.namespace, data.namespace),
            (self.pool, data.pool),
            (self.claim, data.claim),
            (self.sandbox, data.sandbox),
        )
        return (
            all(wanted in (None, found) for wanted, found in pairs)
            and (self.types is None or event.kind in self.types)
            and is_at_least(event.severity, self.severity)
        )


class AdminEventsRequest(EventsRequest):
    owner: Identifier | None = None
    """Leave out for all events, also those without an owner."""


class EventsReply(Reply):
    events: list[Event]
    next_page_token: str
    """In the order `oldest`, the last page's token leads to the events that come later."""
    more: bool = False
    """There may be more, even if this page is short or empty."""
