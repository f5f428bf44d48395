"""Request and response bodies, each with a limit on its size or on how long it may stall."""

import asyncio
import zlib
from typing import Self

import orjson
from aiohttp import web

from sandfleet.agent.http.errors import Failure, invalid

MAX_MESSAGE_BYTES = 4 * 2**20
MESSAGE_SECONDS = 60
CHUNK_BYTES = 128 * 2**10
GZIP_FORMAT = 16 + zlib.MAX_WBITS

STALL_SECONDS = web.AppKey("stall_seconds", float)


def too_large(limit: int) -> Failure:
    return Failure("invalid_argument", f"a message may have at most {limit} bytes")


def is_compressed(request: web.Request) -> bool:
    encoding = request.headers.get("Content-Encoding", "identity").lower()
    if encoding not in ("identity", "gzip"):
        raise Failure("invalid_argument", "Content-Encoding must be gzip, or be left out", status=415)
    return encoding == "gzip"


class Body:
    """A request's body, inflated only as far as it is read. aiohttp would also pass a gzip cut short."""

    def __init__(self, request: web.Request) -> None:
        self._content = request.content
        self._gzip = zlib.decompressobj(GZIP_FORMAT) if is_compressed(request) else None

    async def read(self) -> bytes:
        """The next chunk, which is empty at the end."""
        if not self._gzip:
            return await self._content.read(CHUNK_BYTES)
        while True:
            packed = self._gzip.unused_data if self._gzip.eof else self._gzip.unconsumed_tail
            packed = packed or await self._content.read(CHUNK_BYTES)
            if self._gzip.eof:
                if not packed:
                    return b""
                self._gzip = zlib.decompressobj(GZIP_FORMAT)  # One gzip stream may follow another.
                await asyncio.sleep(0)  # There may be thousands of empty ones.
            try:
                if chunk := self._gzip.decompress(packed, CHUNK_BYTES):
                    return chunk
            except zlib.error:
                raise invalid("the body is not valid gzip") from None
            if not packed and not self._gzip.eof:
                raise invalid("the body's gzip stream is cut short")


async def read_body(request: web.Request, limit: int = MAX_MESSAGE_BYTES) -> bytes:
    source, body = Body(request), bytearray()
    async with asyncio.timeout(MESSAGE_SECONDS):
        while chunk := await source.read():
            body += chunk
            if len(body) > limit:
                raise too_large(limit)
    return bytes(body)


def json_response(value: object, status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(value), status=status, content_type="application/json")


class StreamedResponse:
    """A streamed answer. Once it has begun, an error can only cut the connection.

    It begins with the first write and no sooner, because the SDK stops sending a request that is answered.
    """

    def __init__(self, request: web.Request, content_type: str, stall_seconds: float | None = None) -> None:
        self._request = request
        self._stall_seconds = stall_seconds or request.app[STALL_SECONDS]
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
            async with asyncio.timeout(self._stall_seconds):
                await self.response.prepare(self._request)
                await self.response.write(data)
        except TimeoutError:
            raise ConnectionAbortedError("the reader has stalled") from None
