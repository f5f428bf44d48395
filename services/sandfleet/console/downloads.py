"""Sending bytes that a browser saves as they arrive, and never shows."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from urllib.parse import quote

from aiohttp import web

STALL_SECONDS = 300


async def attachment(request: web.Request, name: str, chunks: AsyncGenerator[bytes]) -> web.StreamResponse:
    """A failure before the first chunk is an ordinary error, and a later one breaks the connection."""
    disposition = f"attachment; filename*=UTF-8''{quote(name, safe='')}"
    response = web.StreamResponse(
        headers={"Content-Type": "application/octet-stream", "Content-Disposition": disposition}
    )
    async with contextlib.aclosing(chunks):
        chunk = await anext(chunks, None)
        with contextlib.suppress(ConnectionError):  # The user has cancelled it.
            await response.prepare(request)
            while chunk is not None:
                async with asyncio.timeout(STALL_SECONDS):
                    await response.write(chunk)
                chunk = await anext(chunks, None)
    return response
