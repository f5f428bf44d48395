"""E2B's calls that bring a COPY step its files."""

import asyncio
import time
from collections.abc import AsyncIterator
from weakref import WeakValueDictionary

from aiohttp import web
from yarl import URL

from sandfleet.client.uploads import has_upload, send_upload
from sandfleet.e2b_api.caller import Caller
from sandfleet.e2b_api.errors import ApiError
from sandfleet.e2b_api.templates.upload_links import UploadLink, api_url

# As long as the SDKs allow.
UPLOAD_SECONDS = 3600
SILENCE_SECONDS = 60
# Each holds a few MiB of parts. The JavaScript SDK starts all of a build's uploads at once.
UPLOADS_PER_OWNER = 4

_turns: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()


class Uploads:
    def __init__(self, caller: Caller) -> None:
        self._caller = caller

    async def upload_link(self, request: web.Request) -> web.Response:
        """It has a URL even for files that are present, since the caller may force their upload."""
        files_hash, configured = request.match_info["hash"], self._caller.settings.public_url
        present = await has_upload(self._caller.link, files_hash)
        base = URL(configured) if configured else api_url(request.headers, request.scheme, request.host)
        url = UploadLink.issue(files_hash, self._caller.key_hash, time.time()).url(base)
        return web.json_response({"present": present, "url": url}, status=201)

    async def upload(self, request: web.Request) -> web.Response:
        if (size := request.content_length) is None:
            raise ApiError(411, "an upload needs a Content-Length")
        self._caller.wait.seconds = UPLOAD_SECONDS
        async with _turns.setdefault(self._caller.client.owner, asyncio.Semaphore(UPLOADS_PER_OWNER)):
            await send_upload(self._caller.link, request.match_info["hash"], size, _chunks(request))
        return web.Response()


async def _chunks(request: web.Request) -> AsyncIterator[bytes]:
    while True:
        try:
            async with asyncio.timeout(SILENCE_SECONDS):
                chunk = await request.content.readany()
        except TimeoutError:
            raise ApiError(408, f"the upload sent nothing for {SILENCE_SECONDS} s") from None
        if not chunk:
            return
        yield chunk
