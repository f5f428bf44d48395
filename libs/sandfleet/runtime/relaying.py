"""What the services that pass HTTP on have in common."""

import contextlib
import logging
import resource
from collections.abc import Awaitable, Callable

from aiohttp import web
from aiohttp.http import HttpProcessingError
from multidict import CIMultiDict, CIMultiDictProxy

MAX_HEADER_BYTES = 64 << 10

_PER_CONNECTION = (
    "Connection",
    "Keep-Alive",
    "Proxy-Authenticate",
    "Proxy-Authorization",
    "Proxy-Connection",
    "TE",
    "Trailer",
    "Transfer-Encoding",
    "Upgrade",
)


def relay_runner(
    handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]], *, drain_seconds: float
) -> web.ServerRunner:
    """A server that leaves bodies as they are, and cancels a handler whose caller has gone."""
    _raise_open_file_limit()
    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
    server = web.Server(
        handler,
        access_log=None,
        handler_cancellation=True,
        auto_decompress=False,
        max_line_size=MAX_HEADER_BYTES,
        max_field_size=MAX_HEADER_BYTES,
    )
    return web.ServerRunner(server, shutdown_timeout=drain_seconds / 2)


def end_to_end(headers: CIMultiDictProxy[str], *also_dropped: str) -> CIMultiDict[str]:
    kept = CIMultiDict(headers)
    named = [name.strip() for value in headers.getall("Connection", []) for name in value.split(",")]
    for name in (*_PER_CONNECTION, *named, *also_dropped):
        kept.popall(name, None)
    return kept


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs each malformed request with the offending line, which may hold a token."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


def _raise_open_file_limit() -> None:
    """Each request takes two sockets, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
