"""Certificates that are renewed while a service runs."""

import asyncio
import ssl
from collections.abc import Callable
from typing import Any, NoReturn

import structlog

log = structlog.get_logger()


class ReplaceableTls(ssl.SSLContext):
    """A listener keeps one context for life, so this one hands each new connection to `newest`."""

    newest: ssl.SSLContext

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        return self.newest.wrap_bio(*arguments, **options)


async def keep_reloading(
    reload: Callable[[], object], seconds: float, *, raises: type[Exception], warning: str
) -> NoReturn:
    """Files that do not load, such as a half replaced pair, are tried again. A problem is logged once."""
    problem = None
    while True:
        await asyncio.sleep(seconds)
        try:
            reload()
            problem = None
        except raises as error:
            if problem != str(error):
                log.warning(warning, error=str(error))
            problem = str(error)
