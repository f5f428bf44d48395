"""Streams the API server's answer to the operator, at the pace at which the operator reads."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import aiohttp
import structlog
from aiohttp import HttpVersion11, WSMsgType, web

from sandfleet.kube.refusals import Refusal
from sandfleet.runtime.http.proxying import PER_CONNECTION, end_to_end, header_names
from sandfleet.runtime.tasks import race
from sandfleet.shard_proxy.filtering import ListFilter, Unreadable, WatchFilter
from sandfleet.shard_proxy.narrowing import JSON

MAX_IGNORED_MESSAGE_BYTES = 64 << 10

Filter = ListFilter | WatchFilter

log = structlog.get_logger()


async def pass_on(
    request: web.BaseRequest, answer: aiohttp.ClientResponse, sieve: Filter | None, idle_seconds: float
) -> web.StreamResponse:
    if answer.status != 200:
        sieve = None
    if sieve:
        _require_json(answer)
    stale = ("Content-Length", "ETag") if sieve else ()
    response = web.StreamResponse(
        status=answer.status, headers=end_to_end(answer.headers, PER_CONNECTION | header_names(*stale))
    )
    if request.version < HttpVersion11 or not request.content.at_eof():
        response.force_close()  # The body may have no length, or the caller's may be unread.
    try:
        await response.prepare(request)
        async for pieces in _pieces(answer, sieve):
            if data := b"".join(pieces):
                async with asyncio.timeout(idle_seconds):
                    await response.write(data)
        await response.write_eof()
    except (aiohttp.ClientError, OSError, Unreadable):
        # A list that merely ended here could pass for a whole one.
        if request.transport:
            request.transport.abort()
    return response


async def pass_on_as_websocket(
    request: web.BaseRequest, answer: aiohttp.ClientResponse, sieve: WatchFilter, idle_seconds: float
) -> web.StreamResponse:
    """A watch, with one event in each message."""
    if answer.status != 200:
        return await pass_on(request, answer, None, idle_seconds)
    _require_json(answer)
    caller = web.WebSocketResponse(compress=False, max_msg_size=MAX_IGNORED_MESSAGE_BYTES)

    async def send_events() -> None:
        async for events in _pieces(answer, sieve):
            for event in events:
                async with asyncio.timeout(idle_seconds):
                    await caller.send_frame(event, WSMsgType.TEXT)

    async def answer_pings() -> None:
        async for _ in caller:
            pass

    with contextlib.suppress(aiohttp.ClientError, OSError, Unreadable):
        await caller.prepare(request)
        await race(send_events(), answer_pings())
    return caller


def _require_json(answer: aiohttp.ClientResponse) -> None:
    encoding = answer.headers.get("Content-Encoding", "identity")
    if answer.content_type != JSON or encoding != "identity":
        raise Refusal(502, f"the API server sent {answer.content_type} ({encoding}) in place of plain JSON")


async def _pieces(answer: aiohttp.ClientResponse, sieve: Filter | None) -> AsyncIterator[list[bytes]]:
    try:
        async for chunk in answer.content.iter_any():
            yield sieve.feed(chunk) if sieve else [chunk]
            await asyncio.sleep(0)  # A long list must not hold up a renewal of the lock.
        if sieve:
            yield sieve.finish()
    except Unreadable as error:
        log.warning("answer cut off", path=answer.url.path, error=str(error))
        raise
