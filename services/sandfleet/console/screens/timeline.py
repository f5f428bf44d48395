"""A sandbox's events, with those of its claim from before it had a sandbox."""

import asyncio
import time
from collections.abc import AsyncIterator

from aiohttp import web

from sandfleet.console.routing import POLL_SECONDS, Routes
from sandfleet.console.screens.sandbox import PATH, reader_for, seen
from sandfleet.console.viewer import Viewer
from sandfleet.messages.streams import Event

MAX_EVENTS = 500
# Each look goes this far back before the last one, for an event that was stored late.
OVERLAP_SECONDS = 10

routes = Routes()


@routes.feed(f"{PATH}/timeline")
async def timeline(viewer: Viewer, request: web.Request) -> AsyncIterator[list[Event]]:
    """The latest events, and then those that are new. A page may get one twice."""
    sandbox = await seen(viewer, request)
    events = reader_for(viewer, sandbox).events

    asked_at, since, sent = time.monotonic(), None, set[str]()
    of_claim = await events.list(claim=sandbox.claim, namespace=sandbox.namespace)
    yield [event for event in of_claim if event.data.sandbox in (None, sandbox.id)]
    while True:
        found = await events.list(sandbox=sandbox.id, since_seconds=since, limit=MAX_EVENTS)
        found += await events.list(sandbox=sandbox.id, since_seconds=since, limit=MAX_EVENTS, audit=True)
        if new := [event for event in found if event.id not in sent]:
            yield new
        await asyncio.sleep(POLL_SECONDS)
        sent, now = {event.id for event in found}, time.monotonic()
        asked_at, since = now, now - asked_at + OVERLAP_SECONDS
