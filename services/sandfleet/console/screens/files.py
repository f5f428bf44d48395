"""A sandbox's files. Their bytes reach a browser only as text in JSON, or as an attachment."""

import asyncio
import codecs
import contextlib
import posixpath
from collections.abc import AsyncIterator
from datetime import datetime

from aiohttp import web

from sandfleet.console.downloads import attachment
from sandfleet.console.routing import Routes, poll, read_json
from sandfleet.console.screens.inside import distrusting_agent, entered
from sandfleet.console.viewer import Viewer
from sandfleet.kube import Json
from sandfleet.messages.base import Model
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.requests import Request

PATH = "/api/sandboxes/{id}"
LIST_SECONDS = 2
MAX_ENTRIES = 10_000
# A long listing is read more rarely.
LISTED_PER_SECOND = 1000
MAX_SHOWN_BYTES = 256 << 10
STALL_SECONDS = 60

routes = Routes()


class Entry(Model):
    """A `FileInfo` whose types have been checked."""

    name: str
    is_directory: bool
    size: int
    modified_at: datetime | None
    owner: str
    symlink_target: str | None


class NewFolder(Request):
    path: str


def as_text(content: bytes, *, is_cut: bool) -> str | None:
    """None for what is not text. A cut may fall inside a character."""
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(content, final=not is_cut)
    except UnicodeDecodeError:
        return None
    return None if "\0" in text else text


@routes.feed(f"{PATH}/folder")
async def folder(viewer: Viewer, request: web.Request) -> AsyncIterator[object]:
    files, rest = (await entered(viewer, request)).files, 0.0

    async def listing() -> Json:
        nonlocal rest
        found = sorted(await files.list(path), key=lambda each: (not each.is_directory, each.name))
        entries = [Entry.model_validate(vars(each)) for each in found[:MAX_ENTRIES]]
        rest = len(found) / LISTED_PER_SECOND
        return {"path": path, "entries": entries, "count": len(found)}

    with distrusting_agent():
        path = str((await files.stat(request.query.get("path") or ".")).path)
        async for message in poll(listing, lambda: LIST_SECONDS + rest):
            yield message


@routes.post(f"{PATH}/folder")
async def make_folder(viewer: Viewer, request: web.Request) -> Json:
    wanted, files = NewFolder.check(await read_json(request)), (await entered(viewer, request)).files
    with distrusting_agent():
        return {"isNew": await files.make_directory(wanted.path)}


@routes.get(f"{PATH}/file")
async def beginning(viewer: Viewer, request: web.Request) -> Json:
    files, content = (await entered(viewer, request)).files, bytearray()
    async with (
        asyncio.timeout(STALL_SECONDS),
        contextlib.aclosing(files.read_chunks(_path(request))) as chunks,
    ):
        async for chunk in chunks:
            content += chunk
            if len(content) > MAX_SHOWN_BYTES:
                break
    is_cut = len(content) > MAX_SHOWN_BYTES
    return {"text": as_text(bytes(content[:MAX_SHOWN_BYTES]), is_cut=is_cut), "isCut": is_cut}


@routes.download(f"{PATH}/file")
async def download(viewer: Viewer, request: web.Request) -> web.StreamResponse:
    files, path = (await entered(viewer, request)).files, _path(request)
    return await attachment(request, posixpath.basename(path), files.read_chunks(path))


@routes.put(f"{PATH}/file")
async def upload(viewer: Viewer, request: web.Request) -> Json:
    """The agent replaces no file until all has arrived, so an upload that breaks off changes nothing."""
    files, path = (await entered(viewer, request)).files, _path(request)
    with distrusting_agent():
        if "replace" not in request.query and await files.exists(path):
            raise SandfleetError(Code.CONFLICT, "a file of this name exists")

    async def chunks() -> AsyncIterator[bytes]:
        while chunk := await asyncio.wait_for(request.content.readany(), STALL_SECONDS):
            yield chunk

    await files.upload(chunks(), path)
    return {}


@routes.delete(f"{PATH}/file")
async def remove(viewer: Viewer, request: web.Request) -> Json:
    files = (await entered(viewer, request)).files
    with distrusting_agent():
        await files.remove(_path(request))
    return {}


def _path(request: web.Request) -> str:
    if not (path := request.query.get("path")):
        raise SandfleetError(Code.INVALID, "path: required")
    return path
