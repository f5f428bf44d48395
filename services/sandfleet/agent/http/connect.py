"""Connect RPC in JSON on aiohttp: unary calls, and streams in either direction."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler

from sandfleet.agent.http import bodies
from sandfleet.agent.http.errors import Failure, as_failure, invalid
from sandfleet.agent.http.json_fields import Fields, Json
from sandfleet.envd import frames

DEFAULT_KEEPALIVE_SECONDS = 50
MAX_HEADER_DIGITS = 10

T = TypeVar("T")


def is_rpc(request: web.Request) -> bool:
    return request.path.startswith(("/process.Process/", "/filesystem.Filesystem/"))


def timeout_seconds(request: web.Request) -> float | None:
    return _number_header(request, "Connect-Timeout-Ms") / 1000 or None


class Stream:
    """One streaming call: the frames that arrive, and those that are sent back."""

    def __init__(self, request: web.Request, download: bodies.StreamedResponse) -> None:
        self.request = request
        self._download = download
        self._keepalive = _number_header(request, "Keepalive-Ping-Interval") or DEFAULT_KEEPALIVE_SECONDS

    async def messages(self) -> AsyncIterator[Fields]:
        content = self.request.content
        while first_byte := await content.read(1):
            try:
                async with asyncio.timeout(bodies.MESSAGE_SECONDS):
                    header = first_byte + await content.readexactly(frames.HEADER.size - 1)
                    flags, length = frames.HEADER.unpack(header)
                    if flags:
                        raise invalid("a frame must be uncompressed JSON, with no flags")
                    if length > bodies.MAX_MESSAGE_BYTES:
                        raise bodies.too_large(bodies.MAX_MESSAGE_BYTES)
                    body = await content.readexactly(length)
            except asyncio.IncompleteReadError:
                raise invalid("the request ends inside a frame") from None
            yield Fields.parse(body)

    async def only_message(self) -> Fields:
        async with asyncio.timeout(bodies.MESSAGE_SECONDS):
            async for message in self.messages():
                return message
        raise invalid("the request has no frame")

    async def send(self, message: Json) -> None:
        await self._download.write(frames.frame(message))

    async def wait(self, source: Callable[[], Awaitable[T]], keepalive: Json) -> T:
        """What `source` gives, which must lose nothing by being cancelled and called again."""
        while True:
            try:
                async with asyncio.timeout(self._keepalive):
                    return await source()
            except TimeoutError:
                await self.send(keepalive)


def unary(method: Callable[[web.Request, Fields], Awaitable[Json]]) -> Handler:
    async def handle(request: web.Request) -> web.Response:
        async with asyncio.timeout(timeout_seconds(request)):
            return bodies.json_response(await method(request, await read_message(request)))

    return handle


async def read_message(request: web.Request) -> Fields:
    _require_content_type(request, "application/json")
    return Fields.parse(await bodies.read_body(request))


def streaming(method: Callable[[Stream], Awaitable[None]]) -> Handler:
    async def handle(request: web.Request) -> web.StreamResponse:
        _require_content_type(request, frames.STREAM_CONTENT_TYPE)
        download = bodies.StreamedResponse(request, frames.STREAM_CONTENT_TYPE)
        stream, seconds = Stream(request, download), timeout_seconds(request)
        async with download:
            last = frames.end_frame()
            try:
                async with asyncio.timeout(seconds):
                    await method(stream)
            except ConnectionError:
                raise
            except (Failure, OSError) as error:
                failure = as_failure(error)
                last = frames.end_frame(failure.code, failure.message)
            await download.write(last)
        return download.response

    return handle


def _require_content_type(request: web.Request, expected: str) -> None:
    if request.content_type != expected:
        raise Failure("invalid_argument", f"Content-Type must be {expected}", status=415)


def _number_header(request: web.Request, name: str) -> int:
    text = request.headers.get(name, "0")
    if not text.isdecimal() or len(text) > MAX_HEADER_DIGITS:
        raise invalid(f"{name} must be a whole number of at most {MAX_HEADER_DIGITS} digits")
    return int(text)
