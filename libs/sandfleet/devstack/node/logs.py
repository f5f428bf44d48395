"""The part of a kubelet's API that the local nodes have: the logs of containers."""

import asyncio
import mmap
import ssl
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web

from sandfleet.bounded.http import Limits
from sandfleet.devstack.node.termination import log_size

LIMITS = Limits(connections=256)
CHUNK_BYTES = 64 << 10
FOLLOW_SECONDS = 0.1
_NEED_TIMES = ("timestamps", "sinceSeconds", "sinceTime")


class NoLog(Exception):
    """Its text says why."""


@dataclass
class RunLog:
    """The part of a container's log file that one run wrote."""

    path: Path
    start: int
    end: int | None = None
    """Set once the run is over."""


FindLog = Callable[[str, str, str, bool], RunLog]
"""Takes a namespace, a Pod, a container, and whether the previous run is meant."""


def server_tls(certificate: Path, key: Path, client_certificate: Path) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=client_certificate)
    context.load_cert_chain(certificate, key)
    context.verify_mode = ssl.CERT_REQUIRED
    return context


async def serve_log(find: FindLog, request: web.BaseRequest) -> web.StreamResponse:
    route, *names = request.path.removeprefix("/").split("/")
    query = request.query
    try:
        if route != "containerLogs" or len(names) != 3:
            raise NoLog("the local stack's nodes serve logs, but not exec, attach or port-forward")
        if any(query.get(option) for option in _NEED_TIMES):
            raise NoLog("the local stack keeps no times with logs, so --timestamps and --since do not work")
        namespace, pod, container = names
        run = find(namespace, pod, container, query.get("previous") == "true")
        start = await asyncio.to_thread(_tail, run, int(query["tailLines"])) if "tailLines" in query else None
        limit = int(query["limitBytes"]) if "limitBytes" in query else None
    except (NoLog, ValueError, OSError) as error:
        return web.Response(status=400, text=str(error))
    response = web.StreamResponse(headers={"Content-Type": "text/plain"})
    with suppress(ConnectionError):
        await response.prepare(request)
        await _send(run, start or run.start, limit, response, follow=query.get("follow") == "true")
    return response


def _end_of(run: RunLog) -> int:
    return log_size(run.path) if run.end is None else run.end


def _tail(run: RunLog, lines: int) -> int:
    """Where its last lines begin."""
    end = _end_of(run)
    if not lines or end <= run.start:
        return end
    with run.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        position = end - 1  # A line break at the very end starts no line.
        for _ in range(lines):
            if (position := content.rfind(b"\n", run.start, position)) < 0:
                return run.start
        return position + 1


async def _send(
    run: RunLog, position: int, limit: int | None, response: web.StreamResponse, *, follow: bool
) -> None:
    last = None if follow else _end_of(run)
    if limit is not None:
        last = position + limit if last is None else min(last, position + limit)
    while last is None or position < last:
        until = _end_of(run) if last is None else min(_end_of(run), last)
        if chunk := _read(run.path, position, min(until - position, CHUNK_BYTES)):
            position += len(chunk)
            await response.write(chunk)
        elif run.end is not None or not follow:
            return
        await asyncio.sleep(0 if chunk else FOLLOW_SECONDS)


def _read(path: Path, position: int, size: int) -> bytes:
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(position)
        return file.read(max(size, 0))
    return b""
