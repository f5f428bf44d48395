"""What the screens that look into a sandbox share."""

import contextlib
from collections.abc import Iterator

from aiohttp import web

from sandfleet.client import AsyncSandbox
from sandfleet.console.viewer import Viewer
from sandfleet.messages.errors import Code, SandfleetError


async def entered(viewer: Viewer, request: web.Request) -> AsyncSandbox:
    """The owner's handle on the sandbox in the path. No call through it resumes the sandbox."""
    return (await viewer.sandbox(request.match_info["id"])).passively()


@contextlib.contextmanager
def distrusting_agent() -> Iterator[None]:
    """Around calls to an agent. The sandbox's code can replace it, and answer in any shape."""
    try:
        yield
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        message = f"the sandbox's agent gave an answer that makes no sense ({type(error).__name__})"
        raise SandfleetError(Code.UNAVAILABLE, message) from error
