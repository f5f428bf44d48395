"""What the services that pass HTTP on have in common."""

from collections.abc import Awaitable, Callable

from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy

from sandfleet.runtime.http import prepare_for_strangers

MAX_HEADER_BYTES = 64 << 10


def header_names(*headers: str) -> frozenset[str]:
    return frozenset(name.strip().lower() for name in headers)


PER_CONNECTION = header_names(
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
    prepare_for_strangers()
    server = web.Server(
        handler,
        access_log=None,
        handler_cancellation=True,
        auto_decompress=False,
        max_line_size=MAX_HEADER_BYTES,
        max_field_size=MAX_HEADER_BYTES,
    )
    return web.ServerRunner(server, shutdown_timeout=drain_seconds / 2)


def end_to_end(headers: CIMultiDictProxy[str], dropped: frozenset[str] = PER_CONNECTION) -> CIMultiDict[str]:
    if "Connection" in headers:
        dropped |= header_names(*",".join(headers.getall("Connection")).split(","))
    return CIMultiDict([pair for pair in headers.items() if pair[0].lower() not in dropped])
