"""One owner's events by request and reply, which works in a tenant's account too."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from nats.aio.msg import Msg

from sandfleet.client.link import Link
from sandfleet.messages import subjects
from sandfleet.messages.errors import SandfleetError
from sandfleet.messages.replies import HistoryReply
from sandfleet.messages.requests import HistoryRequest

# A live event only says when to ask, so none is lost with a connection.
ASK_ANYWAY_SECONDS = 2
GATHER_SECONDS = 0.05


async def own_events(link: Link, *, since_seconds: float, follow: bool) -> AsyncGenerator[dict[str, Any]]:
    """Following rides out a restart of NATS or of the claimers."""
    request, news = HistoryRequest(since_seconds=since_seconds), asyncio.Event()
    listening = asyncio.create_task(_listen(link, news))
    try:
        while True:
            news.clear()
            try:
                page = await link.ask("history", request, HistoryReply)
            except SandfleetError as error:
                if not (follow and error.retryable and request.page_token):
                    raise
                continue
            request = HistoryRequest(page_token=page.next_page_token)
            for event in page.events:
                yield event
            if not page.more:
                if not follow:
                    return
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(news.wait(), ASK_ANYWAY_SECONDS)
                await asyncio.sleep(GATHER_SECONDS)
    finally:
        listening.cancel()
        await asyncio.gather(listening, return_exceptions=True)


async def _listen(link: Link, news: asyncio.Event) -> None:
    async def note(_: Msg) -> None:
        news.set()

    async with (await link.connected()).subscription(f"{subjects.EVENTS}.{link.owner}.>", note):
        await asyncio.Future()
