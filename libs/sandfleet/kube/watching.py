"""Reads a watch's response as groups of events."""

import asyncio
import socket
import time
from collections.abc import AsyncGenerator
from contextlib import suppress

import aiohttp
import orjson

from sandfleet.kube.decoding import decode
from sandfleet.kube.errors import Unavailable, error_for
from sandfleet.kube.resource import Json, Resource

MAX_WATCH_LINE_BYTES = 32 << 20
LARGE_GROUP_BYTES = 128 << 10
# Above this rate each gap between groups leads to a longer one, and below it to a shorter one.
FLOOD_EVENTS_PER_SECOND = 80


async def event_groups(
    response: aiohttp.ClientResponse, resource: Resource, gather_seconds: float
) -> AsyncGenerator[list[Json]]:
    unfinished = b""
    async for chunk in response.content.iter_any():
        *lines, unfinished = (unfinished + chunk).split(b"\n")
        if len(unfinished) > MAX_WATCH_LINE_BYTES:
            raise Unavailable(f"a watch event of {resource} exceeds {MAX_WATCH_LINE_BYTES} bytes")
        arrived_at, events = time.monotonic(), [decode(line) for line in lines if line]
        failure = events.pop()["object"] if events and events[-1]["type"] == "ERROR" else None
        if events:
            yield events
        if failure:
            raise error_for(failure.get("code", 500), orjson.dumps(failure))
        gap = min((len(events) - 1) / FLOOD_EVENTS_PER_SECOND, gather_seconds)
        if len(chunk) < LARGE_GROUP_BYTES and (pause := arrived_at + gap - time.monotonic()) > 0:
            await _sleep_undisturbed(response, pause)


async def _sleep_undisturbed(response: aiohttp.ClientResponse, seconds: float) -> None:
    """The kernel holds back what arrives meanwhile, since each wake-up costs more than reading an event."""
    transport = response.connection.transport if response.connection else None
    connection = transport.get_extra_info("socket") if transport and not transport.is_closing() else None

    def wake_at(size: int) -> None:
        with suppress(OSError, AttributeError, ValueError):  # It has closed, or the system cannot do this.
            if connection:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, size)

    wake_at(LARGE_GROUP_BYTES)
    try:
        await asyncio.sleep(seconds)
    finally:
        wake_at(1)
