"""Keeps the agent's own calls from changing files, or starting processes, during a save or a pause."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from aiohttp import web

from sandfleet.agent.http.errors import paused

# A snapshot that overlapped one of these could find a file in neither place, or half a folder.
AWAITED_PATHS = ("/filesystem.Filesystem/Move", "/filesystem.Filesystem/Remove")
UPLOAD = ("POST", "/files")
ENDLESS_BODY_PATH = "/process.Process/StreamInput"
RECEIVING_SECONDS = 5
CHECK_SECONDS = 0.005


class Gate:
    def __init__(self) -> None:
        self._is_open, self._is_clear = asyncio.Event(), asyncio.Event()
        self._is_open.set()
        self._is_clear.set()
        self._awaited = 0
        self._is_paused = False
        self._passed: dict[int, web.Request] = {}

    @asynccontextmanager
    async def passing(self, request: web.Request) -> AsyncIterator[None]:
        while request.method != "GET" and not (self._is_open.is_set() or self._is_paused):
            await self._is_open.wait()
        if self._is_paused:
            raise paused()
        is_awaited = request.path in AWAITED_PATHS
        self._passed[id(request)] = request
        if is_awaited:
            self._awaited += 1
            self._is_clear.clear()
        try:
            yield
        finally:
            del self._passed[id(request)]
            self._awaited -= is_awaited
            if not self._awaited:
                self._is_clear.set()

    async def close(self) -> None:
        """Returns once the moves and removals that have passed are done, and uploads have had their time."""
        self._is_open.clear()
        await self._is_clear.wait()
        # A pause would cut these calls off, and nobody could repeat their bodies.
        with suppress(TimeoutError):
            async with asyncio.timeout(RECEIVING_SECONDS):
                while any(map(_is_receiving, self._passed.values())):
                    await asyncio.sleep(CHECK_SECONDS)

    def set_paused(self, is_paused: bool) -> None:
        """An upload that ended after the save would report a file that the pause has not kept."""
        self._is_paused = is_paused
        for request in self._passed.values() if is_paused else ():
            if _is_receiving(request) and request.transport:
                request.transport.abort()

    def open(self) -> None:
        self._is_open.set()


def _is_receiving(request: web.Request) -> bool:
    is_arriving = not request.content.is_eof() and request.path != ENDLESS_BODY_PATH
    return is_arriving or (request.method, request.path) == UPLOAD
