"""Keeps the agent's own calls from changing files, or starting processes, during a save or a pause."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from sandfleet.agent.http.errors import paused

# A snapshot that overlapped one of these could find a file in neither place, or half a folder.
AWAITED_PATHS = ("/filesystem.Filesystem/Move", "/filesystem.Filesystem/Remove")
UPLOAD = ("POST", "/files")


class Gate:
    def __init__(self) -> None:
        self._is_open, self._is_clear = asyncio.Event(), asyncio.Event()
        self._is_open.set()
        self._is_clear.set()
        self._awaited = 0
        self._is_paused = False
        self._uploads: set[asyncio.Transport] = set()

    @asynccontextmanager
    async def passing(self, request: web.Request) -> AsyncIterator[None]:
        while request.method != "GET" and not (self._is_open.is_set() or self._is_paused):
            await self._is_open.wait()
        if self._is_paused:
            raise paused()
        if (request.method, request.path) == UPLOAD and (transport := request.transport):
            self._uploads.add(transport)
            try:
                yield
            finally:
                self._uploads.discard(transport)
            return
        if request.path not in AWAITED_PATHS:
            yield
            return
        self._awaited += 1
        self._is_clear.clear()
        try:
            yield
        finally:
            self._awaited -= 1
            if not self._awaited:
                self._is_clear.set()

    async def close(self) -> None:
        """Returns once the moves and removals that have passed are done."""
        self._is_open.clear()
        await self._is_clear.wait()

    def set_paused(self, is_paused: bool) -> None:
        """An upload that ended after the save would report a file that the pause has not kept."""
        self._is_paused = is_paused
        for transport in self._uploads if is_paused else ():
            transport.abort()

    def open(self) -> None:
        self._is_open.set()
