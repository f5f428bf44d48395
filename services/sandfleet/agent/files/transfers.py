"""Uploads and downloads, a chunk at a time."""

import asyncio
import os
import re
from collections.abc import Awaitable, Callable
from functools import partial
from io import BufferedReader
from pathlib import Path
from urllib.parse import quote, unquote

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from sandfleet.agent.files.entries import require_regular
from sandfleet.agent.files.uploads import Upload
from sandfleet.agent.http.bodies import (
    CHUNK_BYTES,
    STALL_SECONDS,
    Body,
    StreamedResponse,
    is_compressed,
    json_response,
)
from sandfleet.agent.http.errors import Failure, invalid, valid_text
from sandfleet.agent.http.json_fields import Json
from sandfleet.agent.system.users import User, Users

MAX_FILES = 10_000
METADATA_HEADER = "x-metadata-"
OCTET_STREAM = "application/octet-stream"
_FILENAME = re.compile(r';\s*filename=(?:"((?:[^"\\]|\\.)*)"|([^;\s]+))', re.IGNORECASE)


class Transfers:
    def __init__(self, users: Users) -> None:
        self._users = users

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/files", self._download, allow_head=False), web.post("/files", self._upload)]

    async def _download(self, request: web.Request) -> web.StreamResponse:
        path = self._user(request).resolve(_required_path(request))
        download = StreamedResponse(request, OCTET_STREAM)
        # An attachment, because a page from one sandbox must not run on an origin that others share.
        name = quote(os.fsencode(path.name), safe="")
        download.response.headers["Content-Disposition"] = f"attachment; filename*=utf-8''{name}"
        with await asyncio.to_thread(_open_for_reading, path) as file:
            chunk = await asyncio.to_thread(file.read, CHUNK_BYTES)
            size = os.fstat(file.fileno()).st_size
            # Files in /proc and /sys misstate their size.
            left = len(chunk) if len(chunk) < CHUNK_BYTES else size if size >= CHUNK_BYTES else None
            download.response.content_length = left
            async with download:
                while chunk:
                    await download.write(chunk)
                    left = None if left is None else left - len(chunk)
                    wanted = CHUNK_BYTES if left is None else min(left, CHUNK_BYTES)
                    chunk = await asyncio.to_thread(file.read, wanted) if wanted else b""
                if left:
                    raise Failure("internal", f"{path} shrank while it was read")
        return download.response

    async def _upload(self, request: web.Request) -> web.Response:
        try:
            async with Upload(self._user(request), _metadata(request)) as upload:
                if request.content_type == "multipart/form-data":
                    stored = await _store_parts(request, upload)
                else:
                    stored = [await _store(request, upload, _required_path(request), Body(request).read)]
            return json_response(stored)
        except (ValueError, HttpProcessingError, web.RequestPayloadError) as error:
            raise invalid(f"the upload is malformed: {error}") from None

    def _user(self, request: web.Request) -> User:
        return self._users.named(request.query.get("username", ""))


def _required_path(request: web.Request) -> str:
    if not (path := request.query.get("path")):
        raise invalid("the query must give a path")
    return path


def _open_for_reading(path: Path) -> BufferedReader:
    number = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # Opening a named pipe must not wait for its writer.
    try:
        require_regular(number, path)
    except Failure:
        os.close(number)
        raise
    return os.fdopen(number, "rb")


async def _store_parts(request: web.Request, upload: Upload) -> list[Json]:
    if is_compressed(request):
        raise Failure("invalid_argument", f"a compressed upload must be {OCTET_STREAM}", status=415)
    stored: list[Json] = []
    path = request.query.get("path")
    parts = await request.multipart()
    while part := await asyncio.wait_for(parts.next(), request.app[STALL_SECONDS]):
        if not isinstance(part, BodyPartReader) or part.name != "file":
            continue
        if path and stored:
            raise invalid("with a path in the query, the upload may hold only one file")
        if len(stored) == MAX_FILES:
            raise invalid(f"an upload may hold at most {MAX_FILES} files")
        stored.append(await _store(request, upload, path or _filename(part), partial(_read_part, part)))
    if not stored:
        raise invalid("the upload has no part named file")
    return stored


async def _read_part(part: BodyPartReader) -> bytes:
    chunk = b""
    while not chunk and not part.at_eof():  # A chunk can be empty before the end.
        chunk = await part.read_chunk(CHUNK_BYTES)
    return chunk


def _filename(part: BodyPartReader) -> str:
    """aiohttp's own `filename` drops the leading slash.

    Forms escape quotes and line ends but not % itself, so any other escape is part of a name: `frame%04d`.
    """
    match = _FILENAME.search(part.headers.get("Content-Disposition", ""))
    if not match or not (name := match[1] or match[2]):
        raise invalid("each file needs a filename, or the query a path")
    return re.sub(r'\\(["\\])|%22|%0[AD]', lambda escape: escape[1] or unquote(escape[0]), name)


def _metadata(request: web.Request) -> dict[str, str]:
    return {
        header.lower().removeprefix(METADATA_HEADER): valid_text(value)
        for header, value in request.headers.items()
        if header.lower().startswith(METADATA_HEADER)
    }


async def _store(
    request: web.Request, upload: Upload, name: str, read: Callable[[], Awaitable[bytes]]
) -> Json:
    path, metadata = upload.user.resolve(name), upload.metadata
    await upload.begin_file(path)
    while chunk := await asyncio.wait_for(read(), request.app[STALL_SECONDS]):
        await upload.write(chunk)
    await upload.finish_file()
    stored: Json = {"name": valid_text(path.name), "path": valid_text(str(path)), "type": "file"}
    return stored | {"metadata": metadata} if metadata else stored  # Older SDKs fail on an unknown key.
