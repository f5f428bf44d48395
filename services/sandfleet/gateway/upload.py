"""A request's body on its way to a sandbox, and whether it could be sent again."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator

from aiohttp import HttpVersion11, web

EARLY_ANSWER_SECONDS = 0.1


class Upload:
    """Many servers never send 100 Continue, so we do, unless the sandbox refuses the headers alone."""

    __slots__ = ("_caller_waits", "_request", "_whole", "is_intact")

    def __init__(self, request: web.BaseRequest) -> None:
        self._request = request
        expects = request.headers.get("Expect", "").lower() == "100-continue"
        self._caller_waits = expects and request.version >= HttpVersion11
        self._whole: bytes | None = None
        self.is_intact = True
        """No byte has been passed on that is not also kept here."""

    def body(self) -> bytes | AsyncIterable[bytes] | None:
        """One that has arrived whole goes out in one write with the headers."""
        if not self._request.body_exists:
            return None
        if self._whole is None and self._request.content.is_eof():
            self._whole, self._caller_waits = self._request.content.read_nowait(), False
        return self._chunks() if self._whole is None else self._whole

    def decide(self, *, wanted: bool) -> None:
        if self._caller_waits and wanted and self._request.transport:
            self._request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        self._caller_waits = False

    async def _chunks(self) -> AsyncIterator[bytes]:
        self.is_intact = False
        if self._caller_waits:
            yield b""
            await asyncio.sleep(EARLY_ANSWER_SECONDS)
            self.decide(wanted=True)
        async for chunk in self._request.content.iter_any():
            yield chunk
