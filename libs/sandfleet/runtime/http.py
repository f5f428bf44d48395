"""What a process needs that serves HTTP to anybody."""

import contextlib
import logging
import resource

from aiohttp.http import HttpProcessingError


def prepare_for_strangers() -> None:
    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
    # A request takes a socket or two, and the usual soft limit is 1,024.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs each malformed request with the offending line, which may hold a token."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
