"""Keeps the agent's own calls from changing files, or starting processes, while a snapshot is taken."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

# A snapshot that overlapped one of these could find a file in neither place, or half a folder.
AWAITED_PATHS = ("/filesystem.Filesystem/Move", "/filesystem.Filesystem/Remove")


class Gate:
    def __init__(self) -> None:
        self._is_open, self._is_clear = asyncio.Event(), asyncio.Event()
        self._is_open.set()
        self._is_clear.set()
        self._awaited = 0

    @asynccontextmanager
    async def passing(self, request: web.Request) -> AsyncIterator[None]:
        while request.method != "GET" and not self._is_open.is_set():
            await self._is_open.wait()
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

    def open(self) -> None:
        self._is_open.set()
