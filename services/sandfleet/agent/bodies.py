"""Request and response bodies, each with a limit on its size or on how long it may stall."""

import asyncio
from typing import Self

import orjson
from aiohttp import web

from sandfleet.agent.failures import Failure

MAX_MESSAGE_BYTES = 4 * 2**20
MESSAGE_SECONDS = 60

STALL_SECONDS = web.AppKey("stall_seconds", float)


def too_large(limit: int) -> Failure:
    return Failure("invalid_argument", f"a message may have at most {limit} bytes")


async def read_body(request: web.Request, limit: int = MAX_MESSAGE_BYTES) -> bytes:
    body = bytearray()
    async with asyncio.timeout(MESSAGE_SECONDS):
        async for chunk in request.content.iter_any():
            body += chunk
            if len(body) > limit:
                raise too_large(limit)
    return bytes(body)


def json_response(value: object, status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(value), status=status, content_type="application/json")


class Download:
    """A streamed answer. Once it has begun, an error can only cut the connection.

    It begins with the first write and no sooner, because the SDK stops sending a request that is answered.
    """

    def __init__(self, request: web.Request, content_type: str) -> None:
        self._request = request
        self.response = web.StreamResponse(headers={"Content-Type": content_type})

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> bool:
        if not error or not self.response.prepared:
            return False
        if transport := self._request.transport:
            transport.abort()
        return isinstance(error, OSError | Failure)

    async def write(self, data: bytes) -> None:
        """Waits for the reader, so that a slow one slows the source instead of filling memory."""
        try:
            async with asyncio.timeout(self._request.app[STALL_SECONDS]):
                await self.response.prepare(self._request)
                await self.response.write(data)
        except TimeoutError:
            raise ConnectionAbortedError("the reader has stalled") from None
