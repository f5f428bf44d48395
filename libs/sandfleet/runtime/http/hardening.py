"""What a service needs that serves HTTP to anybody."""

import contextlib
import resource

from aiohttp import web

from sandfleet.bounded.http import SPARE_CONNECTIONS, Handler, Limits, Runner

MAX_HEADER_BYTES = 64 << 10


def public_runner(
    served: web.Application | Handler,
    *,
    max_open: int,
    drain_seconds: float,
    line_bytes: int = MAX_HEADER_BYTES,
) -> Runner:
    """For a server that admits `max_open` requests at once."""
    raise_open_files_limit()  # A request takes a socket or two.
    limits = Limits(connections=max_open + SPARE_CONNECTIONS, line_bytes=line_bytes)
    return Runner(served, limits, drain_seconds=drain_seconds)


def raise_open_files_limit() -> None:
    """The usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
