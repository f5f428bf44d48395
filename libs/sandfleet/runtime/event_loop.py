"""The event loop that long-running processes use."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

import uvloop

T = TypeVar("T")


def run(work: Coroutine[Any, Any, T]) -> T:
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        runner.get_loop().set_exception_handler(_report)
        return runner.run(work)


def _report(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    # When a connect is cancelled as its TLS handshake ends, uvloop closes the socket, tries to send the
    # handshake's last bytes on it, and calls that fatal. Nobody wants the connection any more.
    is_abandoned_handshake = (
        context["message"] == "Fatal error on SSL protocol"
        and isinstance(error := context.get("exception"), RuntimeError)
        and str(error).endswith("the handler is closed")
    )
    if not is_abandoned_handshake:
        loop.default_exception_handler(context)
